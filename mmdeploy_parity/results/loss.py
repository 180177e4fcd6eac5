"""One figure for the harm that a gap does, whatever the task."""

from __future__ import annotations

from mmdeploy_parity.results.detections import DetectionSummary
from mmdeploy_parity.results.explanation import Summary
from mmdeploy_parity.results.tasks import TaskSummary
from mmdeploy_parity.results.tensors import OutputGap, TensorSummary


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
    if harm := summary.harm:
        of_points = harm.keypoints.loss if harm.keypoints else None
        shares = [share.value for share in (harm.loss, harm.invention, of_points) if share]
        # Scores that sink under the threshold together cost the user those objects too.
        faded = abs(harm.faded) / max(summary.reference_count, summary.converted_count, 1)
        return max([*shares, faded])
    lost = (summary.missing + summary.relabelled) / max(summary.reference_count, 1)
    invented = summary.extra / max(summary.converted_count, 1)
    return max(lost, invented)


def _of_results(summary: TaskSummary) -> float:
    if summary.faults and not summary.results:
        return 1.0
    if summary.faults and summary.loss:  # A sample that has no result is lost whole.
        return 1 - (1 - summary.loss.value) * summary.loss.samples / summary.samples
    return summary.loss.value if summary.loss else summary.changed / max(summary.results, 1)


def _of_tensors(summary: TensorSummary) -> float:
    """With no task there are no results to count, so the worst output's relative error stands for the share."""
    if any(output.mismatch for output in summary.outputs):
        return 1.0
    return max(map(_of_output, summary.outputs), default=0.0)


def _of_output(output: OutputGap) -> float:
    if output.pooled is None:
        return output.error
    if output.pooled.holds != 'values':
        return output.pooled.error
    return max(output.pooled.error, output.slice_relative_l2 or 0.0)
