"""Decoders of the published detectors that benchmarks/int8/decoders.py lacks, with the same conventions."""

from __future__ import annotations

import numpy as np
from scipy.special import expit, softmax

from benchmarks.int8.decoders import Outputs, Shape, after_nms, corners, grid_cells, yolov8

_FASTEST_ANCHORS = {
    16: [(12.64, 19.39), (37.88, 51.48), (55.71, 138.31)],
    32: [(126.91, 78.23), (131.57, 214.55), (279.92, 258.87)],
}
_ULTRAFACE_SIZE = np.array([320, 240])
_ULTRAFACE_PRIORS = {8: (10, 16, 24), 16: (32, 48), 32: (64, 96), 64: (128, 192, 256)}
_FACE_OVERLAP = 0.3


def _around(centres: np.ndarray, distances: np.ndarray) -> np.ndarray:
    return np.c_[centres - distances[:, :2], centres + distances[:, 2:]]


def _expected_distances(bins: np.ndarray) -> np.ndarray:
    shares = softmax(bins.reshape(len(bins), 4, -1), axis=2)
    return shares @ np.arange(shares.shape[2])


def yolov8_boxes(outputs: Outputs, shape: Shape, side: int, classes: int) -> dict:
    """Read the boxes of a model that gives masks or keypoints too."""
    return yolov8([outputs[0][:, : 4 + classes]], shape, side)


def yolov8_face(outputs: Outputs, shape: Shape, side: int) -> dict:
    """Read maps that hold 64 bins, a logit and landmarks."""
    rows = np.concatenate([output[0].reshape(output.shape[1], -1).T for output in outputs])
    cells, strides = grid_cells(side)
    boxes = _around(cells + 0.5, _expected_distances(rows[:, :64])) * strides
    return after_nms(boxes, expit(rows[:, 64:65]), side, shape, _FACE_OVERLAP)


def distributions(outputs: Outputs, shape: Shape, side: int) -> dict:
    """Read NanoDet and PicoDet: the scores of each level, and then each level's bins for the four distances."""
    levels = len(outputs) // 2
    scores, bins = (np.concatenate(part, axis=1)[0] for part in (outputs[:levels], outputs[levels:]))
    cells, strides = grid_cells(side, [8 << level for level in range(levels)])
    return after_nms(_around(cells + 0.5, _expected_distances(bins)) * strides, scores, side, shape)


def scrfd(outputs: Outputs, shape: Shape, side: int) -> dict:
    """Read three levels of scores and three of distances, with two anchors in each cell."""
    scores, distances = (np.concatenate(part, axis=1)[0] for part in (outputs[:3], outputs[3:6]))
    cells, strides = (np.repeat(values, 2, axis=0) for values in grid_cells(side))
    return after_nms(_around(cells, distances) * strides, scores, side, shape, _FACE_OVERLAP)


def fastest_v2(outputs: Outputs, shape: Shape, side: int) -> dict:
    """Read a row for each cell: three boxes, their three objectness scores, and the classes that they share."""
    rows = outputs[0]
    cells, strides = grid_cells(side, list(_FASTEST_ANCHORS))
    anchors = np.array([_FASTEST_ANCHORS[stride] for stride in strides[:, 0]])
    offsets = rows[:, :12].reshape(-1, 3, 4) * 2
    centres = (offsets[..., :2] - 0.5 + cells[:, None]) * strides[:, None]
    boxes = corners(centres.reshape(-1, 2), (offsets[..., 2:] ** 2 * anchors).reshape(-1, 2))
    scores = rows[:, 12:15, None] * rows[:, None, 15:]
    return after_nms(boxes, scores.reshape(len(boxes), -1), side, shape, overlap=0.4)


def ultraface(outputs: Outputs, shape: Shape) -> dict:
    """Read SSD's offsets from its priors. The image was stretched."""
    priors = []
    for stride, sides in _ULTRAFACE_PRIORS.items():
        columns, rows = counts = np.ceil(_ULTRAFACE_SIZE / stride).astype(int)
        centres = (np.mgrid[:rows, :columns][::-1].reshape(2, -1).T + 0.5) / counts
        sizes = np.array(sides)[:, None] / _ULTRAFACE_SIZE
        priors.append(np.c_[np.repeat(centres, len(sides), axis=0), np.tile(sizes, (len(centres), 1))])
    centres, sizes = np.split(np.concatenate(priors), 2, axis=1)
    scores, offsets = outputs[0][0], outputs[1][0]
    boxes = corners(centres + 0.1 * offsets[:, :2] * sizes, sizes * np.exp(0.2 * offsets[:, 2:]))
    return after_nms(boxes * np.tile(shape[::-1], 2), scores[:, 1:], max(shape), shape, _FACE_OVERLAP)
