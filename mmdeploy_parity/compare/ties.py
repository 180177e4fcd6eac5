"""Tell a box that rounding tipped over one of the detector's cuts from a box that is wrong.

Final outputs cannot do that alone: a box moved by a fault looks just like another winner of an NMS tie. So an NMS
tie counts only when the reference itself had the other box among the candidates that it suppressed.
"""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np

from mmdeploy_parity.compare.boxes import box_iou, boxes_agree, corner_shift
from mmdeploy_parity.compare.nearby import BoxIndex, agreement_reach, overlap_reach
from mmdeploy_parity.detections import MAX_RUNNERS_UP, Detections
from mmdeploy_parity.results.detections import SelectionRules
from mmdeploy_parity.settings import Tolerance

# How far fp32 rounding can move the IoU of two boxes. An IoU tolerance brings its own figure.
_FP32_IOU_SLACK = 1e-3
# Confident scores crowd within the tolerance of one another, so a tie must also lie within the rounding that the
# image's agreeing boxes really show: this many times their largest score error, and at least the floor.
_TIE_FACTOR = 4
_TIE_FLOOR = 1e-5
# Longer lists are found again when they are needed, or boxes that all lie in one place would fill the memory.
_MOST_EQUALS_KEPT = 256


class _Box(NamedTuple):
    """One detection, or several as arrays that broadcast."""

    corners: np.ndarray
    score: np.ndarray
    label: np.ndarray


class _Boxes:
    """One list of detections, which can be searched by place and by score."""

    def __init__(self, detections: Detections):
        self.corners, self.scores, self.labels = detections.boxes, detections.scores, detections.labels
        self.index = BoxIndex(detections.boxes)

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, indices: int | np.ndarray) -> _Box:
        return _Box(self.corners[indices], self.scores[indices], self.labels[indices])

    @cached_property
    def sorted_scores(self) -> np.ndarray:
        return np.sort(self.scores)


