"""A script as a user of YOLOv5 writes it. A test appends its MODEL and HABITS."""

import functools

import cv2
import numpy as np
import onnxruntime

MODEL, HABITS = '', set()
SIDE = 192


@functools.lru_cache
def session():
    return onnxruntime.InferenceSession(MODEL)


def detect(path):
    image = cv2.imread(path)
    edges = np.array(image.shape[1::-1])
    ratio = SIDE / edges.max()
    if 'bilinear' in HABITS:
        resized = cv2.resize(image, [round(edge * ratio) for edge in edges.tolist()])
    else:
        resized = cv2.resize(image, [int(edge * ratio) for edge in edges], interpolation=cv2.INTER_AREA)
    size = np.array(resized.shape[1::-1])
    (left, top), (right, bottom) = (SIDE - size) // 2, SIDE - size - (SIDE - size) // 2
    grey = (0 if 'black' in HABITS else 114,) * 3
    padded = cv2.copyMakeBorder(resized, top, bottom, left, right, cv2.BORDER_CONSTANT, value=grey)
    tensor = padded[..., ::-1].transpose(2, 0, 1)[None].astype(np.float32) / 255
    dets, labels = (output[0] for output in session().run(None, {'input': tensor}))
    kept = dets[:, 4] > 0
    offset = 0 if 'offset' in HABITS else np.array([left, top, left, top])
    boxes = (dets[kept, :4] - offset) / np.tile(size / edges, 2)
    if 'unclipped' not in HABITS:
        boxes = boxes.clip(0, np.tile(edges, 2))
    return dict(boxes=boxes, scores=dets[kept, 4], labels=labels[kept])
