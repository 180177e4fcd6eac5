"""From a model's outputs to class scores, a label map or keypoints. These functions are copied into ``infer.py``.

Each takes the outputs, its settings, the corners of the model's input in the image's pixels, and the image's size.
"""

from __future__ import annotations

import numpy as np

# What the two usual outputs of a pose estimator hold, for its contract.
SIMCC = "Scores along x and along y for each point. A point lies at their peaks, as shares of the input's size"
HEATMAPS = 'A heatmap for each point. It lies at the peak, moved by a quarter of a cell towards the higher neighbours'


def softmax(logits: np.ndarray) -> np.ndarray:
    odds = np.exp(logits - logits.max(axis=0))
    return odds / odds.sum(axis=0)


def class_scores(outputs: list, head: dict, area: np.ndarray, image_size: tuple) -> np.ndarray:
    scores = outputs[head['output']].astype(np.float32).ravel()
    return softmax(scores) if head['logits'] else scores


def maps_of(outputs: list, head: dict) -> np.ndarray:
    """Return an output in the shape (channels, height, width)."""
    maps = outputs[head['output']]
    return maps[0].transpose(2, 0, 1) if head['channels_last'] else maps.reshape(-1, *maps.shape[-2:])


def nearest_cells(start: float, end: float, pixels: int, count: int) -> np.ndarray:
    """Return the cell of a map for each pixel along one axis, as PyTorch's nearest resize chooses it."""
    steps = np.float32(np.arange(pixels) - start) * np.float32(count / (end - start))
    return np.floor(steps).astype(int).clip(0, count - 1)


def bilinear(values: np.ndarray, area: np.ndarray, image_size: tuple, align_corners: bool) -> np.ndarray:
    """Bring one map to the image's pixels."""
    for axis in (1, 0):
        start, end, count = area[1 - axis], area[3 - axis], values.shape[axis]
        pixels = np.arange(image_size[1 - axis]) - start
        if align_corners:
            places = (pixels * (count - 1) / max(end - start - 1, 1)).clip(0, count - 1)
        else:
            places = ((pixels + 0.5) * count / (end - start) - 0.5).clip(0, count - 1)
        before, share = places.astype(int), np.expand_dims(np.float32(places % 1), 1 - axis)
        values = values.take(before, axis) * (1 - share) + values.take(np.minimum(before + 1, count - 1), axis) * share
    return values


def best_by_pixel(maps: np.ndarray, area: np.ndarray, image_size: tuple, align_corners: bool) -> np.ndarray:
    """Resize the scores one class at a time, since all of them at once can take gigabytes."""
    best, labels = np.full(image_size[::-1], -np.inf), np.zeros(image_size[::-1], int)
    for label, scores in enumerate(maps):
        resized = bilinear(scores, area, image_size, align_corners)
        labels[resized > best] = label
        best = np.maximum(best, resized)
    return labels


def label_map(outputs: list, head: dict, area: np.ndarray, image_size: tuple) -> np.ndarray:
    """Return each pixel's label. It is -1 where the model has not seen the pixel, or scores it below the threshold."""
    maps = maps_of(outputs, head)
    x, y = (nearest_cells(area[n], area[n + 2], image_size[n], maps.shape[2 - n]) for n in (0, 1))
    if len(maps) == 1 and head['foreground'] is None:
        labels = np.rint(maps[0]).astype(int)[y[:, None], x]
    else:
        if len(maps) == 1:  # One channel of scores is a choice between two classes.
            maps = np.concatenate([np.full_like(maps, head['foreground']), maps])
        nearest = maps.argmax(axis=0)[y[:, None], x]
        labels = best_by_pixel(maps, area, image_size, head['align_corners']) if head['resizes_scores'] else nearest
        sureness = (softmax(maps) if head['logits'] else maps).max(axis=0)
        labels[sureness[y[:, None], x] < head['score_threshold']] = -1
    columns, rows = (
        np.abs(np.arange(image_size[n]) + 0.5 - area[n::2].mean()) <= np.ptp(area[n::2]) / 2 for n in (0, 1)
    )
    return np.where(rows[:, None] & columns, labels, -1)


def in_image(shares: np.ndarray, scores: np.ndarray, area: np.ndarray) -> dict:
    """Bring points from shares of the input's width and height to the image's pixels."""
    return dict(keypoints=area[:2] + shares * (area[2:] - area[:2]), scores=scores)


def simcc_keypoints(outputs: list, head: dict, area: np.ndarray, image_size: tuple) -> dict:
    """Read SimCC's two vectors of scores for each point, one along x and one along y."""
    vectors = [output[0] for output in outputs[:2]]
    scores = np.minimum(*(vector.max(axis=1) for vector in vectors))
    peaks = np.where(scores[:, None] > 0, np.stack([vector.argmax(axis=1) for vector in vectors], axis=1), -1)
    return in_image(peaks / [vector.shape[1] for vector in vectors], scores, area)


def heatmap_keypoints(outputs: list, head: dict, area: np.ndarray, image_size: tuple) -> dict:
    """Take each heatmap's best cell, and move it by a quarter of a cell towards its higher neighbours."""
    maps = maps_of(outputs, head)
    height, width = maps.shape[1:]
    scores, peaks = maps.max(axis=(1, 2)), np.full((len(maps), 2), -1.0)
    for index in np.flatnonzero(scores > 0):
        heat = maps[index]
        y, x = divmod(int(heat.argmax()), width)
        slope_x = heat[y, x + 1] - heat[y, x - 1] if 1 < x < width - 1 and y > 0 else 0
        slope_y = heat[y + 1, x] - heat[y - 1, x] if 1 < y < height - 1 and x > 0 else 0
        peaks[index] = np.array([x, y]) + np.sign([slope_x, slope_y]) / 4
    return in_image(peaks / [width, height], scores, area)


def plain_keypoints(outputs: list, head: dict, area: np.ndarray, image_size: tuple) -> dict:
    """Read points that the model gives as coordinates."""
    points = outputs[head['output']].reshape(-1, head['columns'])
    scores = np.ones(len(points)) if head['scores'] is None else outputs[head['scores']].ravel()
    return in_image(points[:, :2] / head['extent'], scores, area)
