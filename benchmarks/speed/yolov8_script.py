"""A user's script for the split YOLOv8 of Rockchip's model zoo: it builds in int8, runs a folder and draws the boxes.

python yolov8_script.py MODEL.onnx CALIBRATION.txt FOLDER. It runs on the plain toolkit, and under ``run``.
"""

import sys
from pathlib import Path

import cv2
import numpy as np
from rknn.api import RKNN
from scipy.special import softmax

SIDE, LOWEST_SCORE, NMS_IOU = 640, 0.25, 0.45


def decode(outputs: list) -> np.ndarray:
    """Return a row for each strong cell: the left, the top, the width, the height, the score and the label."""
    rows = []
    for bins, scores in zip(outputs[0::3], outputs[1::3]):
        y, x = np.nonzero(scores[0].max(axis=0) >= LOWEST_SCORE)
        reach = softmax(bins[0][:, y, x].T.reshape(-1, 4, 16), axis=2) @ np.arange(16)
        boxes = np.c_[np.c_[x, y] + 0.5 - reach[:, :2], reach[:, :2] + reach[:, 2:]] * SIDE / bins.shape[2]
        rows.append(np.c_[boxes, scores[0][:, y, x].max(axis=0), scores[0][:, y, x].argmax(axis=0)])
    return np.concatenate(rows)


def main(model: str, calibration: str, folder: str) -> None:
    rknn = RKNN()
    rknn.config(mean_values=[[0, 0, 0]], std_values=[[255, 255, 255]], target_platform='rk3588')
    rknn.load_onnx(model=model)
    rknn.build(do_quantization=True, dataset=calibration)
    rknn.init_runtime()
    for file in sorted(Path(folder).glob('*.jpg')):
        image = cv2.imread(str(file))
        ratio = SIDE / max(image.shape[:2])
        height, width = (round(edge * ratio) for edge in image.shape[:2])
        canvas = np.full((SIDE, SIDE, 3), 114, np.uint8)
        canvas[:height, :width] = cv2.resize(image, (width, height))[..., ::-1]
        rows = decode(rknn.inference([canvas[None]]))
        for index in cv2.dnn.NMSBoxesBatched(rows[:, :4], rows[:, 4], rows[:, 5].astype(int), 0, NMS_IOU):
            cv2.rectangle(image, (rows[index, :4] / ratio).astype(int).tolist(), (0, 255, 0), 2)
    rknn.release()


if __name__ == '__main__':
    main(*sys.argv[1:])
