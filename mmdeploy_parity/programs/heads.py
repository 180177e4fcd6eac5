"""The decoding of raw detection heads, in NumPy. These functions are copied into ``infer.py``, so each stands alone.

A decoder returns the candidates before NMS: boxes in the pixels of the model's input, scores and labels.
"""

from __future__ import annotations

import numpy as np


def sigmoid(values: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-np.maximum(values, -80)))


def rows(level: np.ndarray, columns: int) -> np.ndarray:
    """Turn a map of the shape (1, anchors * columns, height, width) into one row for each anchor."""
    return level[0].transpose(1, 2, 0).reshape(-1, columns)


def cells(level: np.ndarray, stride: list) -> np.ndarray:
    """Return the top left corner of each cell of a map, as x and y."""
    y, x = np.indices(level.shape[2:])
    return np.stack([x.ravel(), y.ravel()], axis=1) * stride


def anchors(level: np.ndarray, stride: list, base: list) -> tuple:
    """Return the centre and the size of each anchor of a map."""
    corners = (np.tile(cells(level, stride), 2)[:, None] + base).reshape(-1, 4)
    return (corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]


def strongest(scores: np.ndarray, head: dict) -> tuple:
    """Return the row and the label of the best scores above the threshold."""
    found, labels = np.nonzero(scores > head['score_thr'])
    order = np.argsort(-scores[found, labels], kind='stable')[: head['nms_pre']]
    return found[order], labels[order]


def decode_yolox(outputs: list, head: dict) -> tuple:
    count, levels = len(head['strides']), []
    for stride, classes, shapes, objects in zip(head['strides'], outputs, outputs[count:], outputs[2 * count :]):
        scores = sigmoid(rows(classes, head['classes'])) * sigmoid(rows(objects, 1))
        centres = rows(shapes, 4)[:, :2] * stride + cells(shapes, stride)
        sizes = np.exp(rows(shapes, 4)[:, 2:]) * stride
        boxes = np.hstack([centres - sizes / 2, centres + sizes / 2])
        kept = scores.max(axis=1) >= head['score_thr']
        levels.append((boxes[kept], scores.max(axis=1)[kept], scores.argmax(axis=1)[kept]))
    return tuple(map(np.concatenate, zip(*levels)))


def decode_rtmdet(outputs: list, head: dict) -> tuple:
    levels = []
    for stride, classes, distances in zip(head['strides'], outputs, outputs[len(head['strides']) :]):
        scores = sigmoid(rows(classes, head['classes']))
        points = cells(classes, stride) + np.multiply(stride, head['offset'])
        boxes = np.tile(points, 2) + rows(distances, 4) * [-1, -1, 1, 1]
        found, labels = strongest(scores, head)
        levels.append((boxes[found], scores[found, labels], labels))
    return tuple(map(np.concatenate, zip(*levels)))


def decode_anchors(outputs: list, head: dict) -> tuple:
    levels = []
    for stride, base, classes, shifts in zip(head['strides'], head['anchors'], outputs, outputs[len(outputs) // 2 :]):
        if head['softmax']:  # The last column is the background.
            logits = rows(classes, head['classes'] + 1)
            odds = np.exp(logits - logits.max(axis=1, keepdims=True))
            scores = odds[:, :-1] / odds.sum(axis=1, keepdims=True)
        else:
            scores = sigmoid(rows(classes, head['classes']))
        deltas = rows(shifts, 4) * head['delta_std'] + head['delta_mean']
        centres, sizes = anchors(classes, stride, base)
        centres = centres + deltas[:, :2] * sizes
        sizes = sizes * np.exp(deltas[:, 2:]).clip(16 / 1000, 1000 / 16)
        boxes = np.hstack([centres - sizes / 2, centres + sizes / 2])
        found, labels = strongest(scores, head)
        levels.append((boxes[found], scores[found, labels], labels))
    return tuple(map(np.concatenate, zip(*levels)))


def decode_yolov3(outputs: list, head: dict) -> tuple:
    levels = []
    for stride, base, level in zip(head['strides'], head['anchors'], outputs):
        values = rows(level, head['classes'] + 5)
        centres, sizes = anchors(level, stride, base)
        centres = centres + (sigmoid(values[:, :2]) - 0.5) * stride
        sizes = sizes * np.exp(values[:, 2:4])
        levels.append(np.hstack([centres - sizes / 2, centres + sizes / 2, sigmoid(values[:, 4:])]))
    table = np.concatenate(levels)
    table = table[table[:, 4] >= head['conf_thr']]
    found, labels = strongest(table[:, 5:], head)
    return table[found, :4], table[found, 5 + labels] * table[found, 4], labels


def select(boxes: list, scores: list, head: dict) -> tuple:
    """Return the candidates of all levels together. Without multi_label, a box stands for its best class alone."""
    all_boxes, table = np.concatenate(boxes), np.concatenate(scores)
    if not head['multi_label']:
        table = np.where(np.arange(head['classes']) == table.argmax(axis=1)[:, None], table, -np.inf)
    found, labels = strongest(table, head)
    return all_boxes[found], table[found, labels], labels


def decode_yolov5(outputs: list, head: dict) -> tuple:
    boxes, scores = [], []
    for stride, base, level in zip(head['strides'], head['anchors'], outputs):
        values = sigmoid(rows(level, head['classes'] + 5))
        centres, sizes = anchors(level, stride, base)
        centres = centres + (values[:, :2] * 2 - 1) * stride
        sizes = sizes * (values[:, 2:4] * 2) ** 2
        boxes.append(np.hstack([centres - sizes / 2, centres + sizes / 2]))
        scores.append(values[:, 5:] * values[:, 4:5])
    return select(boxes, scores, head)


def decode_yolov8(outputs: list, head: dict) -> tuple:
    """Also for mmyolo's YOLOv6, PP-YOLOE and RTMDet."""
    boxes, scores = [], []
    for stride, classes, distances in zip(head['strides'], outputs, outputs[len(head['strides']) :]):
        points = cells(classes, stride) + np.multiply(stride, head['offset'])
        boxes.append(np.tile(points, 2) + rows(distances, 4) * [-1, -1, 1, 1] * np.tile(stride, 2))
        scores.append(sigmoid(rows(classes, head['classes'])))
    return select(boxes, scores, head)


def suppress(boxes: np.ndarray, scores: np.ndarray, groups: np.ndarray, iou: float, most: int | None) -> np.ndarray:
    """Return the indices that NMS keeps, best first. Only boxes of one group compete."""
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    waiting = np.argsort(-scores, kind='stable')
    kept: list = []
    while len(waiting) and len(kept) != most:
        best, waiting = waiting[0], waiting[1:]
        kept.append(best)
        sides = np.minimum(boxes[best, 2:], boxes[waiting, 2:]) - np.maximum(boxes[best, :2], boxes[waiting, :2])
        overlap = sides.clip(0).prod(axis=1)
        is_duplicate = overlap > iou * (areas[best] + areas[waiting] - overlap)
        waiting = waiting[~(is_duplicate & (groups[waiting] == groups[best]))]
    return np.array(kept, int)
