"""How two detectors compare."""

from __future__ import annotations

from typing import Literal, Optional

from mmdeploy_parity.results.base import Result
from mmdeploy_parity.results.control import Control
from mmdeploy_parity.results.estimate import Estimate

Outcome = Literal['matched', 'shifted', 'rescored', 'relabelled', 'missing', 'extra', 'borderline']


class SelectionRules(Result):
    """The cuts that a detector makes among its candidates. Rounding can tip a box over any of them.

    Attributes:
        knows_runners_up: Whether the reference's suppressed candidates include those that ``max_count`` cut off.
    """

    score_floor: float = 0.0
    max_count: Optional[int] = None
    nms_iou: Optional[float] = None
    class_agnostic: bool = False
    knows_runners_up: bool = False


class LostGroup(Result):
    """A kind of object that the converted model loses far more often than others.

    Attributes:
        name: Such as ``small objects``. For a class, ``label`` is its number.
        images: How many images the lost ones are in.
    """

    name: str
    label: Optional[int] = None
    lost: int
    objects: int
    images: int


class PointHarm(Result):
    """What becomes of the keypoints of the objects that both models find.

    Attributes:
        points: How many were compared, which are those that either model is sure of.
        moved: How many are off by over 5% of their box's diagonal. ``rescored`` others are far off in their score.
        loss: The share that is moved or rescored.
        drift: The mean distance, as a share of the box's diagonal.
        bias: The larger of the mean errors in x and in y, as a share of the box's size.
        score_error: The mean size of the error in a point's score.
    """

    points: int = 0
    moved: int = 0
    rescored: int = 0
    loss: Optional[Estimate] = None
    drift: Optional[Estimate] = None
    bias: Optional[Estimate] = None
    score_error: Optional[Estimate] = None


class Harm(Result):
    """What becomes of the objects that the reference finds, however exactly their boxes agree.

    Attributes:
        kept: The objects that are found with their label, at an IoU over 0.5 and at much the same score or a better.
        at_a_cut: The boxes with no partner that are not confident, or tied in rank. Only their surplus is harm.
        faded: The scores that have crossed the threshold by a little: those that fell less those that rose.
        loss: The share that is lost or relabelled: of all objects or of the confident ones, whichever is larger.
        invention: Likewise, the share of the converted model's detections that is invented.
        box_bias: The largest mean error in a box's place or size, as a share of its size. ``biased`` says which.
        score_bias: The size of the mean error in the scores, whose sign is that of ``mean_score_change``.
        score_error: The mean size of a score's error.
        overlap_error: One less the mean IoU of the objects that are kept, and likewise ``mask_error``.
        close: How many of those lie within an IoU of 0.9 and a score of 0.05.
        emptied: The images that have lost all their objects, where that is beyond chance.
    """

    objects: int = 0
    images_with_objects: int = 0
    kept: int = 0
    lost: int = 0
    relabelled: int = 0
    invented: int = 0
    at_a_cut: int = 0
    faded: int = 0
    close: int = 0
    loss: Optional[Estimate] = None
    invention: Optional[Estimate] = None
    box_bias: Optional[Estimate] = None
    biased: str = ''
    score_bias: Optional[Estimate] = None
    mean_score_change: float = 0.0
    score_error: Optional[Estimate] = None
    overlap_error: Optional[Estimate] = None
    mask_error: Optional[Estimate] = None
    groups: list[LostGroup] = []
    emptied: list[str] = []
    keypoints: Optional[PointHarm] = None


class DetectionSummary(Result):
    """How two detectors' boxes compare over a set of images, at scores from the threshold up.

    Attributes:
        excused: The borderline boxes that have no equal at any score.
        share: The share of the boxes that agree by the strict rules.
        harm: Where it is given, the verdict rests on it and not on ``share``.
        keypoints: How many keypoints were compared, if a pair of boxes has any on both sides.
        keypoints_on_one_side: Whether only one model gives keypoints, so that they could not be compared.
    """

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
    excused: int = 0
    non_finite_samples: int = 0
    share: Optional[float] = None
    too_close_to_call: bool = False
    min_iou: Optional[float] = None
    max_shift_px: Optional[float] = None
    max_score_delta: Optional[float] = None
    min_mask_iou: Optional[float] = None
    keypoints: Optional[int] = None
    max_point_shift_px: Optional[float] = None
    max_point_score_delta: Optional[float] = None
    keypoints_on_one_side: bool = False
    differences_below_threshold: int = 0
    harm: Optional[Harm] = None
    control: Optional[Control] = None

    @property
    def disagreeing(self) -> int:
        return self.shifted + self.rescored + self.relabelled + self.missing + self.extra


class Box(Result):
    """One detection."""

    corners: tuple[float, float, float, float]
    score: float
    label: int


class BoxResult(Result):
    """A pair of boxes, or one box without a partner.

    Attributes:
        points: The keypoints that were compared, each as the reference's x and y and then the converted model's.
    """

    outcome: Outcome
    reference: Optional[Box] = None
    converted: Optional[Box] = None
    iou: Optional[float] = None
    shift_px: Optional[float] = None
    mask_iou: Optional[float] = None
    point_shift_px: Optional[float] = None
    point_score_delta: Optional[float] = None
    points: list[tuple[float, float, float, float]] = []


class SampleResult(Result):
    """One of the samples on which the two models differ most. One that is no image has no thumbnail.

    Attributes:
        caption: How far apart the two results are.
        readings: The reference's result and the converted model's, in words.
        points: Each keypoint as the reference's x and y and then the converted model's, in the image's pixels.
        overlay: A PNG in base64 that marks the pixels on which two masks differ.
    """

    name: str
    width: int
    height: int
    thumbnail: str
    boxes: list[BoxResult]
    caption: str = ''
    readings: Optional[tuple[str, str]] = None
    points: list[tuple[float, float, float, float]] = []
    overlay: str = ''
