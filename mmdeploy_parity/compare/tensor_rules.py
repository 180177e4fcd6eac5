"""The verdict on raw tensors, whose meaning is not known."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mmdeploy_parity.compare.comparator import Judgement
from mmdeploy_parity.compare.control import FOLLOWS
from mmdeploy_parity.compare.estimates import binomial_interval
from mmdeploy_parity.compare.weighing import TENTH
from mmdeploy_parity.results.base import Verdict
from mmdeploy_parity.results.tensors import OutputGap, Pooled, TensorSummary
from mmdeploy_parity.settings import Tolerance

# One label among this many may be a tie. Labels do not show their margins.
_LABELS_FOR_A_TIE = 50
# The worst of many slices is worse than the whole by chance.
_WORST_SLICE = 1.5
# One sample must be this many times over the limit of the pool, so that more samples do not flip a pass.
_OUTLIER = 25


class _Ruling(NamedTuple):
    """One rule's outcome. ``gap`` is in multiples of its limit."""

    verdict: Verdict
    reason: str
    gap: float


def judge_tensors(summary: TensorSummary, tolerance: Tolerance, *, leans: bool = False) -> Judgement:
    """Judge each output by its error over all samples, or by its worst sample if the tolerance has no such limit."""
    for gap in summary.outputs:
        if gap.mismatch:
            return Judgement('fail', f'{gap.name} has {gap.mismatch}.', summary, math.inf)
    if summary.non_finite_samples:
        reason = f'The outputs hold NaN or infinity on {summary.non_finite_samples} of {summary.samples} samples.'
        reason += ' So do those of the reference.' if summary.non_finite_reference else ''
        return Judgement('fail', reason, summary, math.inf)
    if summary.blank or summary.max_relative_l2 is None:
        reason = 'Every output is empty or zero on both sides. Use samples that the model responds to.'
        return Judgement('inconclusive', reason, summary, 0.0)
    limit, pooled = tolerance.max_pooled_l2, [(gap, gap.pooled) for gap in summary.outputs if gap.pooled]
    if limit is None or not pooled:
        return Judgement(*_by_worst_sample(summary, tolerance.max_relative_l2), summary, summary.max_relative_l2)
    return _by_pooled_errors(summary, pooled, limit, tolerance)


def _by_pooled_errors(
    summary: TensorSummary, pooled: Sequence[tuple[OutputGap, Pooled]], limit: float, tolerance: Tolerance
) -> Judgement:
    rulings = [
        ruling for gap, figures in pooled for ruling in _rulings(gap, figures, limit, tolerance, summary.samples)
    ]
    size = max(ruling.gap for ruling in rulings)
    worst = max(rulings, key=lambda ruling: (ruling.verdict == 'fail', ruling.verdict != 'pass', ruling.gap))
    if worst.verdict == 'pass':
        return Judgement('pass', _agreement([figures for _, figures in pooled], limit), summary, size)
    if worst.verdict == 'fail':
        return Judgement('fail', worst.reason, summary, size)
    flag = task_flag(summary.suggested_task)
    reason = f'{worst.reason} Whether that does harm depends on what the outputs mean: add {flag}.'
    return Judgement('inconclusive', reason, summary, size, asks_for_task=True)


def _agreement(outputs: Sequence[Pooled], limit: float) -> str:
    errors = [output.error for output in outputs if output.holds != 'labels']
    parts = [f'the relative L2 error is at most {max(errors):.2g}; {limit:g} is allowed'] if errors else []
    if labels := [output for output in outputs if output.holds == 'labels']:
        parts.append(f'{sum(one.changed for one in labels):,} of {sum(one.labels for one in labels):,} labels differ')
    return f'Every output agrees: {"; ".join(parts)}.'


def task_flag(task: str | None) -> str:
    if task == 'detection':
        return '--task detection --decode FILE.py:FUNCTION'
    return f'--task {task}' if task else '--task'


