"""What the comparators of final results share: the strict rules, and storage that loses nothing."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mmdeploy_parity.compare.comparator import Judgement
from mmdeploy_parity.compare.measures.base import Pairs, Tally, TaskComparator
from mmdeploy_parity.compare.raw import Arrays, are_finite
from mmdeploy_parity.results.detections import SampleResult
from mmdeploy_parity.results.tasks import TaskSummary
from mmdeploy_parity.settings import Tolerance

# The prediction of a model whose raw outputs hold NaN or infinity, which an argmax would hide.
NOT_FINITE: Arrays = [np.array([np.nan])]


class FinalComparator(TaskComparator):
    """Without ``max_loss``, as at fp32, each result must agree. With it, the task's own measure decides.

    Attributes:
        result_noun: What the strict rules count.
        strict_limits: Says when two of those agree, given the tolerance's fields.
    """

    packs_all = True
    file_prefix = ''
    result_noun: str
    strict_limits: str

    @property
    def is_strict(self) -> bool:
        return self.criteria.tolerance.max_loss is None

    @abstractmethod
    def expand(self, stored: Arrays, other: Arrays) -> Arrays:
        """Return a stored result as the task's measure reads it. ``other`` is what it is compared with."""

    @abstractmethod
    def tally(self, ours: Arrays, theirs: Arrays) -> Tally:
        """Apply the strict rules to one sample."""

    @abstractmethod
    def add_figures(self, pairs: Pairs, summary: TaskSummary) -> None:
        """Add the figures that are reported under any rules."""

    @abstractmethod
    def describe_extent(self, figures: Mapping[str, float]) -> str:
        """Say how far the results that break the strict rules are off."""

    def new_predictions(self) -> Any:
        return {}

    def pack(self, predictions: Mapping[str, Arrays]) -> Iterator[tuple[str, np.ndarray]]:
        yield 'names', np.array(list(predictions), str)
        yield 'lengths', np.array([len(row) for row in predictions.values()], np.int64)
        for number, row in enumerate(predictions.values()):
            yield from ((f'{number}_{slot}', array) for slot, array in enumerate(row))

    def unpack(self, arrays: Mapping[str, np.ndarray]) -> dict[str, Arrays]:
        rows = enumerate(zip(arrays['names'].tolist(), arrays['lengths'].tolist()))
        return {name: [arrays[f'{number}_{slot}'] for slot in range(length)] for number, (name, length) in rows}

    def summarise(
        self, names: Sequence[str], reference: Mapping[str, Arrays], converted: Mapping[str, Arrays]
    ) -> tuple[TaskSummary, Sequence[str]]:
        sides = _Expanded(self, reference, converted), _Expanded(self, converted, reference)
        summary, ranked = super().summarise(names, *sides)
        summary.rules = 'strict' if self.is_strict else 'loss'
        return summary, ranked

    def signals(self, prediction: Arrays) -> Arrays:
        return super().signals(self.expanded(prediction, prediction)[:1])

    def measure(self, pairs: Pairs, summary: TaskSummary) -> dict[str, Tally]:
        self.add_figures(pairs, summary)
        if self.is_strict:
            return {name: self.tally(ours, theirs) for name, (ours, theirs) in pairs.items()}
        return super().measure(pairs, summary)  # type: ignore[safe-super]

    def decide(self, summary: TaskSummary, *, leans: bool = False) -> Judgement:
        if summary.rules != 'strict' or summary.non_finite_samples:
            return super().decide(summary, leans=leans)
        if summary.faults:
            return Judgement('fail', summary.faults[0], summary, np.inf)
        gap = summary.drift.value if summary.drift else 0.0
        extent = f', {self.describe_extent(summary.figures)}' if summary.changed else ''
        sentence = f'{self.describe_agreement(summary)}{extent}.'
        if summary.changed / max(summary.results, 1) > self.criteria.allowed_loss:
            return Judgement('fail', sentence, summary, gap)
        if summary.unmeasurable:
            return Judgement('inconclusive', summary.unmeasurable, summary, gap)
        return Judgement('pass', sentence, summary, gap)

    def draw(self, shown: SampleResult, reference: Arrays, converted: Arrays) -> SampleResult:
        return super().draw(shown, self.expanded(reference, converted), self.expanded(converted, reference))

    def expanded(self, stored: Arrays, other: Arrays) -> Arrays:
        if not is_result(stored):
            return stored
        return self.expand(stored, other if is_result(other) else stored)

    def score_limit(self, best: float) -> float:
        """Return how far a score may move. Where all are tiny, any fault would stay within a fixed limit."""
        return self.criteria.tolerance.max_score_delta * min(10 * best, max(best, 1))

    def class_name(self, label: int) -> str:
        names = self.criteria.class_names
        return names[label] if 0 <= label < len(names) else f'class {label}'

    @classmethod
    def describe_agreement(cls, summary: TaskSummary) -> str:
        if summary.rules != 'strict' or not summary.results:
            return super().describe_agreement(summary)
        if summary.changed:
            return f'{summary.changed} of {summary.results} {cls.result_noun} differ'
        ties = f', {summary.tied} of them up to a tie' if summary.tied else ''
        return f'{summary.results} of {summary.results} {cls.result_noun} agree{ties}'

    @classmethod
    def describe_strict_limits(cls, tolerance: Tolerance) -> str:
        share = 'all' if tolerance.min_share == 1 else f'{tolerance.min_share:.0%} of the'
        return f'{cls.strict_limits.format(**dict(tolerance))}, for {share} {cls.result_noun}'


def is_result(prediction: Arrays) -> bool:
    return bool(prediction) and are_finite(*prediction)


class _Expanded(Mapping[str, Arrays]):
    """One side's results, each expanded only while it is read."""

    def __init__(self, comparator: FinalComparator, own: Mapping[str, Arrays], other: Mapping[str, Arrays]):
        self._comparator, self._own, self._other = comparator, own, other

    def __getitem__(self, name: str) -> Arrays:
        return self._comparator.expanded(self._own[name], self._other[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._own)

    def __len__(self) -> int:
        return len(self._own)
