"""Box geometry, and the rule by which two boxes agree."""

from __future__ import annotations

from functools import reduce

import numpy as np

from mmdeploy_parity.settings import Tolerance

# Boxes this close are the same box, even if they are too thin to overlap.
SAME_PLACE_PX = 0.5


def corner_shift(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the largest coordinate difference. The leading axes broadcast."""
    return reduce(np.maximum, (np.abs(ours - theirs) for ours, theirs in zip(_columns(first), _columns(second))))


def box_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the IoU, which is 1 for two boxes with no area in the same place. The leading axes broadcast."""
    ours, theirs = _columns(first), _columns(second)
    overlap = _area(*map(np.maximum, ours[:2], theirs[:2]), *map(np.minimum, ours[2:], theirs[2:]))
    union = _area(*ours) + _area(*theirs) - overlap
    if (union > 0).all():
        return overlap / union
    same_place = np.asarray(corner_shift(first, second) <= SAME_PLACE_PX, np.float64)
    return np.divide(overlap, union, out=same_place, where=union > 0)


def _columns(boxes: np.ndarray) -> list[np.ndarray]:
    # NumPy is several times slower along a last axis of length 4.
    return [boxes[..., index].astype(np.float64) for index in range(4)]


def _area(x1: np.ndarray, y1: np.ndarray, x2: np.ndarray, y2: np.ndarray) -> np.ndarray:
    return np.maximum(x2 - x1, 0) * np.maximum(y2 - y1, 0)


def boxes_agree(iou: np.ndarray, shift: np.ndarray, tolerance: Tolerance) -> np.ndarray:
    """Tell which pairs of boxes lie within the tolerance."""
    agree = np.ones(np.shape(iou), bool)
    if tolerance.max_shift_px is not None:
        agree &= shift <= tolerance.max_shift_px
    if tolerance.min_iou is not None:
        agree &= iou >= tolerance.min_iou
    return agree