def _rulings(gap: OutputGap, pooled: Pooled, limit: float, tolerance: Tolerance, samples: int) -> Iterator[_Ruling]:
    if pooled.holds == 'labels':
        yield _on_labels(gap.name, pooled, tolerance.max_relative_l2)
        return
    gross = limit * tolerance.undecided_factor
    if pooled.holds == 'probabilities' and gross > limit:  # A few near ties move them far.
        gross = max(gross, TENTH)
    yield _banded(pooled.error, limit, f'{gap.name} has a relative L2 error of {pooled.error:.3g}', gross)
    yield from _on_signal(gap.name, pooled, limit, tolerance, samples)
    if pooled.holds != 'values':
        return
    yield from _on_worst_slice(gap, pooled, limit, gross, tolerance.max_relative_l2)
    if (gap.relative_l2 or 0) > _OUTLIER * limit >= _OUTLIER * pooled.error:
        reason = (
            f'{gap.name} has a relative L2 error of {gap.relative_l2:.3g} on {gap.worst_sample}, unlike the others.'
        )
        yield _Ruling('fail', reason, (gap.relative_l2 or 0) / max(_OUTLIER * limit, 1e-12))
    if pooled.score_step and pooled.score_step > tolerance.max_score_delta:
        reason = f'After a sigmoid, the undecided scores of {gap.name} are off by {pooled.score_step:.2g} on average.'
        yield _Ruling('inconclusive', reason, 1.0)


def _banded(error: float, allowed: float, statement: str, gross: float) -> _Ruling:
    """Leave an error between the limit and ``gross`` undecided, since real models come out both ways there."""
    size = error / max(allowed, 1e-12)
    if error > max(gross, allowed):
        return _Ruling('fail', f'{statement}; {allowed:g} is allowed.', size)
    return _Ruling('pass' if error <= allowed else 'inconclusive', f'{statement}; up to {allowed:g} passes.', size)


def _on_worst_slice(gap: OutputGap, pooled: Pooled, limit: float, gross: float, allowed: float) -> Iterator[_Ruling]:
    """Rule on the worst slice, where that says more than the error of the whole output does."""
    error, whole_agrees = gap.slice_relative_l2, pooled.error <= limit
    if error is None:
        return
    opening = f'{gap.name} agrees as a whole, but ' if whole_agrees else ''
    statement = f'{opening}{gap.name}{gap.worst_slice} has a relative L2 error of {error:.3g}'
    ruling = _banded(error, allowed, statement, _WORST_SLICE * gross if gross > limit else 0)
    if whole_agrees or (ruling.verdict == 'fail' and pooled.error <= gross):
        yield ruling


def _on_labels(name: str, pooled: Pooled, allowed: float) -> _Ruling:
    reason = f'{pooled.changed:,} of the {pooled.labels:,} labels in {name} differ'
    size = (pooled.changed + 0.5) / max(pooled.labels, 1) / max(allowed, 1e-12)
    low, high = binomial_interval(pooled.changed, pooled.labels)
    is_a_tie = pooled.changed == 1 and (pooled.labels >= _LABELS_FOR_A_TIE or pooled.is_map)
    if (pooled.error <= allowed or is_a_tie) and (high <= TENTH or allowed < TENTH):
        return _Ruling('pass', reason, min(size, 1))
    if low > allowed:
        return _Ruling('fail', f'{reason}; {100 * allowed:g}% may.', size)
    return _Ruling('inconclusive', f'{reason}, and so few cannot tell ties from faults.', size)


def _on_signal(name: str, pooled: Pooled, limit: float, tolerance: Tolerance, samples: int) -> Iterator[_Ruling]:
    """Samples that the model hardly tells apart, such as noise, have no signal to measure against."""
    allowed = tolerance.max_signal_error
    if allowed is None or pooled.variation is None or pooled.signal_error is None or pooled.following is None:
        return
    if pooled.holds == 'values' and pooled.following < FOLLOWS and pooled.variation > limit / 5 and samples > 2:
        reason = f"{name} barely follows the input: it varies {pooled.following:.2g} times as much as the reference's."
        yield _Ruling('fail', reason, 1 / allowed)
    elif pooled.signal_error > allowed and pooled.variation > limit / 2:
        reason = f'The error of {name} is {pooled.signal_error:.2g} times its variation from sample to sample.'
        yield _Ruling('inconclusive', reason, pooled.signal_error / allowed)


def _by_worst_sample(summary: TensorSummary, limit: float) -> tuple[Verdict, str]:
    worst = max(summary.outputs, key=lambda gap: gap.error)
    if worst.error <= limit:
        return 'pass', f'Every output agrees: the relative L2 error is at most {worst.error:.2g}; {limit:g} is allowed.'
    if (worst.relative_l2 or 0) > limit:
        return 'fail', f'{worst.name} has a relative L2 error of {worst.relative_l2:.3g}; {limit:g} is allowed.'
    return 'fail', (
        f'{worst.name} agrees as a whole, but {worst.name}{worst.worst_slice} has a relative L2 error of '
        f'{worst.error:.3g}; {limit:g} is allowed.'
    )
