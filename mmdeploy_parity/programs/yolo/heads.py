"""The decoding of YOLO's outputs, in NumPy. These functions are copied into ``infer.py``, so each stands alone.

A decoder returns the candidates before NMS: boxes in the pixels of the model's input, scores, labels, and each
candidate's further columns, which are its mask coefficients or its keypoints.
"""

from __future__ import annotations

import numpy as np

from mmdeploy_parity.programs.heads import cells, rows, sigmoid


def best_classes(boxes: np.ndarray, scores: np.ndarray, further: np.ndarray, head: dict) -> tuple:
    """Give each box its best class, and keep those whose score reaches the threshold."""
    kept = scores.max(axis=1) >= head['score_thr']
    return boxes[kept], scores[kept].max(axis=1), scores[kept].argmax(axis=1), further[kept]


def corners(centres: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    return np.hstack([centres - sizes / 2, centres + sizes / 2])


def grid(size: list, strides: list, anchors: int = 1) -> tuple:
    """Return the column and the row of the cell behind each row of a table, and its stride."""
    places, steps = [], []
    for stride in strides:
        y, x = np.indices((anchors, -(-size[1] // stride), -(-size[0] // stride)))[1:]
        places.append(np.stack([x.ravel(), y.ravel()], axis=1))
        steps.append(np.full((x.size, 1), stride))
    return np.concatenate(places), np.concatenate(steps)


def decode_table(outputs: list, head: dict) -> tuple:
    """Read a table with a row for each anchor: its box, any objectness, its class scores and further columns."""
    table = outputs[head['output']][0].astype(np.float32)
    table = table.T if head['transposed'] else table
    first, second = table[:, :2] * head['unit'], table[:, 2:4] * head['unit']
    if head['boxes'] == 'offsets':
        places, strides = grid(head['size'], head['strides'])
        first, second = (first + places) * strides, np.exp(second) * strides
    boxes = np.hstack([first, second]) if head['boxes'] == 'corners' else corners(first, second)
    objectness, scores, further = np.split(table[:, 4:], np.cumsum([head['objectness'], head['classes']]), axis=1)
    return best_classes(boxes, scores * objectness.prod(axis=1, keepdims=True), further, head)


def decode_final(outputs: list, head: dict) -> tuple:
    """Read the rows of a model that needs no NMS: two corners, a score, a label and further columns."""
    table = outputs[head['output']][0].astype(np.float32)
    table = table[table[:, 4] >= head['score_thr']]
    return table[:, :4] * np.tile(head['unit'], 2), table[:, 4], np.rint(table[:, 5]).astype(int), table[:, 6:]


def decode_anchor_maps(outputs: list, head: dict) -> tuple:
    """Read YOLOv5's maps, which hold each anchor's box, objectness and class scores."""
    levels = []
    for stride, sizes, (main, *coefficients) in zip(head['strides'], head['anchors'], head['levels']):
        level = outputs[main]
        if level.ndim == 5:  # The anchors come first and the values last.
            level = level.transpose(0, 1, 4, 2, 3).reshape(1, -1, *level.shape[2:4])
        values = rows(level, 5 + head['classes'])
        values = sigmoid(values) if head['logits'] else values
        centres = np.repeat(cells(level, stride), len(sizes), axis=0) + (values[:, :2] * 2 - 0.5) * stride
        boxes = corners(centres, (values[:, 2:4] * 2) ** 2 * np.resize(sizes, (len(values), 2)))
        weights = [rows(outputs[index], outputs[index].shape[1] // len(sizes)) for index in coefficients]
        levels.append((boxes, values[:, 5:] * values[:, 4:5], np.hstack([values[:, :0], *weights])))
    boxes, scores, further = map(np.concatenate, zip(*levels))
    return best_classes(boxes, scores, further, head)


def decode_offset_maps(outputs: list, head: dict) -> tuple:
    """Read YOLOX's maps, which hold each cell's box, objectness and class scores."""
    levels = []
    for stride, (main,) in zip(head['strides'], head['levels']):
        values = rows(outputs[main], 5 + head['classes'])
        boxes = corners(cells(outputs[main], stride) + values[:, :2] * stride, np.exp(values[:, 2:4]) * stride)
        levels.append((boxes, values[:, 5:] * values[:, 4:5], values[:, :0]))
    boxes, scores, further = map(np.concatenate, zip(*levels))
    return best_classes(boxes, scores, further, head)


def decode_distance_maps(outputs: list, head: dict) -> tuple:
    """Read YOLOv8's maps: each cell's distances to the four edges, its class scores and any mask coefficients."""
    levels = []
    for stride, indices in zip(head['strides'], head['levels']):
        level = np.concatenate([outputs[index] for index in indices], axis=1)
        ends = np.cumsum([4 * head['bins'], head['classes']])
        distances, scores, further = np.split(rows(level, level.shape[1]), ends, axis=1)
        if head['bins'] > 1:  # A distance is the mean of a distribution over whole numbers of strides.
            logits = distances.reshape(-1, 4, head['bins'])
            odds = np.exp(logits - logits.max(axis=2, keepdims=True))
            distances = odds @ np.arange(head['bins']) / odds.sum(axis=2)
        boxes = np.tile(cells(level, stride) + stride / 2, 2) + distances * [-1, -1, 1, 1] * stride
        levels.append((boxes, sigmoid(scores) if head['logits'] else scores, further))
    boxes, scores, further = map(np.concatenate, zip(*levels))
    if head['points'] is not None:
        further = outputs[head['points']].reshape(-1, len(boxes)).T
    return best_classes(boxes, scores, further, head)
