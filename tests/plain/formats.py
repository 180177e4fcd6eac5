"""Known objects, written into each of YOLO's output formats. Every other cell holds noise with a low score."""

from typing import NamedTuple

import numpy as np
from scipy.special import logit

WIDTH, HEIGHT, STRIDES, CLASSES = 128, 96, (8, 16, 32), 4
ANCHORS = np.reshape((10, 13, 16, 30, 33, 23, 30, 61, 62, 45, 59, 119, 116, 90, 156, 198, 373, 326), (3, 3, 2))
BOXES = np.array([[10.0, 20, 30, 42], [60, 10, 104, 60], [20, 30, 120, 90]])  # One for each level.
SCORES, LABELS = np.array([0.9, 0.8, 0.7]), [2, 0, 3]
POINTS = np.stack([np.c_[box.reshape(2, 2), [0.9, 0.2]] for box in BOXES])  # The two corners.
NAMES = dict(names=str(dict(enumerate('abcd'))))


class Level(NamedTuple):
    """Rows by anchor, row and column of the cells."""

    stride: int
    cells: np.ndarray
    centres: np.ndarray
    sizes: np.ndarray
    objectness: np.ndarray
    classes: np.ndarray
    points: np.ndarray
    weights: np.ndarray

    @property
    def scores(self):
        return self.objectness * self.classes

    def as_map(self, *columns):
        """Channels by anchor, and then by value."""
        values = np.hstack(columns)
        grid = values.reshape(-1, HEIGHT // self.stride, WIDTH // self.stride, values.shape[1])
        return grid.transpose(0, 3, 1, 2).reshape(1, -1, *grid.shape[1:3])


def levels(anchors=1):
    rng, made = np.random.default_rng(0), []
    for number, stride in enumerate(STRIDES):
        y, x = np.indices((anchors, HEIGHT // stride, WIDTH // stride))[1:].reshape(2, -1)
        cells, count = np.c_[x, y], len(x)
        centres = (cells + rng.uniform(0.3, 0.7, (count, 2))) * stride
        sizes = rng.uniform(1, 3, (count, 2)) * stride
        objectness, classes = rng.uniform(0.001, 0.02, (count, 1)), rng.uniform(0.01, 0.3, (count, CLASSES))
        points = np.hstack([centres - 2, rng.random((count, 1)), centres + 2, rng.random((count, 1))])
        weights = rng.normal(size=(count, 2))
        first, last = BOXES[number].reshape(2, 2)
        row = np.flatnonzero((cells == (first + last) / 2 // stride).all(axis=1))[-1]
        centres[row], sizes[row], points[row], weights[row] = (
            (first + last) / 2,
            last - first,
            POINTS[number].ravel(),
            (1, 0),
        )
        objectness[row], classes[row, LABELS[number]] = 0.95, SCORES[number] / 0.95
        made.append(Level(stride, cells, centres, sizes, objectness, classes, points, weights))
    return made


def prototypes():
    """The first is set in the upper half of the input."""
    maps = np.random.default_rng(1).normal(size=(1, 2, HEIGHT // 4, WIDTH // 4))
    maps[0, 0] = np.where(np.arange(HEIGHT // 4) < HEIGHT // 8, 3, -3)[:, None]
    return maps


def table(columns, anchors=1):
    return np.concatenate([np.hstack(columns(level)) for level in levels(anchors)])[None]


def v8(*further, unit=1):
    return table(
        lambda v: [v.centres / unit, v.sizes / unit, v.scores, *(getattr(v, name) for name in further)]
    ).transpose(0, 2, 1)


def final(*further):
    rows = np.column_stack([BOXES, SCORES, LABELS, *further])
    return np.concatenate([rows, np.tile(rows[:1], (20, 1)) * [1, 1, 1, 1, 0.001, *[1] * (rows.shape[1] - 5)]])[None]


def offsets(v):
    return [v.centres / v.stride - v.cells, np.log(v.sizes / v.stride), v.objectness, v.classes]


def v5_maps(activation=lambda values: values):
    maps = []
    for v, anchors in zip(levels(3), ANCHORS):
        sizes = np.sqrt(v.sizes / np.repeat(anchors, len(v.sizes) // 3, axis=0)) / 2
        values = np.hstack([(v.centres / v.stride - v.cells + 0.5) / 2, sizes, v.objectness, v.classes])
        maps.append(v.as_map(activation(values.clip(0.001, 0.999))))
    return maps


def distances(v):
    middle = (v.cells + 0.5) * v.stride
    return np.hstack([middle - v.centres + v.sizes / 2, v.centres + v.sizes / 2 - middle]) / v.stride


def bins(v):
    shares = np.maximum(1 - np.abs(distances(v)[..., None] - np.arange(16)), 1e-9)
    return np.log(shares).reshape(-1, 64) + 10


def split(*parts):
    return [v.as_map(part(v)) for v in levels() for part in parts]


def score_sum(v):
    return v.scores.sum(axis=1, keepdims=True).clip(0, 1)


def joined(v):
    return np.hstack([bins(v), logit(v.scores)])


SPLIT = bins, lambda v: v.scores
FORMATS = {
    'v5': ('yolov5', [table(lambda v: [v.centres, v.sizes, v.objectness, v.classes], 3)]),
    'v5 seg': ('yolov5', [table(lambda v: [v.centres, v.sizes, v.objectness, v.classes, v.weights], 3), prototypes()]),
    'v5 split': ('yolov5', v5_maps()),
    'v5 split, coarsest first': ('yolov5', v5_maps()[::-1]),
    'v5 split logits': ('yolov5', v5_maps(logit)),
    'v5 five axes': ('yolov5', [np.moveaxis(m.reshape(1, 3, -1, *m.shape[2:]), 2, 4) for m in v5_maps(logit)]),
    'v8': ('yolov8', [v8()]),
    'v8 fractions': ('yolov8', [v8(unit=np.array([WIDTH, HEIGHT]))]),
    'v8 corners': (
        'yolov8',
        [table(lambda v: [v.centres - v.sizes / 2, v.centres + v.sizes / 2, v.scores]).transpose(0, 2, 1)],
    ),
    'v8 seg': ('yolov8', [v8('weights'), prototypes()]),
    'v8 pose': ('yolov8', [v8('points')]),
    'v8 split': ('yolov8', split(*SPLIT, score_sum)),
    'v8 split without sums': ('yolov8', split(*SPLIT)),
    'v8 split seg': ('yolov8', [*split(*SPLIT, score_sum, lambda v: v.weights), prototypes()]),
    'v8 split pose': ('yolov8', [*split(joined), table(lambda v: [v.points]).transpose(0, 2, 1).reshape(1, 2, 3, -1)]),
    'v6 split': ('yolov8', split(distances, lambda v: v.scores, score_sum)),
    'v10': ('yolov10', [final()]),
    'v10 seg': ('yolov10', [final([1] * 3, [0] * 3), prototypes()]),
    'v10 pose': ('yolov10', [final(POINTS.reshape(3, -1))]),
    'x': ('yolox', [table(offsets)]),
    'x split': ('yolox', [v.as_map(*offsets(v)) for v in levels()]),
}
