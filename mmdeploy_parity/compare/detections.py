"""Pool the comparisons of many images into a summary and a verdict."""

from __future__ import annotations

import math
from array import array
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from mmdeploy_parity.compare.comparator import Comparator, Criteria
from mmdeploy_parity.compare.matching import ImageComparison, compare_image
from mmdeploy_parity.compare.pairing import require_pairable
from mmdeploy_parity.detections import Detections
from mmdeploy_parity.results.base import Verdict
from mmdeploy_parity.results.detections import DetectionSummary, SampleResult
from mmdeploy_parity.store.detections import pack_detections, unpack_detections


def summarise(comparisons: Iterable[ImageComparison], criteria: Criteria) -> DetectionSummary:
    """Count the outcomes, and find the extremes among the pairs."""
    threshold, tolerance = criteria.score_threshold, criteria.tolerance
    counts: Counter[str] = Counter()
    figures = [array('d') for _ in range(4)]
    for image in comparisons:
        counts.update(match.outcome for match in image.matches)
        counts['samples'] += 1
        counts['reference_count'] += np.count_nonzero(image.reference.scores >= threshold)
        counts['converted_count'] += np.count_nonzero(image.converted.scores >= threshold)
        counts['non_finite_samples'] += not image.finite
        counts['differences_below_threshold'] += image.differences_below_threshold
        for pair in image.matches:
            if pair.outcome in ('matched', 'shifted', 'rescored'):
                for values, value in zip(figures, (pair.iou, pair.shift_px, pair.score_delta, pair.mask_iou)):
                    if value is not None:
                        values.append(value)
    summary = DetectionSummary.model_validate(dict(counts))
    ious, shifts, score_deltas, mask_ious = figures
    summary.min_iou, summary.min_mask_iou = min(ious, default=None), min(mask_ious, default=None)
    summary.max_shift_px, summary.max_score_delta = max(shifts, default=None), max(score_deltas, default=None)
    judged = summary.matched + summary.disagreeing
    if judged:
        summary.share = summary.matched / judged
        low, high = wilson_interval(summary.matched, judged)
        summary.too_close_to_call = tolerance.min_share < 1 and low < tolerance.min_share < high
    return summary


def wilson_interval(successes: int, trials: int, z: float = 1.96) -> tuple[float, float]:
    """Return the 95% interval of a share."""
    centre = successes + z**2 / 2
    spread = z * math.sqrt(successes * (trials - successes) / trials + z**2 / 4)
    return (centre - spread) / (trials + z**2), (centre + spread) / (trials + z**2)


def judge(summary: DetectionSummary, criteria: Criteria) -> tuple[Verdict, str]:
    """Return the verdict and a sentence that gives its reason."""
    threshold, needed = criteria.score_threshold, criteria.tolerance.min_share
    if summary.non_finite_samples:
        return 'fail', f'The outputs hold NaN or infinity on {summary.non_finite_samples} of {summary.samples} images.'
    if summary.share is None:
        found = 'Every detection is borderline' if summary.borderline else 'Neither model detects anything'
        return 'inconclusive', f'{found} at score >= {threshold:g}. Use images that show objects the model knows.'
    if not summary.converted_count:
        return 'fail', f"The converted model finds none of PyTorch's {summary.reference_count} detections."
    if not summary.reference_count:
        return 'fail', f'The converted model finds {summary.converted_count} objects where PyTorch finds none.'
    reason = f'{summary.matched} of {summary.matched + summary.disagreeing} detections agree'
    reason += f' ({summary.share:.1%}); {needed:.0%} must.' if needed < 1 else '; all must.'
    return 'pass' if summary.share >= needed else 'fail', reason


class DetectionComparator(Comparator[Detections]):
    kind = 'detections'
    sample_noun = 'image'
    packs_all = True

    def summarise(
        self, names: Sequence[str], reference: Mapping[str, Detections], converted: Mapping[str, Detections]
    ) -> tuple[DetectionSummary, list[str]]:
        severities = {}

        # Only one image's comparison is held at a time.
        def compare(name: str) -> ImageComparison:
            comparison = compare_image(reference[name], converted[name], self.criteria)
            severities[name] = comparison.severity
            return comparison

        summary = summarise(map(compare, names), self.criteria)
        return summary, sorted(severities, key=severities.__getitem__)

    def decide(self, summary: DetectionSummary) -> tuple[Verdict, str]:
        return judge(summary, self.criteria)

    def gap(self, summary: DetectionSummary) -> float:
        if summary.non_finite_samples:
            return math.inf
        # Half a box, so that two runs without a fault have a ratio.
        return (summary.disagreeing + 0.5) / max(summary.matched + summary.disagreeing, 1)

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
        return shown.model_copy(update=dict(boxes=compare_image(reference, converted, self.criteria).box_results()))

    def stage_fields(self) -> dict[str, Any]:
        criteria = self.criteria
        return dict(
            tolerance=criteria.tolerance, score_threshold=criteria.score_threshold, selection_rules=criteria.rules
        )
