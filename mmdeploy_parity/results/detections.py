"""How two detectors compare."""

from __future__ import annotations

from typing import Literal, Optional

from mmdeploy_parity.results.base import Result

Outcome = Literal['matched', 'shifted', 'rescored', 'relabelled', 'missing', 'extra', 'borderline']


class SelectionRules(Result):
    """The cuts that a detector makes among its candidates. Rounding can tip a box over any of them."""

    score_floor: float = 0.0
    max_count: Optional[int] = None
    nms_iou: Optional[float] = None
    class_agnostic: bool = False


class DetectionSummary(Result):
    """How two detectors' boxes compare over a set of images, at scores from the threshold up."""

    kind: Literal['detections'] = 'detections'
    samples: int = 0
    reference_count: int = 0
    converted_count: int = 0
    matched: int = 0
    shifted: int = 0
    rescored: int = 0
    relabelled: int = 0
    missing: int = 0
    extra: int = 0
    borderline: int = 0
    non_finite_samples: int = 0
    share: Optional[float] = None
    too_close_to_call: bool = False
    min_iou: Optional[float] = None
    max_shift_px: Optional[float] = None
    max_score_delta: Optional[float] = None
    min_mask_iou: Optional[float] = None
    differences_below_threshold: int = 0

    @property
    def disagreeing(self) -> int:
        return self.shifted + self.rescored + self.relabelled + self.missing + self.extra


class Box(Result):
    """One detection."""

    corners: tuple[float, float, float, float]
    score: float
    label: int


class BoxResult(Result):
    """A pair of boxes, or one box without a partner."""

    outcome: Outcome
    reference: Optional[Box] = None
    converted: Optional[Box] = None
    iou: Optional[float] = None
    shift_px: Optional[float] = None
    mask_iou: Optional[float] = None


class SampleResult(Result):
    """One of the images on which the two models differ most."""

    name: str
    width: int
    height: int
    thumbnail: str
    boxes: list[BoxResult]
