"""One figure for the harm that a gap does, whatever the task."""

from __future__ import annotations

from mmdeploy_parity.results.detections import DetectionSummary
from mmdeploy_parity.results.explanation import Summary
from mmdeploy_parity.results.tasks import TaskSummary
from mmdeploy_parity.results.tensors import TensorSummary


def harmed_share(summary: Summary) -> float | None:
    """Return the share of the results that are lost, changed or invented. None if nothing was compared."""
    if not summary.samples:
        return None
    if isinstance(summary, DetectionSummary):
        share = _of_detections(summary)
    elif isinstance(summary, TaskSummary):
        share = _of_results(summary)
    else:
        share = _of_tensors(summary)
    return min(max(share, summary.non_finite_samples / summary.samples), 1.0)


def _of_detections(summary: DetectionSummary) -> float:
    """An object that is found at a slightly wrong place is not harmed."""
    if summary.harm:
        shares = [share.value for share in (summary.harm.loss, summary.harm.invention) if share]
        return max(shares, default=0.0)
    lost = (summary.missing + summary.relabelled) / max(summary.reference_count, 1)
    invented = summary.extra / max(summary.converted_count, 1)
    return max(lost, invented)


def _of_results(summary: TaskSummary) -> float:
    return summary.loss.value if summary.loss else summary.changed / max(summary.results, 1)


def _of_tensors(summary: TensorSummary) -> float:
    """With no task there are no results to count, so the worst output's relative error stands for the share."""
    if any(output.mismatch for output in summary.outputs):
        return 1.0
    return summary.max_relative_l2 or 0.0