class Ties:
    """Answers, for one image, whether rounding within the tolerance explains a box that has no equal."""

    def __init__(self, reference: Detections, converted: Detections, tolerance: Tolerance, rules: SelectionRules):
        self._reference, self._converted = _Boxes(reference), _Boxes(converted)
        self._suppressed = _Boxes(reference.suppressed or Detections())
        self._tolerance = tolerance
        self._rules = rules
        self._score_slack = tolerance.max_score_delta
        self._iou_slack = _FP32_IOU_SLACK if tolerance.min_iou is None else 1 - tolerance.min_iou
        # In a crowd, one converted box is the rival of many, so what is known about it is kept.
        self._known_equals: dict[int, np.ndarray] = {}
        self._known_wins: dict[int, bool] = {}

    def explain_loss(self, index: int) -> bool:
        """Whether the converted model may have dropped this reference box by rounding."""
        box = self._reference[index]
        return self._at_a_cut(float(box.score), self._converted) or self._lost_in_nms(box)

    def explain_gain(self, index: int) -> bool:
        """Whether the converted model may have kept this box of its own by rounding."""
        box = self._converted[index]
        is_at_a_cut = self._at_a_cut(float(box.score), self._reference)
        return (is_at_a_cut and self._may_be_a_candidate(box)) or self._won_in_nms(index)

    def explain_swap(self, reference_index: int, converted_index: int) -> bool:
        """Whether two paired boxes differ because they are two candidates, of which each model kept one."""
        if not self._won_in_nms(converted_index):
            return False
        # Boxes that are equal differ only in their masks or keypoints, which no tie excuses.
        return reference_index not in self._equals_of(converted_index) and self.explain_loss(reference_index)

    def _at_a_cut(self, score: float, other_side: _Boxes) -> bool:
        if abs(score - self._rules.score_floor) <= self._score_slack:
            return True
        is_full = len(other_side) > 0 and len(other_side) == self._rules.max_count
        return is_full and abs(score - other_side.sorted_scores[0]) <= self._tie_width()

    def _may_be_a_candidate(self, box: _Box) -> bool:
        """A box that wins a tie in rank is one that the reference had too. A moved box has the same score."""
        known = self._suppressed
        # Lower precisions reorder more candidates than are kept, and those under the floor are not kept at all.
        is_exact = self._tolerance.min_iou is None
        is_at_floor = abs(box.score - self._rules.score_floor) <= self._score_slack
        if not known or not self._rules.knows_runners_up or not is_exact or is_at_floor:
            return True
        place = int(np.searchsorted(known.sorted_scores, box.score))
        nearest = known.sorted_scores[max(place - MAX_RUNNERS_UP, 0) : place + MAX_RUNNERS_UP]
        if np.count_nonzero(np.abs(nearest - box.score) <= self._tie_width()) >= MAX_RUNNERS_UP:
            return True  # More may tie than were kept.
        return len(self._equals(box, known)) > 0

    def _lost_in_nms(self, box: _Box) -> bool:
        nms_iou = self._rules.nms_iou
        if nms_iou is None:
            return False
        rivals, _ = self._rivals(box, self._converted, nms_iou - self._iou_slack)
        for rival in rivals[self._converted.scores[rivals] >= box.score - self._score_slack].tolist():
            equals = self._equals_of(rival)
            # The reference kept both, with an overlap just under the limit.
            is_kept_beside = len(equals) and (self._rival_iou(box, self._reference[equals]) <= nms_iou).any()
            if is_kept_beside or self._won_in_nms(rival):
                return True
        return False

    def _won_in_nms(self, index: int) -> bool:
        if self._rules.nms_iou is None or not self._suppressed:
            return False
        if index not in self._known_wins:
            self._known_wins[index] = self._is_narrow_winner(self._converted[index], self._rules.nms_iou)
        return self._known_wins[index]

    def _is_narrow_winner(self, box: _Box, nms_iou: float) -> bool:
        """Whether the reference had this converted box among its candidates, and suppressed it only narrowly."""
        twins = self._equals(box, self._suppressed)
        # No rounding makes the model's own NMS keep two boxes that overlap by more than its limit.
        if not len(twins) or len(self._rivals(box, self._converted, nms_iou + _FP32_IOU_SLACK)[0]) > 1:
            return False
        candidates = (self._suppressed[twin] for twin in twins)
        return any(
            self._narrowly_suppressed(twin, nms_iou, self._tie_width(float(abs(twin.score - box.score))))
            for twin in candidates
        )

    def _tie_width(self, known_error: float = 0) -> float:
        return min(self._score_slack, max(_TIE_FLOOR, _TIE_FACTOR * max(self._largest_score_error, known_error)))

    def _narrowly_suppressed(self, candidate: _Box, nms_iou: float, tie_width: float) -> bool:
        rivals, iou = self._rivals(candidate, self._reference, nms_iou - _FP32_IOU_SLACK)
        lead = self._reference.scores[rivals] - candidate.score
        suppressors = lead >= 0
        narrow = (lead <= tie_width) | (iou <= nms_iou + self._iou_slack)
        return bool(suppressors.any() and narrow[suppressors].all())

    def _rivals(self, box: _Box, others: _Boxes, least_iou: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the boxes whose `_rival_iou` with one box is over ``least_iou``, and that IoU."""
        near = others.index.around(box.corners, overlap_reach(box.corners[None], least_iou)[0])
        iou = self._rival_iou(box, others[near])
        return near[iou > least_iou], iou[iou > least_iou]

    def _rival_iou(self, box: _Box, others: _Box) -> np.ndarray:
        """Return the IoU of one box with each box that NMS would compare it with, and 0 for the rest."""
        compared = self._rules.class_agnostic | (others.label == box.label)
        return np.where(compared, box_iou(box.corners[None], others.corners), 0)

    def _equals_of(self, converted_index: int) -> np.ndarray:
        """Return the indices of the reference boxes that agree with one converted box."""
        if converted_index in self._known_equals:
            return self._known_equals[converted_index]
        equals = self._equals(self._converted[converted_index], self._reference)
        if len(equals) <= _MOST_EQUALS_KEPT:
            self._known_equals[converted_index] = equals
        return equals

    def _equals(self, box: _Box, others: _Boxes) -> np.ndarray:
        near = others.index.around(box.corners, agreement_reach(box.corners[None], self._tolerance)[0])
        one = _Box(box.corners[None], box.score[None], box.label[None])
        return near[self._agree(others[near], one)] if len(near) else near

    @cached_property
    def _largest_score_error(self) -> float:
        """The largest difference in score between any two boxes that agree."""
        largest, corners = 0.0, self._reference.corners
        for rows, columns in self._converted.index.candidates(corners, agreement_reach(corners, self._tolerance)):
            ours, theirs = self._reference[rows], self._converted[columns]
            errors = np.abs(ours.score - theirs.score)
            largest = max(largest, float(errors[self._agree(ours, theirs)].max(initial=0)))
        return largest

    def _agree(self, ours: _Box, theirs: _Box) -> np.ndarray:
        iou, shift = box_iou(ours.corners, theirs.corners), corner_shift(ours.corners, theirs.corners)
        is_same_score = np.abs(ours.score - theirs.score) <= self._score_slack
        return boxes_agree(iou, shift, self._tolerance) & is_same_score & (ours.label == theirs.label)
