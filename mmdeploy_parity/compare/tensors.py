"""Compare output tensors, whole and slice by slice, and give a verdict."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from mmdeploy_parity.compare.slices import AxisErrors
from mmdeploy_parity.results.base import Verdict
from mmdeploy_parity.results.tensors import OutputGap, TensorSummary
from mmdeploy_parity.settings import Tolerance

Arrays = Sequence[np.ndarray]
_ZERO = 1e-6


def relative_l2(reference: np.ndarray, converted: np.ndarray) -> float:
    """Return the relative L2 error of one tensor: infinite where it cannot be measured."""
    if reference.size != converted.size or not (np.isfinite(reference).all() and np.isfinite(converted).all()):
        return math.inf
    ours = reference.astype(np.float64).ravel()
    return _rms(converted.ravel() - ours) / max(_rms(ours), 1e-30)


def summarise_tensors(
    reference: Sequence[Arrays], converted: Sequence[Arrays], outputs: Sequence[str], samples: Sequence[str] = ()
) -> TensorSummary:
    """Compare two runs, each a list of outputs for every sample.

    Args:
        outputs: The outputs' names.
        samples: The samples' names. By default their positions.
    """
    names = list(samples) or [str(index) for index in range(len(reference))]
    summary = TensorSummary(samples=len(reference))
    for ours, theirs in zip(reference, converted):
        if not len(ours) == len(theirs) == len(outputs):
            mismatch = f'a count of {len(theirs)}, not {len(ours)}'
            summary.outputs = [OutputGap(name='The list of outputs', mismatch=mismatch)]
            return summary
    summary.outputs = [
        _compare_output(name, [row[index] for row in reference], [row[index] for row in converted], names)
        for index, name in enumerate(outputs)
    ]
    summary.max_relative_l2 = max((gap.error for gap in summary.outputs if gap.relative_l2 is not None), default=None)
    summary.non_finite_samples = sum(not _finite(*ours, *theirs) for ours, theirs in zip(reference, converted))
    summary.non_finite_reference = not all(_finite(*row) for row in reference)
    summary.blank = all(_rms(array) < _ZERO for row in (*reference, *converted) for array in row)
    return summary


def _compare_output(name: str, references: Arrays, converted: Arrays, samples: Sequence[str]) -> OutputGap:
    gap = OutputGap(name=name, shape=list(references[0].shape) if references else [])
    sizes = [_rms(array) for array in references if _finite(array)]
    # An output that happens to be near zero on one sample is measured against what it usually is.
    floor = max(min(0.1 * float(np.median(sizes or [0])), 0.1), _ZERO)
    axes: dict[tuple[int, int], AxisErrors] = {}
    for sample, ours, theirs in zip(samples, references, converted):
        if np.squeeze(ours).shape != np.squeeze(theirs).shape:
            gap.mismatch = f'the shape {list(theirs.shape)}, not {list(ours.shape)}'
        elif not _finite(ours, theirs):
            gap.non_finite_samples += 1
        elif ours.size:
            is_label = ours.dtype.kind != 'f'
            ours, theirs = ours.astype(np.float64), theirs.astype(np.float64).reshape(ours.shape)
            difference = theirs - ours
            error = float(np.mean(difference != 0)) if is_label else _rms(difference) / max(_rms(ours), floor)
            _record(gap, sample, error, ours, theirs)
            for axis, length in enumerate(ours.shape):
                if length > 1 and not is_label:
                    axes.setdefault((axis, length), AxisErrors(axis, length)).add(ours, difference)
    slices = [found for errors in axes.values() for found in errors.worst(_ZERO)]
    if slices:
        gap.slice_relative_l2, gap.worst_slice = max(slices, key=lambda found: found[0])
    return gap


def _record(gap: OutputGap, sample: str, error: float, ours: np.ndarray, theirs: np.ndarray) -> None:
    distances = np.abs(theirs - ours)
    gap.max_abs_error = max(gap.max_abs_error or 0.0, float(distances.max()))
    norms = np.linalg.norm(ours) * np.linalg.norm(theirs)
    if norms:
        gap.cosine = min(1.0 if gap.cosine is None else gap.cosine, float(np.vdot(ours, theirs) / norms))
    if gap.relative_l2 is None or error > gap.relative_l2:
        gap.relative_l2, gap.worst_sample = error, sample
        place = distances.argmax()
        gap.reference_value, gap.converted_value = float(ours.flat[place]), float(theirs.flat[place])


def _rms(array: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(array, dtype=np.float64)))) if array.size else 0.0


def _finite(*arrays: np.ndarray) -> bool:
    return all(np.isfinite(array).all() for array in arrays)


def worst_error(summary: TensorSummary) -> float:
    """Return the smallest tolerance that would pass, or infinity if none would."""
    if summary.non_finite_samples or any(gap.mismatch for gap in summary.outputs):
        return math.inf
    return summary.max_relative_l2 or 0.0


def judge_tensors(summary: TensorSummary, tolerance: Tolerance) -> tuple[Verdict, str]:
    """Return the verdict and a sentence that gives its reason."""
    limit = tolerance.max_relative_l2
    for gap in summary.outputs:
        if gap.mismatch:
            return 'fail', f'{gap.name} has {gap.mismatch}.'
    if summary.non_finite_samples:
        reason = f'The outputs hold NaN or infinity on {summary.non_finite_samples} of {summary.samples} samples.'
        return 'fail', reason + (' So do those of the reference.' if summary.non_finite_reference else '')
    if summary.blank or summary.max_relative_l2 is None:
        return 'inconclusive', 'Every output is empty or zero on both sides. Use samples that the model responds to.'
    worst = max(summary.outputs, key=lambda gap: gap.error)
    if worst.error <= limit:
        return 'pass', f'Every output agrees: the relative L2 error is at most {worst.error:.2g}; {limit:g} is allowed.'
    if (worst.relative_l2 or 0) > limit:
        return 'fail', f'{worst.name} has a relative L2 error of {worst.relative_l2:.3g}; {limit:g} is allowed.'
    return 'fail', (
        f'{worst.name} agrees as a whole, but {worst.name}{worst.worst_slice} has a relative L2 error of '
        f'{worst.error:.3g}; {limit:g} is allowed.'
    )
