"""From estimates and their limits to a verdict."""

from __future__ import annotations

import math
from typing import NamedTuple

from mmdeploy_parity.results.base import Verdict
from mmdeploy_parity.results.estimate import Estimate

# A pass rules out a loss of this share of the results, at any precision.
TENTH = 0.1
# With fewer samples, resampling knows too little about those that it has not seen.
MIN_SAMPLES = 10
# How far over its limit a mean must be to fail on fewer.
_GROSS = 3
_MOST_SAMPLES = 5000
# Up to this many times its limit, an int8 model's drift harms the results on some sets and not on others.
_UNDECIDED_DRIFT = 2


class _Objection(NamedTuple):
    verdict: Verdict
    statement: str
    samples_needed: int | None = None


class Weighing:
    """Collects what speaks against a pass.

    Args:
        noun: What a sample is called.
        samples: How many were compared.
        leans: Whether to take each figure at its word, as an experiment must to come out one way or the other.

    Attributes:
        gap: The largest figure, in multiples of its limit.
    """

    def __init__(self, noun: str, samples: int, *, leans: bool = False):
        self._noun, self._samples, self._leans = noun, samples, leans
        self._objections: list[_Objection] = []
        self.gap = 0.0

    def fail(self, statement: str, gap: float = 0.0) -> None:
        self._objections.append(_Objection('fail', statement))
        self.gap = max(self.gap, gap)

    def doubt(self, statement: str) -> None:
        """Keep the verdict from a pass for a reason that more samples would not remove."""
        if not self._leans:
            self._objections.append(_Objection('inconclusive', statement))

    def loss(self, estimate: Estimate | None, limit: float, statement: str, *, is_vouched_for: bool = False) -> None:
        """Weigh a share of the results, which passes only if a tenth is ruled out.

        Args:
            is_vouched_for: Whether other evidence rules that out.
        """
        if estimate is None:
            return
        statement = f'{statement} ({_percent(estimate.value)}'
        if not self._leans:
            statement += f', 95% interval {_percent(estimate.low)} to {_percent(estimate.high)}'
        statement += f'); {_percent(limit)} is allowed.' if limit else '); none is allowed.'
        if self._is_over(estimate, limit, statement) or self._leans or is_vouched_for:
            return
        bound = max(limit, TENTH)
        if estimate.high > bound or estimate.samples < MIN_SAMPLES:
            factor = max(_growth(estimate, bound), MIN_SAMPLES / estimate.samples)
            self._ask_for_samples(statement, factor)

    def drift(self, estimate: Estimate | None, limit: float | None, statement: str) -> None:
        """Weigh a mean error, which passes if it is within its limit. ``statement`` names both."""
        if estimate is not None and limit is not None:
            self._is_over(estimate, limit, statement)

    def task_drift(self, estimate: Estimate, limit: float, statement: str, *, allowed_loss: float) -> None:
        """Weigh a task's own mean error. At int8's allowed loss, up to twice its limit is undecided."""
        slack = _UNDECIDED_DRIFT if allowed_loss >= TENTH else 1
        self.drift(estimate, slack * limit, statement)
        if limit < estimate.value <= slack * limit:
            self.doubt(f'{statement} Whether that does harm takes labelled data to say.')

    @property
    def lacks_only_samples(self) -> bool:
        return bool(self._objections) and all(objection.samples_needed for objection in self._objections)

    def outcome(self, agreement: str) -> tuple[Verdict, str]:
        """Return the verdict and its reason, which for a pass is ``agreement``."""
        if not self._objections:
            return 'pass', agreement
        for objection in self._objections:
            if objection.verdict == 'fail':
                return 'fail', objection.statement
        worst = max(self._objections, key=lambda objection: objection.samples_needed or math.inf)
        if worst.samples_needed is None:
            return 'inconclusive', worst.statement
        if worst.samples_needed > _MOST_SAMPLES:
            advice = f'That is so near the limit that it would take over {_MOST_SAMPLES:,} {self._noun}s to settle.'
        else:
            more = worst.samples_needed - self._samples
            advice = f'About {worst.samples_needed:,} {self._noun}s like these would settle it: {more:,} more.'
        return 'inconclusive', f'{worst.statement} {advice}'

    def _is_over(self, estimate: Estimate, limit: float, statement: str) -> bool:
        # Half an event, so that two runs without any have a ratio.
        least = estimate.high / 8 if estimate.count and not estimate.value else 0
        self.gap = max(self.gap, min(least / max(limit, TENTH), 0.5), estimate.value / (limit or TENTH / 100))
        if estimate.value <= limit:
            return False
        is_sound = estimate.count or estimate.samples >= MIN_SAMPLES or estimate.low > _GROSS * limit
        if self._leans or (is_sound and estimate.low > limit):
            self.fail(statement)
        else:
            self._ask_for_samples(statement, max(_growth(estimate, limit), MIN_SAMPLES / estimate.samples))
        return True

    def _ask_for_samples(self, statement: str, factor: float) -> None:
        needed = min(self._samples * max(factor, 1.1), 2 * _MOST_SAMPLES)
        step = 10 ** max(math.floor(math.log10(needed)) - 1, 1)
        self._objections.append(_Objection('inconclusive', statement, math.ceil(needed / step) * step))


def _growth(estimate: Estimate, limit: float) -> float:
    """Return by how many times the samples must grow for the interval to clear a limit."""
    if estimate.value == limit:
        return math.inf
    if estimate.count and not estimate.value:
        # With no event, the bound is 1 - 0.025 ** (1 / trials).
        return math.log1p(-min(estimate.high, 0.975)) / math.log1p(-min(limit, 0.975))
    end = estimate.high if estimate.value < limit else estimate.low
    return ((end - estimate.value) / (limit - estimate.value)) ** 2


def _percent(value: float) -> str:
    return f'{100 * value:.2g}%' if value < 0.0995 else f'{value:.0%}'
