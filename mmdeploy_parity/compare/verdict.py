"""Pool the comparisons of many images into a summary and a verdict."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable

from mmdeploy_parity.compare.matching import Criteria, ImageComparison, Match
from mmdeploy_parity.results.base import Verdict
from mmdeploy_parity.results.detections import DetectionSummary


def summarise(comparisons: Iterable[ImageComparison], criteria: Criteria) -> DetectionSummary:
    """Count the outcomes, and find the extremes among the pairs."""
    threshold, tolerance = criteria.score_threshold, criteria.tolerance
    counts: Counter[str] = Counter()
    pairs: list[Match] = []
    for image in comparisons:
        counts.update(match.outcome for match in image.matches)
        counts.update(
            samples=1,
            reference_count=int((image.reference.scores >= threshold).sum()),
            converted_count=int((image.converted.scores >= threshold).sum()),
            non_finite_samples=int(not image.finite),
            differences_below_threshold=image.differences_below_threshold,
        )
        pairs += [match for match in image.matches if match.outcome in ('matched', 'shifted', 'rescored')]
    summary = DetectionSummary.model_validate(dict(counts))
    summary.min_iou = min(_known(pair.iou for pair in pairs), default=None)
    summary.max_shift_px = max(_known(pair.shift_px for pair in pairs), default=None)
    summary.max_score_delta = max(_known(pair.score_delta for pair in pairs), default=None)
    summary.min_mask_iou = min(_known(pair.mask_iou for pair in pairs), default=None)
    judged = summary.matched + summary.disagreeing
    if judged:
        summary.share = summary.matched / judged
        low, high = wilson_interval(summary.matched, judged)
        summary.too_close_to_call = tolerance.min_share < 1 and low < tolerance.min_share < high
    return summary


def _known(values: Iterable[float | None]) -> Iterable[float]:
    return (value for value in values if value is not None)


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
