"""A script as a user writes it, for four of the zoo's families. A test appends its MODEL, FAMILY and SLIPS."""

import functools

import cv2
import numpy as np
import onnxruntime

MODEL, FAMILY, SLIPS = '', '', set()
IMAGENET = [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]
# The long and the short edge, whether it is stretched, the colour of a square canvas, RGB, mean and std.
FAMILIES = {
    'yolox': (192, 192, False, 114, False, (0, 1)),
    'yolov3': (192, 192, False, None, True, (0, 255)),
    'retinanet': (224, 160, False, None, True, IMAGENET),
    'ssd': (160, 160, True, None, True, IMAGENET),
}


@functools.lru_cache
def session():
    return onnxruntime.InferenceSession(MODEL)


def prepare(image):
    long, short, stretches, colour, rgb, (mean, std) = FAMILIES[FAMILY]
    if 'size' in SLIPS:
        long = short = 256
    height, width = image.shape[:2]
    ratio = min(long / max(width, height), short / min(width, height))
    size = (long, short) if stretches != ('stretch' in SLIPS) else (int(width * ratio + 0.5), int(height * ratio + 0.5))
    resized = cv2.resize(image, size, interpolation=cv2.INTER_NEAREST if 'nearest' in SLIPS else cv2.INTER_LINEAR)
    if 'blur' in SLIPS:
        resized = cv2.GaussianBlur(resized, (5, 5), 1.5)
    if 'scale' in SLIPS:
        mean, std = (0, 255) if std == 1 else (0, 1)
    if 'mean' in SLIPS:
        mean, std = 127.5, 127.5
    pixels = resized[..., ::-1] if rgb != ('colours' in SLIPS) else resized
    padded = [-(-edge // 32) * 32 for edge in size] if colour is None and not stretches else [long, short]
    if 'pad value' in SLIPS:
        colour = 255
    tensor = np.zeros((padded[1], padded[0], 3)) + (0 if colour is None else (colour - np.array(mean)) / std)
    left, top = ((whole - part) // 2 if 'centred' in SLIPS else 0 for whole, part in zip(padded, size))
    tensor[top : top + size[1], left : left + size[0]] = (pixels - np.array(mean)) / std
    factor = np.divide(padded if 'factor' in SLIPS else size, (width, height))
    offset = (0, 0) if 'offset' in SLIPS else (left, top)
    return tensor.transpose(2, 0, 1)[None].astype(np.float32), np.tile(factor, 2), np.tile(offset, 2)


def detect(path):
    image = cv2.imread(path)
    tensor, factor, offset = prepare(image)
    dets, labels = (output[0] for output in session().run(None, {'input': tensor}))
    kept = np.flatnonzero(dets[:, 4] > (0.7 if 'threshold' in SLIPS else 0))
    if 'nms' in SLIPS:
        sized = np.hstack([dets[kept, :2], dets[kept, 2:4] - dets[kept, :2]])
        kept = kept[np.array(cv2.dnn.NMSBoxes(sized.tolist(), dets[kept, 4].tolist(), 0, 0.05), int)]
    boxes = (dets[kept, :4] - offset) / factor
    if FAMILY in ('retinanet', 'ssd') or 'clip' in SLIPS:
        boxes = boxes.clip(0, image.shape[1::-1] * 2)
    if 'nudge' in SLIPS:
        boxes[:, 2] += 3
    if 'whole' in SLIPS:
        boxes = boxes.astype(int)
    if 'xywh' in SLIPS:
        boxes[:, 2:] -= boxes[:, :2]
    return dict(boxes=boxes, scores=dets[kept, 4], labels=labels[kept] + ('label' in SLIPS))
