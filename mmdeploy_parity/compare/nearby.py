"""Find the boxes that lie near a box, so that not every box is measured against every other.

A box is a point with four coordinates, and the distance between two boxes is the sum of their four differences.
A search may return more boxes than are in reach, but never fewer, so the caller applies its own exact test.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from scipy.spatial import cKDTree

from mmdeploy_parity.compare.boxes import SAME_PLACE_PX
from mmdeploy_parity.settings import Tolerance

_CELLS_AT_ONCE = 1 << 20
# Up to this many boxes, it is quicker to measure all of them than to build a tree.
_FEW_BOXES = 64
# Likewise for a box that has more than this share of all boxes in reach.
_CROWDED = 1 / 8
# The tree cannot hold NaN, or coordinates whose sums overflow.
_LARGEST_COORDINATE = 1e100
# A reach is widened by this share, so that rounding loses no box at its very end.
_MARGIN = 1e-6


def row_blocks(rows: int, columns: int) -> Iterator[np.ndarray]:
    """Yield the rows of a matrix in runs that are small enough to hold."""
    step = max(1, _CELLS_AT_ONCE // max(columns, 1))
    return (np.arange(start, min(start + step, rows)) for start in range(0, rows, step))


def overlap_reach(boxes: np.ndarray, least_iou: float) -> np.ndarray:
    """Return the distance from each box within which all boxes lie that reach an IoU, or are in the same place.

    The union holds the intersection and a strip along each of its sides, as wide as that coordinate differs. So
    ``1 / IoU - 1`` is at least the distance divided by the longer side of either box.
    """
    if least_iou <= 0:
        return np.full(len(boxes), np.inf)
    longer_sides = (boxes[:, 2:].astype(np.float64) - boxes[:, :2]).max(axis=1)
    return np.maximum(longer_sides * (1 / least_iou - 1), 4 * SAME_PLACE_PX)


def agreement_reach(boxes: np.ndarray, tolerance: Tolerance) -> np.ndarray:
    """Return the distance from each box within which all boxes lie that agree with it."""
    reach = overlap_reach(boxes, tolerance.min_iou or 0)
    return reach if tolerance.max_shift_px is None else np.minimum(reach, 4 * tolerance.max_shift_px)


class BoxIndex:
    """A set of boxes that can be searched by place."""

    def __init__(self, boxes: np.ndarray):
        self._boxes = boxes
        self._everything = np.arange(len(boxes))

    def around(self, box: np.ndarray, reach: float) -> np.ndarray:
        """Return the indices of the boxes that may be in reach of one box."""
        if self._tree is None or not _fit_a_tree(box):
            return self._everything
        return np.array(self._tree.query_ball_point(box, reach * (1 + _MARGIN), p=1), int)

    def candidates(self, boxes: np.ndarray, reach: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield runs of ``boxes`` as a column of their indices, and beside each the indices of its candidates.

        Where every box is a candidate, the candidates are a single row, which broadcasts.
        """
        widths = self._widths(boxes, reach)
        for width in np.unique(widths[widths > 0]).tolist():
            alike = np.flatnonzero(widths == width)
            for block in row_blocks(len(alike), width):
                rows = alike[block]
                if self._tree is None or width == len(self._boxes):
                    yield rows[:, None], self._everything[None]
                else:
                    yield rows[:, None], self._tree.query(boxes[rows], width, p=1)[1].reshape(len(rows), width)

    def _widths(self, boxes: np.ndarray, reach: np.ndarray) -> np.ndarray:
        """Return how many of the nearest boxes to measure for each box. Powers of two keep the runs few."""
        if self._tree is None or not _fit_a_tree(boxes):
            return np.full(len(boxes), len(self._boxes))
        counts = self._tree.query_ball_point(boxes, reach * (1 + _MARGIN), p=1, return_length=True)
        widths = (counts > 0) * 2 ** np.ceil(np.log2(np.maximum(counts, 1))).astype(int)
        return np.where(widths > _CROWDED * len(self._boxes), len(self._boxes), widths)

    @cached_property
    def _tree(self) -> cKDTree | None:
        return cKDTree(self._boxes) if len(self._boxes) > _FEW_BOXES and _fit_a_tree(self._boxes) else None


def _fit_a_tree(boxes: np.ndarray) -> bool:
    return float(np.abs(boxes).max(initial=0)) < _LARGEST_COORDINATE
