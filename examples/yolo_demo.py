"""A board's script for the model that yolo.py writes. It has two mistakes: it feeds BGR, and forgets the padding."""

import argparse
from pathlib import Path

import cv2
import numpy as np
from rknnlite.api import RKNNLite

SIDE, LOWEST_SCORE, NMS_IOU = 192, 0.25, 0.45


def detect(runtime: RKNNLite, image: np.ndarray) -> list:
    height, width = image.shape[:2]
    ratio = SIDE / max(height, width)
    columns, rows = round(width * ratio), round(height * ratio)
    left, top = (SIDE - columns) // 2, (SIDE - rows) // 2
    canvas = np.full((SIDE, SIDE, 3), 114, np.uint8)
    canvas[top : top + rows, left : left + columns] = cv2.resize(image, (columns, rows))
    table = runtime.inference(inputs=[canvas[None]])[0][0].T
    scores, labels = table[:, 4:].max(axis=1), table[:, 4:].argmax(axis=1)
    corners, sizes = table[:, :2] - table[:, 2:4] / 2, table[:, 2:4]
    kept = np.array(cv2.dnn.NMSBoxesBatched(np.c_[corners, sizes], scores, labels, LOWEST_SCORE, NMS_IOU), int)
    boxes = np.c_[corners, corners + sizes][kept] / ratio
    return list(zip(boxes.astype(int).tolist(), scores[kept]))


def draw(image: np.ndarray, found: list) -> None:
    for (x1, y1, x2, y2), score in found:
        cv2.rectangle(image, (x1, y1), (x2, y2), (0, 255, 0), 2)
        cv2.rectangle(image, (x1, y1 - 12), (x1 + 30, y1), (0, 255, 0), cv2.FILLED)
        cv2.putText(image, f'{score:.2f}', (x1, y1 - 2), cv2.FONT_HERSHEY_PLAIN, 0.8, (0, 0, 0))


parser = argparse.ArgumentParser()
parser.add_argument('--model', required=True)
parser.add_argument('--folder', required=True, type=Path)
options = parser.parse_args()
runtime = RKNNLite()
runtime.load_rknn(options.model)
runtime.init_runtime(core_mask=RKNNLite.NPU_CORE_0)
for file in sorted(options.folder.glob('*.jpg')):
    image = cv2.imread(str(file))
    draw(image, detect(runtime, image))
    cv2.imshow('result', image)
    cv2.waitKey(0)
runtime.release()
