"""What a detector found in one image, as plain arrays in the image's own pixels."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

# Scores run from 0 to 1, and int8 can overshoot by a few steps.
HIGHEST_SCORE = 1.05
# How many of the candidates are kept that a limit on their number has cut off.
MAX_RUNNERS_UP = 20


@dataclass(frozen=True)
class Mask:
    """A binary mask, held as the positions at which it switches on and off, column by column."""

    edges: np.ndarray

    @classmethod
    def from_bitmap(cls, bitmap: np.ndarray) -> Mask:
        pixels = np.concatenate([[False], bitmap.ravel(order='F').astype(bool), [False]])
        return cls(np.flatnonzero(pixels[1:] != pixels[:-1]))

    @property
    def area(self) -> int:
        return int((self.edges[1::2] - self.edges[::2]).sum())

    def difference(self, other: Mask) -> int:
        """Count the pixels that are set in exactly one of the two masks."""
        return Mask(np.sort(np.concatenate([self.edges, other.edges]))).area

    def iou(self, other: Mask) -> float:
        total, different = self.area + other.area, self.difference(other)
        return (total - different) / (total + different) if total else 1.0


@dataclass(frozen=True)
class Detections:
    """Boxes ``(x1, y1, x2, y2)`` with their scores, labels and, for instance segmentation, masks.

    Attributes:
        suppressed: The candidates that NMS or the limit on their number removed, where they are known. They tell a
            tie from a fault.
        finite: Whether the model's raw outputs were free of NaN and infinity, which post-processing can hide.
        keypoints: For a pose model, each box's points as x, y and score, in the shape (boxes, points, 3).
    """

    boxes: np.ndarray = field(default_factory=lambda: np.zeros((0, 4), np.float32))
    scores: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))
    labels: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    masks: tuple[Mask, ...] | None = None
    suppressed: Detections | None = None
    finite: bool = True
    keypoints: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.scores)

    def take(self, indices: np.ndarray) -> Detections:
        """Return the detections at ``indices``, in that order."""
        masks = None if self.masks is None else tuple(self.masks[index] for index in indices)
        keypoints = None if self.keypoints is None else self.keypoints[indices]
        columns = self.boxes[indices], self.scores[indices], self.labels[indices]
        return Detections(*columns, masks, self.suppressed, self.finite, keypoints)
