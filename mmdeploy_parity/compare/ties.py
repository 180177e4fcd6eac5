"""Tell a box that rounding tipped over one of the detector's cuts from a box that is wrong.

Final outputs cannot do that alone: a box moved by a fault looks just like another winner of an NMS tie. So an NMS
tie counts only when the reference itself had the other box among the candidates that it suppressed.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np

from mmdeploy_parity.compare.boxes import box_iou, boxes_agree, corner_shift
from mmdeploy_parity.compare.pairing import row_blocks
from mmdeploy_parity.detections import MAX_RUNNERS_UP, Detections
from mmdeploy_parity.results.detections import SelectionRules
from mmdeploy_parity.settings import Tolerance

# How far fp32 rounding can move the IoU of two boxes. An IoU tolerance brings its own figure.
_FP32_IOU_SLACK = 1e-3
# Confident scores crowd within the tolerance of one another, so a tie must also lie within the rounding that the
# image's agreeing boxes really show: this many times their largest score error, and at least the floor.
_TIE_FACTOR = 4
_TIE_FLOOR = 1e-5


class Ties:
    """Answers, for one image, whether rounding within the tolerance explains a box that has no equal."""

    def __init__(self, reference: Detections, converted: Detections, tolerance: Tolerance, rules: SelectionRules):
        self._reference = reference
        self._converted = converted
        self._tolerance = tolerance
        self._rules = rules
        self._score_slack = tolerance.max_score_delta
        self._iou_slack = _FP32_IOU_SLACK if tolerance.min_iou is None else 1 - tolerance.min_iou

    def explain_loss(self, index: int) -> bool:
        """Whether the converted model may have dropped this reference box by rounding."""
        box = self._reference.take(np.array([index]))
        return self._at_a_cut(float(box.scores[0]), self._converted) or self._lost_in_nms(box)

    def explain_gain(self, index: int) -> bool:
        """Whether the converted model may have kept this box of its own by rounding."""
        is_at_a_cut = self._at_a_cut(float(self._converted.scores[index]), self._reference)
        return (is_at_a_cut and self._may_be_a_candidate(index)) or self._won_in_nms(index)

    def explain_swap(self, reference_index: int, converted_index: int) -> bool:
        """Whether two paired boxes differ because they are two candidates, of which each model kept one."""
        if self._equals_of(converted_index)[reference_index]:
            return False  # Only their masks or keypoints differ.
        return self._won_in_nms(converted_index) and self.explain_loss(reference_index)

    def _at_a_cut(self, score: float, other_side: Detections) -> bool:
        if abs(score - self._rules.score_floor) <= self._score_slack:
            return True
        is_full = len(other_side) > 0 and len(other_side) == self._rules.max_count
        return is_full and abs(score - other_side.scores.min()) <= self._tie_width()

    def _may_be_a_candidate(self, index: int) -> bool:
        """A box that wins a tie in rank is one that the reference had too. A moved box has the same score."""
        box, known = self._converted.take(np.array([index])), self._reference.suppressed
        # Lower precisions reorder more candidates than are kept, and those under the floor are not kept at all.
        is_exact = self._tolerance.min_iou is None
        is_at_floor = abs(box.scores[0] - self._rules.score_floor) <= self._score_slack
        if not known or not self._rules.knows_runners_up or not is_exact or is_at_floor:
            return True
        if np.count_nonzero(np.abs(known.scores - box.scores[0]) <= self._tie_width()) >= MAX_RUNNERS_UP:
            return True  # More may tie than were kept.
        return bool(self._agreement(known, box).any())

    def _lost_in_nms(self, box: Detections) -> bool:
        if self._rules.nms_iou is None:
            return False
        iou = self._rival_iou(box, self._converted)
        outranks = self._converted.scores >= box.scores[0] - self._score_slack
        for rival in np.flatnonzero(outranks & (iou > self._rules.nms_iou - self._iou_slack)):
            # The reference kept both, with an overlap just under the limit.
            kept_beside = self._equals_of(int(rival)) & (self._rival_iou(box, self._reference) <= self._rules.nms_iou)
            if kept_beside.any() or self._won_in_nms(int(rival)):
                return True
        return False

    def _won_in_nms(self, index: int) -> bool:
        suppressed = self._reference.suppressed
        if self._rules.nms_iou is None or suppressed is None:
            return False
        box = self._converted.take(np.array([index]))
        if (self._rival_iou(box, self._converted) > self._rules.nms_iou + _FP32_IOU_SLACK).sum() > 1:
            return False  # No rounding makes the model's own NMS keep two such boxes.
        twins = np.flatnonzero(self._agreement(suppressed, box)[:, 0])
        for twin in twins:
            width = self._tie_width(abs(suppressed.scores[twin] - box.scores[0]))
            if self._narrowly_suppressed(suppressed.take(np.array([twin])), self._rules.nms_iou, width):
                return True
        return False

    def _tie_width(self, known_error: float = 0) -> float:
        return min(self._score_slack, max(_TIE_FLOOR, _TIE_FACTOR * max(self._largest_score_error, known_error)))

    def _narrowly_suppressed(self, candidate: Detections, nms_iou: float, tie_width: float) -> bool:
        iou = self._rival_iou(candidate, self._reference)
        lead = self._reference.scores - candidate.scores[0]
        suppressors = (iou > nms_iou - _FP32_IOU_SLACK) & (lead >= 0)
        narrow = (lead <= tie_width) | (iou <= nms_iou + self._iou_slack)
        return bool(suppressors.any() and narrow[suppressors].all())

    def _rival_iou(self, box: Detections, others: Detections) -> np.ndarray:
        """Return the IoU of one box with each box that NMS would compare it with, and 0 for the rest."""
        compared = self._rules.class_agnostic | (others.labels == box.labels[0])
        return np.where(compared, box_iou(box.boxes, others.boxes), 0)

    def _equals_of(self, converted_index: int) -> np.ndarray:
        """Mark the reference boxes that agree with one converted box."""
        return self._agreement(self._reference, self._converted.take(np.array([converted_index])))[:, 0]

    @cached_property
    def _largest_score_error(self) -> float:
        """The largest among the boxes that agree."""
        largest = 0.0
        for block in row_blocks(len(self._reference), len(self._converted)):
            ours = self._reference.take(block)
            errors = np.abs(ours.scores[:, None] - self._converted.scores)
            largest = max(largest, float(errors[self._agreement(ours, self._converted)].max(initial=0)))
        return largest

    def _agreement(self, rows: Detections, columns: Detections) -> np.ndarray:
        boxes = rows.boxes[:, None]
        return (
            boxes_agree(box_iou(boxes, columns.boxes), corner_shift(boxes, columns.boxes), self._tolerance)
            & (np.abs(rows.scores[:, None] - columns.scores) <= self._score_slack)
            & (rows.labels[:, None] == columns.labels)
        )
