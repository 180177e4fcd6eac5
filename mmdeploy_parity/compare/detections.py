"""Pool the comparisons of many images into a summary and a verdict."""

from __future__ import annotations

import math
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import starmap
from operator import attrgetter
from typing import Any

import numpy as np

from mmdeploy_parity.compare.comparator import BOX_LIMITS, SCORE_LIMITS, SHARE_LIMITS, Comparator, Criteria, Judgement
from mmdeploy_parity.compare.estimates import binomial_interval
from mmdeploy_parity.compare.harm import HarmTally
from mmdeploy_parity.compare.harm_rules import weigh_harm
from mmdeploy_parity.compare.matching import ImageComparison, Match, compare_image
from mmdeploy_parity.compare.pairing import require_pairable
from mmdeploy_parity.compare.weighing import Weighing
from mmdeploy_parity.detections import Detections
from mmdeploy_parity.results.base import Verdict
from mmdeploy_parity.results.detections import DetectionSummary, SampleResult, SelectionRules
from mmdeploy_parity.store.detections import pack_detections, unpack_detections

# A decoder whose lowest score is above this has more likely seen only easy objects than cut there.
_HIGHEST_FLOOR = 0.7
# For each figure of a pair, the summary's field and how all pairs are pooled into it.
_POOLED: dict[str, tuple[str, Callable[[array], float]]] = {
    'iou': ('min_iou', min),
    'shift_px': ('max_shift_px', max),
    'score_delta': ('max_score_delta', max),
    'mask_iou': ('min_mask_iou', min),
    'point_shift_px': ('max_point_shift_px', max),
    'point_score_delta': ('max_point_score_delta', max),
    'point_count': ('keypoints', sum),
}


def summarise(comparisons: Iterable[ImageComparison], criteria: Criteria) -> DetectionSummary:
    """Summarise images that need no names."""
    return _summarise(((str(number), image) for number, image in enumerate(comparisons, 1)), criteria)[0]


def _summarise(images: Iterable[tuple[str, ImageComparison]], criteria: Criteria) -> tuple[DetectionSummary, list[str]]:
    """Return the figures, and the names with the worst last. Only one image's comparison is held at a time."""
    tally = None if criteria.tolerance.max_loss is None else HarmTally(criteria)
    severities: dict[str, tuple] = {}

    def counted(name: str, image: ImageComparison) -> ImageComparison:
        harm = tally.add(name, image.reference, image.converted) if tally else ()
        severities[name] = (not image.finite, harm, image.severity)
        return image

    summary = _count_outcomes(starmap(counted, images), criteria)
    if tally:
        summary.harm, summary.too_close_to_call = tally.harm(), False
    return summary, sorted(severities, key=severities.__getitem__)


def _count_outcomes(comparisons: Iterable[ImageComparison], criteria: Criteria) -> DetectionSummary:
    """Apply the strict rules, and find the extremes among the pairs."""
    threshold, tolerance = criteria.score_threshold, criteria.tolerance
    counts: Counter[str] = Counter()
    figures = {name: array('d') for name in _POOLED}
    for image in comparisons:
        counts.update(match.outcome for match in image.matches)
        counts['samples'] += 1
        counts['excused'] += image.excused
        counts['reference_count'] += np.count_nonzero(image.reference.scores >= threshold)
        counts['converted_count'] += np.count_nonzero(image.converted.scores >= threshold)
        counts['non_finite_samples'] += not image.finite
        counts['differences_below_threshold'] += image.differences_below_threshold
        counts['keypoints_on_one_side'] |= image.has_points_on_one_side
        _add_figures(image.matches, figures)
    pooled = {field: pool(figures[name]) for name, (field, pool) in _POOLED.items() if figures[name]}
    summary = DetectionSummary.model_validate({**counts, **pooled})
    judged = summary.matched + summary.disagreeing
    if judged:
        summary.share = summary.matched / judged
        low, high = wilson_interval(summary.matched, judged)
        summary.too_close_to_call = tolerance.min_share < 1 and low < tolerance.min_share < high
    return summary


def _add_figures(matches: Sequence[Match], figures: Mapping[str, array]) -> None:
    pairs = [match for match in matches if match.outcome in ('matched', 'shifted', 'rescored')]
    for name, values in figures.items():
        values.extend(value for value in map(attrgetter(name), pairs) if value is not None)


def wilson_interval(successes: int, trials: int, z: float = 1.96) -> tuple[float, float]:
    """Return the 95% interval of a share."""
    centre = successes + z**2 / 2
    spread = z * math.sqrt(successes * (trials - successes) / trials + z**2 / 4)
    return (centre - spread) / (trials + z**2), (centre + spread) / (trials + z**2)


def decide(summary: DetectionSummary, criteria: Criteria, *, leans: bool = False) -> Judgement:
    """Judge by harm where it was measured, and otherwise by the strict rules."""
    if summary.non_finite_samples:
        reason = f'The outputs hold NaN or infinity on {summary.non_finite_samples} of {summary.samples} images.'
        return Judgement('fail', reason, summary, math.inf)
    if summary.harm is None or not (summary.reference_count or summary.converted_count):
        # Half a box, so that two runs without a fault have a ratio.
        gap = (summary.disagreeing + 0.5) / max(summary.matched + summary.disagreeing, 1)
        return Judgement(*_by_strict_rules(summary, criteria, leans=leans), summary, gap)
    weighing = Weighing('image', summary.samples, leans=leans)
    if summary.harm.lost + summary.harm.invented > 0 and (one_sided := _one_side_empty(summary)):
        weighing.fail(one_sided)
    agreement = weigh_harm(summary.harm, summary.converted_count, criteria.tolerance, weighing)
    verdict, reason = weighing.outcome(agreement + _on_uncompared_points(summary))
    return Judgement(verdict, reason, summary, weighing.gap, lacks_only_samples=weighing.lacks_only_samples)


