"""Compare the keypoints of paired detections, as a YOLO pose model gives them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mmdeploy_parity.compare import estimates
from mmdeploy_parity.compare.measures.base import mean_score_limit
from mmdeploy_parity.compare.measures.keypoints import IN_PLACE, RESCORED, VISIBLE
from mmdeploy_parity.detections import Detections
from mmdeploy_parity.results.detections import PointHarm
from mmdeploy_parity.settings import Tolerance


class PairedPoints:
    """The keypoints of pairs of boxes. Arrays have a row for each pair and a column for each point.

    Attributes:
        counted: Marks the points that either model is sure of. The others are out of view and can land anywhere.
        moves: Each point's error in x and y, in pixels. Like ``score_errors``, it is 0 where a point is not counted.
        sizes: The width and height of each reference box, at least one pixel.
    """

    def __init__(self, reference: np.ndarray, converted: np.ndarray, boxes: np.ndarray):
        count = max(reference.shape[1], converted.shape[1])
        self._ours, self._theirs = _padded(reference, count), _padded(converted, count)
        self.counted = np.maximum(self._ours[..., 2], self._theirs[..., 2]) >= VISIBLE
        errors = (self._theirs - self._ours) * self.counted[..., None]
        self.moves, self.score_errors = errors[..., :2], np.abs(errors[..., 2])
        self.sizes = np.maximum(boxes[:, 2:].astype(np.float64) - boxes[:, :2], 1)

    @property
    def largest_shifts(self) -> np.ndarray:
        """The largest coordinate difference in each pair."""
        return np.abs(self.moves).max(axis=(1, 2), initial=0)

    @property
    def largest_score_errors(self) -> np.ndarray:
        return self.score_errors.max(axis=1, initial=0)

    def are_shifted(self, tolerance: Tolerance) -> np.ndarray:
        """Mark the pairs in which a point moves farther than an edge of the box may."""
        allowed = np.full(len(self.sizes), np.inf if tolerance.max_shift_px is None else tolerance.max_shift_px)
        if tolerance.min_iou is not None:
            allowed = np.minimum(allowed, (1 - tolerance.min_iou) * self.sizes.max(axis=1))
        return self.largest_shifts > allowed

    def places(self, pair: int) -> list[tuple[float, float, float, float]]:
        """Return the counted points of one pair, as the reference's x and y and then the converted model's."""
        both = np.c_[self._ours[pair, :, :2], self._theirs[pair, :, :2]]
        return list(map(tuple, both[self.counted[pair]].round(1).tolist()))


def pair_points(
    reference: Detections, converted: Detections, rows: np.ndarray, columns: np.ndarray
) -> PairedPoints | None:
    """Return the keypoints of some pairs of boxes, or None unless both models give keypoints."""
    if reference.keypoints is None or converted.keypoints is None:
        return None
    return PairedPoints(reference.keypoints[rows], converted.keypoints[columns], reference.boxes[rows])


def _padded(points: np.ndarray, count: int) -> np.ndarray:
    """Give a model that has too few points the missing ones, with a score of 0."""
    return np.pad(points.astype(np.float64), [(0, 0), (0, count - points.shape[1]), (0, 0)])


class PointSums(NamedTuple):
    """The counts and summed errors of one image's keypoints. ``x`` and ``y`` are shares of the boxes' size."""

    points: int = 0
    moved: int = 0
    rescored: int = 0
    drift: float = 0.0
    score_error: float = 0.0
    x: float = 0.0
    y: float = 0.0


def sum_points(points: PairedPoints, tolerance: Tolerance) -> PointSums:
    """Measure one image's keypoints as the keypoints task does, with the box's diagonal as the object's size."""
    distances = np.linalg.norm(points.moves, axis=-1) / np.linalg.norm(points.sizes, axis=-1)[:, None]
    is_moved = distances > IN_PLACE
    is_rescored = points.score_errors > RESCORED * mean_score_limit(tolerance)
    return PointSums(
        int(points.counted.sum()),
        int(is_moved.sum()),
        int((is_rescored & ~is_moved).sum()),
        distances.clip(max=1).sum(),
        points.score_errors.sum(),
        *(points.moves / points.sizes[:, None]).clip(-1, 1).sum(axis=(0, 1)),
    )


def pool_points(images: list[PointSums]) -> PointHarm | None:
    """Pool the keypoints of all images. Return None if none was compared."""
    if not any(image.points for image in images):
        return None
    points, moved, rescored, drift, score_error, x, y = map(np.array, zip(*images))
    biases = [estimates.magnitude(bias) for bias in (estimates.mean(x, points), estimates.mean(y, points)) if bias]
    return PointHarm(
        points=points.sum(),
        moved=moved.sum(),
        rescored=rescored.sum(),
        loss=estimates.share(moved + rescored, points),
        drift=estimates.mean(drift, points),
        bias=max(biases, key=lambda bias: bias.value),
        score_error=estimates.mean(score_error, points),
    )
