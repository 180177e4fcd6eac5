"""Compare output tensors: pooled, sample by sample, and slice by slice."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mmdeploy_parity.compare.comparator import TENSOR_LIMITS, Criteria, Judgement
from mmdeploy_parity.compare.pooled import PooledTally
from mmdeploy_parity.compare.raw import ArrayComparator, Arrays, are_finite
from mmdeploy_parity.compare.slices import AxisErrors
from mmdeploy_parity.compare.suggestion import suggest_task
from mmdeploy_parity.compare.tensor_rules import judge_tensors
from mmdeploy_parity.results.tensors import OutputGap, TensorSummary

_ZERO = 1e-6


def relative_l2(reference: np.ndarray, converted: np.ndarray) -> float:
    """Return the relative L2 error of one tensor: infinite where it cannot be measured."""
    if reference.size != converted.size or not (np.isfinite(reference).all() and np.isfinite(converted).all()):
        return math.inf
    ours = reference.astype(np.float64).ravel()
    return _rms(converted.ravel() - ours) / max(_rms(ours), 1e-30)


def summarise_tensors(
    reference: Iterable[Arrays],
    converted: Iterable[Arrays],
    outputs: Sequence[str],
    samples: Sequence[str] = (),
    squashed_by: Mapping[str, str] | None = None,
) -> TensorSummary:
    """Compare two runs, each the outputs for every sample. One sample is held at a time.

    Args:
        outputs: The outputs' names.
        samples: The samples' names. By default their positions.
    """
    summary = TensorSummary(blank=True)
    tallies = [_OutputTally(name, (squashed_by or {}).get(name)) for name in outputs]
    mismatch = None
    for position, (ours, theirs) in enumerate(zip(reference, converted)):
        summary.samples += 1
        if not len(ours) == len(theirs) == len(outputs):
            mismatch = mismatch or f'a count of {len(theirs)}, not {len(ours)}'
            continue
        for tally, *pair in zip(tallies, ours, theirs):
            tally.add(samples[position] if samples else str(position), *pair)
        summary.non_finite_samples += not are_finite(*ours, *theirs)
        summary.non_finite_reference |= not are_finite(*ours)
        summary.blank = summary.blank and all(_rms(array) < _ZERO for array in (*ours, *theirs))
    if mismatch:
        return TensorSummary(
            samples=summary.samples, outputs=[OutputGap(name='The list of outputs', mismatch=mismatch)]
        )
    summary.outputs = [tally.gap() for tally in tallies]
    summary.max_relative_l2 = max((gap.error for gap in summary.outputs if gap.relative_l2 is not None), default=None)
    return summary


class _SampleError(NamedTuple):
    """One output on one sample. ``size`` is None for labels, whose ``error`` is the share that differs."""

    sample: str
    error: float
    size: float | None
    reference_value: float
    converted_value: float


class _OutputTally:
    """Running figures of one output."""

    def __init__(self, name: str, squashed_by: str | None):
        self._pooled = PooledTally(squashed_by)
        self._gap = OutputGap(name=name)
        self._sizes: list[float] = []
        self._errors: list[_SampleError] = []
        self._axes: dict[tuple[int, int], AxisErrors] = {}

    def add(self, sample: str, ours: np.ndarray, theirs: np.ndarray) -> None:
        gap = self._gap
        gap.shape = gap.shape or list(ours.shape)
        if are_finite(ours):
            self._sizes.append(_rms(ours))
        if np.squeeze(ours).shape != np.squeeze(theirs).shape:
            gap.mismatch = f'the shape {list(theirs.shape)}, not {list(ours.shape)}'
        elif not are_finite(ours, theirs):
            gap.non_finite_samples += 1
        elif ours.size:
            is_label = ours.dtype.kind != 'f'
            self._measure(sample, ours.astype(np.float64), theirs.astype(np.float64).reshape(ours.shape), is_label)

    def _measure(self, sample: str, ours: np.ndarray, theirs: np.ndarray, is_label: bool) -> None:
        gap, difference = self._gap, theirs - ours
        self._pooled.add(ours, theirs, is_integer=is_label)
        place = np.abs(difference).argmax()
        gap.max_abs_error = max(gap.max_abs_error or 0.0, abs(float(difference.flat[place])))
        norms = np.linalg.norm(ours) * np.linalg.norm(theirs)
        if norms:
            gap.cosine = min(1.0 if gap.cosine is None else gap.cosine, float(np.vdot(ours, theirs) / norms))
        values = float(ours.flat[place]), float(theirs.flat[place])
        if is_label:
            self._errors.append(_SampleError(sample, float(np.mean(difference != 0)), None, *values))
            return
        self._errors.append(_SampleError(sample, _rms(difference), _rms(ours), *values))
        for axis, length in enumerate(ours.shape):
            if length > 1:
                self._axes.setdefault((axis, length), AxisErrors(axis, length)).add(ours, difference)

    def gap(self) -> OutputGap:
        gap = self._gap
        # An output that happens to be near zero on one sample is measured against what it usually is.
        floor = max(min(0.1 * float(np.median(self._sizes or [0])), 0.1), _ZERO)
        for one in self._errors:
            error = one.error if one.size is None else one.error / max(one.size, floor)
            if gap.relative_l2 is None or error > gap.relative_l2:
                gap.relative_l2, gap.worst_sample = error, one.sample
                gap.reference_value, gap.converted_value = one.reference_value, one.converted_value
        gap.pooled = self._pooled.pooled()
        slices = [found for errors in self._axes.values() for found in errors.worst(_ZERO)]
        if slices:
            gap.slice_relative_l2, gap.worst_slice = max(slices, key=lambda found: found[0])
        return gap


def _rms(array: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(array, dtype=np.float64)))) if array.size else 0.0


def worst_error(summary: TensorSummary) -> float:
    """Return the largest error of any sample or slice, or infinity if the outputs cannot be compared."""
    if summary.non_finite_samples or any(gap.mismatch for gap in summary.outputs):
        return math.inf
    return summary.max_relative_l2 or 0.0


class TensorComparator(ArrayComparator):
    """Compares raw outputs.

    Args:
        squashed_by: For each output that the graph makes a probability, by name, the operator that does.
    """

    kind = 'tensors'
    limits = TENSOR_LIMITS | {'max_score_delta'}

    def __init__(
        self, criteria: Criteria, output_names: Sequence[str] = (), squashed_by: Mapping[str, str] | None = None
    ):
        super().__init__(criteria)
        self._output_names = output_names
        self._squashed_by = squashed_by or {}

    def summarise(
        self, names: Sequence[str], reference: Mapping[str, Arrays], converted: Mapping[str, Arrays]
    ) -> tuple[TensorSummary, Sequence[str]]:
        first = reference[names[0]]
        is_named = len(self._output_names) == len(first)
        outputs = self._output_names if is_named else [f'output {index}' for index in range(len(first))]
        ours, theirs = map(reference.__getitem__, names), map(converted.__getitem__, names)
        summary = summarise_tensors(ours, theirs, outputs, names, self._squashed_by)
        summary.suggested_task = suggest_task(first, [self._squashed_by.get(name) for name in outputs])
        return summary, ()

    def decide(self, summary: TensorSummary, *, leans: bool = False) -> Judgement:
        return judge_tensors(summary, self.criteria.tolerance, leans=leans)
