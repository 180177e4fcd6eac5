"""From a detector's outputs to boxes in the image, in the ways that programs do it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from mmdeploy_parity.detections import Detections
from mmdeploy_parity.programs.feed import Placement
from mmdeploy_parity.programs.heads import suppress


def _padded(place: Placement) -> np.ndarray:
    return np.divide(place.tensor, place.image)


def _ratio(place: Placement) -> float:
    """The ratio before the edges were rounded. The edge that set it is the one that needed no rounding."""
    return _padded(place).min() if np.equal(place.resized, place.tensor).any() else place.factor[np.argmax(place.image)]


# What boxes are divided by, in x and y.
FACTORS: dict[str, Callable[[Placement], np.ndarray | float]] = {
    'resized': lambda place: place.factor,
    'padded': _padded,
    'one': lambda place: 1.0,
    'ratio': _ratio,
    'of x': lambda place: place.factor[0],
    'of y': lambda place: place.factor[1],
    'larger padded': lambda place: _padded(place).max(),
    'swapped': lambda place: place.factor[::-1],
    'swapped edges': lambda place: np.divide(place.resized, place.image[::-1]),
    'inverse': lambda place: 1 / place.factor,
}
# What is subtracted before that, in the input's pixels.
OFFSETS: dict[str, Callable[[Placement], np.ndarray]] = {
    'own': lambda place: np.array(place.offset),
    'none': lambda place: np.zeros(2),
    'half': lambda place: np.subtract(place.tensor, place.resized) // 2,
    'exact half': lambda place: np.subtract(place.tensor, place.resized) / 2,
    'unscaled': lambda place: np.multiply(place.offset, place.factor),
}
# Each takes the first two columns and the last two.
FORMATS: dict[str, Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]] = {
    'xyxy': lambda first, last: (first, last),
    'xywh': lambda first, last: (first, last - first),
    'cxcywh': lambda first, last: ((first + last) / 2, last - first),
    'yxyx': lambda first, last: (first[:, ::-1], last[:, ::-1]),
    'from xywh': lambda first, last: (first, first + last),
    'centre for corner': lambda first, last: ((first + last) / 2, (first + last) / 2 + last - first),
    'from cxcywh': lambda first, last: (first - last / 2, first + last / 2),
}
# The far corner of what boxes are clipped to, in the image's pixels.
CLIPS: dict[str, Callable[[Placement], np.ndarray]] = {
    'canvas': lambda place: np.subtract(place.canvas, place.offset) / place.factor,
    'image': lambda place: np.array(place.image),
    'last pixel': lambda place: np.subtract(place.image, 1),
    'zero': lambda place: np.full(2, np.inf),
}


@dataclass(frozen=True)
class Reading:
    """A way to select boxes and to bring them back. The names are keys of this module's tables.

    Attributes:
        misread: The change of format before the boxes are scaled. ``format`` is the one after.
        clips_inward: Whether each corner is clipped from its own side only. A box that turns inside out is dropped.
        warps_masks: Whether masks are pasted by OpenCV's affine warp.
        whole: Makes the corners whole numbers.
        min_edge: Boxes with a shorter edge, in the image's pixels, are dropped.
        nms_iou: None where NMS is left to the model.
    """

    factor: str = 'resized'
    offset: str = 'own'
    clip: str | None = None
    clips_inward: bool = False
    warps_masks: bool = False
    misread: str = 'xyxy'
    format: str = 'xyxy'
    relative: bool = False
    whole: Callable[[np.ndarray], np.ndarray] | None = None
    relabel: Callable[[np.ndarray], np.ndarray] | None = None
    min_score: float = 0.0
    min_edge: float | None = None
    nms_iou: float | None = None
    class_agnostic: bool = False
    max_count: int | None = None

    def restore(self, boxes: np.ndarray, place: Placement) -> np.ndarray:
        """Bring boxes from the input's pixels to the image's."""
        corners = np.stack(FORMATS[self.misread](boxes[:, :2], boxes[:, 2:]))
        corners = (corners - OFFSETS[self.offset](place)) / FACTORS[self.factor](place)
        if self.clip and self.clips_inward:
            corners = np.stack([corners[0].clip(0), np.minimum(corners[1], CLIPS[self.clip](place))])
        elif self.clip:
            corners = corners.clip(0, CLIPS[self.clip](place))
        if self.whole:
            corners = self.whole(corners)
        if self.relative:
            corners = corners / place.image
        return np.hstack(FORMATS[self.format](*corners)).astype(np.float32)

    def unit(self, place: Placement) -> float:
        """Return how many of the image's pixels a step of 1 in its boxes stands for, if that is more than one."""
        pixels = np.max(FACTORS[self.factor](place) / place.factor)
        if self.relative:
            pixels *= max(place.image)
        return max(float(pixels), 1.0)

    def select(self, candidates: Detections) -> np.ndarray:
        """Return the indices of the candidates that the threshold and NMS leave."""
        indices = np.flatnonzero(candidates.scores >= self.min_score)
        if self.nms_iou is None:
            return indices
        found = candidates.take(indices)
        groups = np.zeros(len(found)) if self.class_agnostic else found.labels
        return indices[suppress(found.boxes, found.scores, groups, self.nms_iou, self.max_count)]

    def read(self, candidates: Detections, place: Placement) -> Detections:
        found = candidates.take(self.select(candidates))
        labels = self.relabel(found.labels) if self.relabel else found.labels
        found = replace(found, boxes=self.restore(found.boxes, place), labels=labels)
        if self.min_edge is None and not self.clips_inward:
            return found
        edges = found.boxes[:, 2:] - found.boxes[:, :2]
        return found.take(np.flatnonzero(edges.min(axis=1) >= (self.min_edge or 0)))


def clipped(found: Detections, image: np.ndarray) -> Detections:
    """Return detections without what lies outside the image, in which right programs may differ."""
    height, width = image.shape[:2]
    return replace(found, boxes=found.boxes.clip(0, np.array([width, height] * 2, np.float32)), suppressed=None)