def judge(summary: DetectionSummary, criteria: Criteria) -> tuple[Verdict, str]:
    """Return the verdict on a few images, such as a probe's, and a sentence that gives its reason."""
    judgement = decide(summary, criteria)
    if judgement.lacks_only_samples and (leaning := decide(summary, criteria, leans=True)).passes:
        judgement = leaning
    return judgement.verdict, judgement.reason


def _by_strict_rules(summary: DetectionSummary, criteria: Criteria, *, leans: bool) -> tuple[Verdict, str]:
    threshold, needed = criteria.score_threshold, criteria.tolerance.min_share
    if summary.share is None:
        found = 'Every detection is borderline' if summary.borderline else 'Neither model detects anything'
        return 'inconclusive', f'{found} at score >= {threshold:g}. Use images that show objects the model knows.'
    if one_sided := _one_side_empty(summary):
        return 'fail', one_sided
    judged = summary.matched + summary.disagreeing
    reason = f'{summary.matched} of {judged} detections agree'
    reason += f' ({summary.share:.1%}); {needed:.0%} must.' if needed < 1 else '; all must.'
    reason += _on_points(summary)
    if summary.share < needed:
        return 'fail', reason
    most, boxes = criteria.tolerance.max_borderline, judged + summary.borderline
    if most is not None and not leans and binomial_interval(summary.excused, boxes)[0] > most:
        return 'inconclusive', (
            f'{summary.excused} of {boxes} boxes have no equal, all at a cut in score or rank: too many to put down '
            'to rounding. Let the detector keep more boxes, or use images on which its scores differ more.'
        )
    return 'pass', reason


def _on_points(summary: DetectionSummary) -> str:
    if not summary.keypoints:
        return _on_uncompared_points(summary)
    return (
        f' Their {summary.keypoints} keypoints move by up to {summary.max_point_shift_px:.3g} px, and the scores of '
        f'those points by up to {summary.max_point_score_delta:.2g}.'
    )


def _on_uncompared_points(summary: DetectionSummary) -> str:
    if summary.keypoints_on_one_side:
        return ' Keypoints were not compared: only one side gives them.'
    return ' Keypoints were not compared: neither side is sure of any.' if summary.keypoints == 0 else ''


def _one_side_empty(summary: DetectionSummary) -> str | None:
    if not summary.converted_count:
        return f"The converted model finds none of the reference's {summary.reference_count} detections."
    if not summary.reference_count:
        return f'The converted model finds {summary.converted_count} objects where the reference finds none.'
    return None


class DetectionComparator(Comparator[Detections]):
    kind = 'detections'
    sample_noun = 'image'
    packs_all = True
    limits = BOX_LIMITS | SCORE_LIMITS | SHARE_LIMITS | {'min_mask_iou', 'max_drift'}

    def summarise(
        self, names: Sequence[str], reference: Mapping[str, Detections], converted: Mapping[str, Detections]
    ) -> tuple[DetectionSummary, list[str]]:
        criteria = self.criteria
        if criteria.tolerance.max_loss is not None and criteria.rules == SelectionRules():
            # A user's decoder does not say where it cuts, but its lowest score does.
            floor = min(
                (side[name].scores.min(initial=_HIGHEST_FLOOR) for name in names for side in (reference, converted)),
                default=0,
            )
            criteria = replace(criteria, rules=SelectionRules(score_floor=float(np.nan_to_num(floor))))
        images = ((name, compare_image(reference[name], converted[name], criteria)) for name in names)
        return _summarise(images, criteria)

    def decide(self, summary: DetectionSummary, *, leans: bool = False) -> Judgement:
        return decide(summary, self.criteria, leans=leans)

    def signals(self, prediction: Detections) -> Sequence[np.ndarray]:
        """A sum, since the order and the number of boxes are free. Boxes would vary with the image's size alone."""
        return [np.array(prediction.scores[prediction.scores >= self.criteria.score_threshold].sum(dtype=np.float64))]

    def is_close_call(self, summary: DetectionSummary) -> bool:
        return summary.too_close_to_call

    def nothing(self) -> Detections:
        return Detections()

    def pack(self, predictions: Mapping[str, Detections]) -> Iterable[tuple[str, np.ndarray]]:
        return pack_detections(predictions).items()

    def unpack(self, arrays: Mapping[str, np.ndarray]) -> dict[str, Detections]:
        return unpack_detections(arrays)

    def require_comparable(self, prediction: Detections) -> None:
        require_pairable(prediction)

    def draw(self, shown: SampleResult, reference: Detections, converted: Detections) -> SampleResult:
        drawn = shown.model_copy(update=dict(boxes=compare_image(reference, converted, self.criteria).box_results()))
        if not drawn.width:  # An array has no picture, so the boxes are drawn on nothing.
            corners = [box.corners[2:] for pair in drawn.boxes for box in (pair.reference, pair.converted) if box]
            drawn.width, drawn.height = np.ceil(np.max([(1, 1), *corners], axis=0)).astype(int).tolist()
        return drawn

    def stage_fields(self) -> dict[str, Any]:
        criteria = self.criteria
        return dict(
            tolerance=criteria.tolerance, score_threshold=criteria.score_threshold, selection_rules=criteria.rules
        )
