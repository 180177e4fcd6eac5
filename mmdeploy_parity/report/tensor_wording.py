"""A comparison of tensors, in words."""

from __future__ import annotations

from typing import cast

from mmdeploy_parity.compare.tensor_rules import task_flag
from mmdeploy_parity.report.text import plural
from mmdeploy_parity.results.report import StageResult
from mmdeploy_parity.results.tensors import OutputGap, TensorSummary
from mmdeploy_parity.settings import Tolerance


def describe_gap(summary: TensorSummary) -> str:
    """Say in one line how far apart two models are."""
    parts = [f'{gap.name} has {gap.mismatch}' for gap in summary.outputs if gap.mismatch][:1]
    if summary.non_finite_samples:
        parts.append(f'NaN or infinity on {summary.non_finite_samples} of {plural(summary.samples, "sample")}')
    measured = [gap for gap in summary.outputs if gap.relative_l2 is not None]
    if measured:
        parts.append(_describe_output(max(measured, key=_error)))
    return '; '.join(parts) or 'nothing to compare'


def _error(gap: OutputGap) -> float:
    if gap.pooled is None:
        return gap.error
    return max(gap.pooled.error, (gap.slice_relative_l2 or 0) * (gap.pooled.holds == 'values'))


def _describe_output(gap: OutputGap) -> str:
    if gap.pooled and gap.pooled.holds == 'labels':
        return f'{gap.pooled.changed:,} of {gap.pooled.labels:,} labels differ in {gap.name}'
    whole = gap.pooled.error if gap.pooled else gap.relative_l2 or 0
    text = f'relative L2 {whole:.2g} in {gap.name}'
    if all(length == 1 for length in gap.shape):
        return f'{text} ({gap.converted_value:.5g} for {gap.reference_value:.5g})'
    if _error(gap) > whole:
        text += f', {_error(gap):.2g} in {gap.name}{gap.worst_slice}'
    return text if gap.cosine is None else f'{text} (cosine {gap.cosine:.5f})'


def describe_basis(summary: TensorSummary) -> str:
    """Say how much a verdict rests on."""
    return f'{plural(len(summary.outputs), "output")} on {plural(summary.samples, "sample")}'


def describe_tolerance(tolerance: Tolerance, summary: TensorSummary) -> str:
    if tolerance.max_pooled_l2 is None:
        return f'relative L2 <= {tolerance.max_relative_l2:g} on every sample, whole and slice by slice'
    return (
        f'relative L2 <= {tolerance.max_pooled_l2:g} over all samples, and {tolerance.max_relative_l2:g} in any slice'
    )


def summary_notes(stage: StageResult) -> list[str]:
    task = cast(TensorSummary, stage.summary).suggested_task
    if task is None or stage.type != 'TensorParity' or stage.precision == 'fp32':
        return []
    if task_flag(task) in stage.reason if stage.asks_for_task is None else stage.asks_for_task:
        return []
    return [f'The outputs look like those of {task}. To judge its results and not the tensors, add {task_flag(task)}.']
