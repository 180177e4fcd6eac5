"""Box geometry, and the rule by which two boxes agree."""

from __future__ import annotations

import numpy as np

from mmdeploy_parity.settings import Tolerance

# Boxes this close are the same box, even if they are too thin to overlap.
SAME_PLACE_PX = 0.5


def corner_shift(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the largest coordinate difference. The leading axes broadcast."""
    return np.abs(first.astype(np.float64) - second).max(axis=-1)


def box_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the IoU, which is 1 for two boxes with no area in the same place. The leading axes broadcast."""
    first, second = first.astype(np.float64), second.astype(np.float64)
    overlap = _area(np.maximum(first[..., :2], second[..., :2]), np.minimum(first[..., 2:], second[..., 2:]))
    union = _area(first[..., :2], first[..., 2:]) + _area(second[..., :2], second[..., 2:]) - overlap
    if (union > 0).all():
        return overlap / union
    same_place = np.asarray(corner_shift(first, second) <= SAME_PLACE_PX, np.float64)
    return np.divide(overlap, union, out=same_place, where=union > 0)


def _area(top_left: np.ndarray, bottom_right: np.ndarray) -> np.ndarray:
    sides = np.maximum(bottom_right - top_left, 0)
    return sides[..., 0] * sides[..., 1]


def boxes_agree(iou: np.ndarray, shift: np.ndarray, tolerance: Tolerance) -> np.ndarray:
    """Tell which pairs of boxes lie within the tolerance."""
    agree = np.ones(np.shape(iou), bool)
    if tolerance.max_shift_px is not None:
        agree &= shift <= tolerance.max_shift_px
    if tolerance.min_iou is not None:
        agree &= iou >= tolerance.min_iou
    return agree
