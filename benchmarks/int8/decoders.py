"""Decoders, as ``--decode`` takes them. A detector's square input holds the image at its top left."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby

import cv2
import numpy as np

Outputs = Sequence[np.ndarray]
Shape = tuple[int, int]

_LOWEST_SCORE = 0.05


def _in_image(boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray, side: int, shape: Shape) -> dict:
    height, width = shape
    boxes = (boxes * max(shape) / side).clip(0, [width, height, width, height])
    return dict(boxes=boxes, scores=scores, labels=labels)


def after_nms(boxes: np.ndarray, classes: np.ndarray, side: int, shape: Shape, overlap: float = 0.6) -> dict:
    """Give each box its best class, and keep those that an NMS within each class leaves."""
    scores, labels = classes.max(1), classes.argmax(1)
    rectangles = np.c_[boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]
    kept = np.array(cv2.dnn.NMSBoxesBatched(rectangles, scores, labels, _LOWEST_SCORE, overlap), int)
    return _in_image(boxes[kept], scores[kept], labels[kept], side, shape)


def corners(centres: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    return np.c_[centres - sizes / 2, centres + sizes / 2]


def grid_cells(side: int, levels: Sequence[int] = (8, 16, 32)) -> tuple[np.ndarray, np.ndarray]:
    """Return the column and row of each cell of all levels, and its stride."""
    grids = [np.mgrid[: side // stride, : side // stride][::-1].reshape(2, -1).T for stride in levels]
    strides = [np.full((len(grid), 1), stride) for grid, stride in zip(grids, levels)]
    return np.concatenate(grids), np.concatenate(strides)


def yolov5(outputs: Outputs, shape: Shape, side: int = 640) -> dict:
    rows = outputs[0][0]
    return after_nms(corners(rows[:, :2], rows[:, 2:4]), rows[:, 4:5] * rows[:, 5:], side, shape)


def yolov8(outputs: Outputs, shape: Shape, side: int = 640) -> dict:
    rows = outputs[0][0].T
    return after_nms(corners(rows[:, :2], rows[:, 2:4]), rows[:, 4:], side, shape)


def yolo26(outputs: Outputs, shape: Shape, side: int = 640) -> dict:
    rows = outputs[0][0]
    rows = rows[rows[:, 4] > _LOWEST_SCORE]
    return _in_image(rows[:, :4], rows[:, 4], np.rint(rows[:, 5]).astype(int), side, shape)


def yolox(outputs: Outputs, shape: Shape, side: int = 416) -> dict:
    rows, (cells, strides) = outputs[0][0], grid_cells(side)
    boxes = corners((rows[:, :2] + cells) * strides, np.exp(rows[:, 2:4]) * strides)
    return after_nms(boxes, rows[:, 4:5] * rows[:, 5:], side, shape, overlap=0.45)


def rtmdet(outputs: Outputs, shape: Shape, side: int = 320) -> dict:
    """Read mmdeploy's partition at the head: the logits of three levels, and then their distances."""
    maps = [output[0].reshape(output.shape[1], -1).T for output in outputs]
    logits, distances = np.concatenate(maps[:3]), np.concatenate(maps[3:])
    cells, strides = grid_cells(side)
    boxes = np.c_[cells * strides - distances[:, :2], cells * strides + distances[:, 2:]]
    return after_nms(boxes, 1 / (1 + np.exp(-logits)), side, shape)


def ppocr(outputs: Outputs, shape: Shape) -> list[int]:
    """Collapse CTC's steps. The last symbol is the space, which does not count at the end of a line."""
    scores = outputs[0][0]
    symbols = [int(symbol) for symbol, _ in groupby(scores.argmax(1)) if symbol]
    while symbols[-1:] == [scores.shape[1] - 1]:
        symbols.pop()
    return symbols
