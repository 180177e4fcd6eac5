"""A comparison of tensors, in words."""

from __future__ import annotations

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
        parts.append(_describe_output(max(measured, key=lambda gap: gap.error)))
    return '; '.join(parts) or 'nothing to compare'


def _describe_output(gap: OutputGap) -> str:
    text = f'relative L2 {gap.relative_l2:.2g} in {gap.name}'
    if all(length == 1 for length in gap.shape):
        return f'{text} ({gap.converted_value:.5g} for {gap.reference_value:.5g})'
    if gap.error > (gap.relative_l2 or 0):
        text += f', {gap.error:.2g} in {gap.name}{gap.worst_slice}'
    return text if gap.cosine is None else f'{text} (cosine {gap.cosine:.5f})'


def describe_basis(summary: TensorSummary) -> str:
    """Say how much a verdict rests on."""
    return f'{plural(len(summary.outputs), "output")} on {plural(summary.samples, "sample")}'


def describe_tolerance(tolerance: Tolerance, summary: TensorSummary) -> str:
    return f'relative L2 <= {tolerance.max_relative_l2:g}, whole and slice by slice'


def summary_notes(stage: StageResult) -> list[str]:
    return []
