"""Which of a detector's candidates a script should draw, given the threshold and the NMS that it has chosen.

NMS has many right forms, which differ on ties and on boxes near its limit. Those cases go as the script has drawn them.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mmdeploy_parity.compare.boxes import box_iou, corner_shift
from mmdeploy_parity.detections import Detections
from mmdeploy_parity.programs.feed import Placement
from mmdeploy_parity.programs.reading import FORMATS, Reading

UNDRAWN = -1

# Some scripts cut at the objectness and at the class score apart, so their products have no sharp limit below this.
FREE_SCORES = 0.5
_IOU_SLACK, _MOST_IOU_SLACK = 0.03, 0.3
# A drawn box that equals no candidate is shown beside one that it overlaps by this much, and that has this score.
_SAME_OBJECT, _USUAL_SCORE = 0.6, 0.2


@dataclass(frozen=True)
class Rule:
    """A script's way to select boxes.

    Attributes:
        lowest: The lowest score that it has drawn.
        nms_format: The key of `FORMATS` by which its NMS misreads the boxes.
        skipped: The classes that it never draws.
    """

    lowest: float
    nms_iou: float
    class_agnostic: bool = False
    nms_format: str = 'xyxy'
    skipped: Collection[int] = ()


class Scene(NamedTuple):
    """A picture's candidates in the pixels of the input, and the boxes that were drawn on it.

    Attributes:
        limit: The most pixels between the corners of two boxes that are the same.
        is_ornament: Which of those look like something else than a detection. They count only if they equal one.
    """

    candidates: Detections
    place: Placement
    drawn: np.ndarray
    is_ornament: np.ndarray | bool = False
    limit: float = 0.0

    def restored(self, reading: Reading, indices: np.ndarray | slice = slice(None)) -> np.ndarray:
        """What lies outside the picture cannot be seen, and right scripts differ in it."""
        return reading.restore(self.candidates.boxes[indices], self.place).clip(0, self.place.image * 2)


class Landing:
    """Which candidates lie on which drawn boxes, if the script brings them back to the picture in some way.

    Attributes:
        best: For each drawn box, the candidate with the highest score that stands for it, or `UNDRAWN`.
    """

    def __init__(self, scene: Scene, reading: Reading):
        self.scene, limit = scene, scene.limit
        self.boxes, drawn = scene.restored(reading), scene.drawn.clip(0, scene.place.image * 2)
        shifts = corner_shift(self.boxes[:, None], drawn[None])
        counts = (shifts <= limit).any(axis=0) | np.logical_not(scene.is_ornament)
        self.drawn, self._shifts = drawn[counts], shifts[:, counts]
        self.is_exact = self._shifts <= limit
        self._fits = self.is_exact.copy()
        loose = np.flatnonzero(~self.is_exact.any(axis=0))
        is_near = box_iou(self.boxes[:, None], self.drawn[None, loose]) > _SAME_OBJECT
        self._fits[:, loose] = is_near & (scene.candidates.scores >= _USUAL_SCORE)[:, None]
        scores = np.where(self._fits, scene.candidates.scores[:, None], -1)
        self.best = np.where(self._fits.any(axis=0), np.vstack([scores, -np.ones(len(self.drawn))]).argmax(0), UNDRAWN)

    def select(self, rule: Rule) -> dict[int, int]:
        """Return the candidates that are due, each with its drawn box or `UNDRAWN`."""
        found = self.scene.candidates
        is_sure = (found.scores > max(rule.lowest, FREE_SCORES)) & ~np.isin(found.labels, list(rule.skipped))
        order = np.lexsort((self._shifts.min(axis=1, initial=np.inf), -found.scores))
        order = order[(is_sure | self._fits.any(axis=1))[order]]
        overlaps = _Overlaps(self.scene, order, rule)
        is_drawn = self.is_exact[order].any(axis=1)
        kept: dict[int, int] = {}
        claimed: set[int] = set()
        for position, index in enumerate(order.tolist()):
            if overlaps.surely_drops(position):
                continue
            drawn = sorted(np.flatnonzero(self._fits[index]).tolist(), key=self._shifts[index].__getitem__)
            free = [box for box in drawn if box not in claimed]
            if free or (is_sure[index] and overlaps.surely_keeps(position, is_drawn)):
                kept[index] = [*free, *drawn, UNDRAWN][0]
                claimed.add(kept[index])
                overlaps.add(position)
        return kept

    def mismatches(self, rule: Rule) -> int:
        """Count the boxes that are due and not drawn in their place, and those that are drawn and not due."""
        kept = self.select(rule)
        misplaced = sum(box == UNDRAWN or not self.is_exact[index, box] for index, box in kept.items())
        return misplaced + len(self.surplus(kept))

    def surplus(self, kept: Mapping[int, int]) -> list[int]:
        """Return the drawn boxes that stand for none of the kept candidates. A box may be drawn twice."""
        is_due = self.is_exact[list(kept)].any(axis=0)
        return sorted({*np.flatnonzero(~is_due).tolist()} - {*kept.values()})


class _Overlaps:
    """Each candidate's largest IoU with a box that was kept. A script may clip its boxes before NMS, or round them."""

    def __init__(self, scene: Scene, order: np.ndarray, rule: Rule):
        boxes = [scene.restored(Reading(), order), Reading().restore(scene.candidates.boxes[order], scene.place)]
        if rule.nms_format != 'xyxy':  # The damage depends on the pixels in which that happens.
            boxes.append(scene.candidates.boxes[order])
        self._boxes = np.array([np.hstack(FORMATS[rule.nms_format](one[:, :2], one[:, 2:])) for one in boxes])
        self._groups = np.zeros(len(order)) if rule.class_agnostic else scene.candidates.labels[order]
        edges = (boxes[1][:, 2:] - boxes[1][:, :2]).min(axis=1, initial=np.inf).clip(1)
        self._slack = np.minimum(_IOU_SLACK + scene.limit / 2 / edges, _MOST_IOU_SLACK)
        self._scores, self._limit = scene.candidates.scores[order], rule.nms_iou
        self._with_any, self._with_better = np.zeros((2, len(boxes), len(order)))

    def _ious(self, position: int) -> np.ndarray:
        return box_iou(self._boxes[:, position, None], self._boxes) * (self._groups == self._groups[position])

    def add(self, position: int) -> None:
        ious = self._ious(position)
        self._with_any = np.maximum(self._with_any, ious)
        # Among equal scores, which int8 gives often, a script may take either box first.
        self._with_better = np.maximum(self._with_better, ious * (self._scores < self._scores[position]))

    def surely_drops(self, position: int) -> bool:
        return self._with_better[:, position].min() > self._limit + self._slack[position]

    def surely_keeps(self, position: int, is_drawn: np.ndarray) -> bool:
        limit = max(self._limit - self._slack[position], _IOU_SLACK)
        if self._with_any[:, position].max() >= limit:
            return False
        is_tied = is_drawn & (self._scores == self._scores[position])
        return self._ious(position)[:, is_tied].max(initial=0) < limit
