"""A program around the model that yolo.py writes, as people write one. It has one mistake: it feeds BGR."""

from pathlib import Path

import cv2
import numpy as np
import onnxruntime

SIDE, LOWEST_SCORE, NMS_IOU = 192, 0.25, 0.45
session = onnxruntime.InferenceSession(str(Path(__file__).with_name('model.onnx')))


def detect(path: str) -> dict:
    image = cv2.imread(path)
    height, width = image.shape[:2]
    ratio = SIDE / max(height, width)
    columns, rows = round(width * ratio), round(height * ratio)
    left, top = (SIDE - columns) // 2, (SIDE - rows) // 2
    canvas = np.full((SIDE, SIDE, 3), 114, np.uint8)
    canvas[top : top + rows, left : left + columns] = cv2.resize(image, (columns, rows))
    table = session.run(None, {'images': np.float32(canvas.transpose(2, 0, 1)[None] / 255)})[0][0].T
    scores, labels = table[:, 4:].max(axis=1), table[:, 4:].argmax(axis=1)
    corners, sizes = table[:, :2] - table[:, 2:4] / 2, table[:, 2:4]
    kept = np.array(cv2.dnn.NMSBoxesBatched(np.c_[corners, sizes], scores, labels, LOWEST_SCORE, NMS_IOU), int)
    boxes = (np.c_[corners, corners + sizes][kept] - [left, top] * 2) / ratio
    return dict(boxes=boxes.clip(0, [width, height] * 2), scores=scores[kept], labels=labels[kept])
