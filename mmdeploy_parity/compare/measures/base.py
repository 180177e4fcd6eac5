"""What the tasks with one result for each sample share. A subclass brings the field's own measure."""

from __future__ import annotations

import math
import zlib
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mmdeploy_parity.compare import estimates
from mmdeploy_parity.compare.comparator import SHARE_LIMITS, Judgement
from mmdeploy_parity.compare.raw import ArrayComparator, Arrays, are_finite
from mmdeploy_parity.compare.weighing import TENTH, Weighing
from mmdeploy_parity.results.detections import SampleResult
from mmdeploy_parity.results.tasks import TaskName, TaskSummary
from mmdeploy_parity.settings import Tolerance

# Raw outputs this close vouch for the results, however few there are.
_CLOSE_RAW_ERROR = 0.02
# A tie is a margin of up to this share of ``max_score_delta``, times the scores' range: about two int8 steps.
_TIE_WIDTH = 0.2
# One masked or offset logit makes that range huge, so no more of it counts than this.
_WIDEST_RANGE = 100
# At a tie, the converted model may prefer its choice by up to this many such margins. More is no rounding.
_TIE_REACH = 20
# The mean error of scores may be this many times their limit on bias, as for a detector.
_SCATTER = 2


class AmbiguousError(ValueError):
    """Some numbers can be read in two ways. The message is a clause that names both."""


@dataclass(frozen=True)
class View:
    """How a sample's picture lies in the model's input.

    Attributes:
        image: The picture's height and width, and ``input`` the input's. None where there is no picture.
        filled: The share of the input's height and width that the picture takes up.
        start: The share of each at which it starts. After a crop that is negative.
    """

    image: tuple[int, int] | None = None
    input: tuple[int, int] | None = None
    filled: tuple[float, float] = (1.0, 1.0)
    start: tuple[float, float] = (0.0, 0.0)


class Tally(NamedTuple):
    """One sample's results: how many there are, how many have changed or are tied, and the sum of their drift."""

    results: int
    changed: int
    tied: int = 0
    drift: float | None = None


class Pairs(Mapping[str, tuple[Arrays, Arrays]]):
    """Both sides' results for each sample that can be compared, read when they are asked for."""

    def __init__(self, names: Sequence[str], sides: Sequence[Mapping[str, Arrays]], parts: int):
        self._names, self._sides, self._parts = names, sides, parts

    def __getitem__(self, name: str) -> tuple[Arrays, Arrays]:
        reference, converted = self._sides
        return reference[name][: self._parts], converted[name][: self._parts]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class TaskComparator(ArrayComparator):
    """A prediction is the arrays of a result, and then those of the raw outputs that are not among them.

    Attributes:
        parts: How many arrays a result has. The first is the result proper, with a row for each in a batch.
        accepts: What a decoder may return, for the error that says so.
        loss_phrase: Says what has changed, given the summary's fields and ``agreement``, one less the loss.
        agreement_phrase: Likewise says what has not, given ``same`` too.
        drift_phrase: Says how large the ``drift`` is, and ``limit_phrase`` what its ``limit`` is.
    """

    kind: TaskName
    parts = 1
    limits = SHARE_LIMITS
    accepts: str
    loss_phrase: str
    agreement_phrase: str
    drift_phrase = ''
    result_noun = 'result'
    limit_phrase = '{limit:g} is allowed'

    @classmethod
    @abstractmethod
    def read_outputs(cls, outputs: Arrays, view: View) -> tuple[Arrays, Sequence[int]]:
        """Return the result that raw outputs usually stand for, and which of them it reads, or raise `ValueError`."""

    @classmethod
    @abstractmethod
    def read_decoded(cls, decoded: Any, view: View) -> Arrays:
        """Return the result that a user's decoder gave, or raise `ValueError`."""

    @abstractmethod
    def measure(self, pairs: Pairs, summary: TaskSummary) -> dict[str, Tally]:
        """Tally each sample. What else is found goes into ``summary``, the loss too if it is no share of a count."""

    @abstractmethod
    def illustrate(self, shown: SampleResult, ours: Arrays, theirs: Arrays) -> None:
        """Put two results into a sample's entry in the report."""

    def can_compare(self, ours: np.ndarray, theirs: np.ndarray) -> bool:
        return ours.shape == theirs.shape

    def signals(self, prediction: Arrays) -> Arrays:
        """Labels and texts can rightly be the same throughout. Then the raw outputs show whether the input counts."""
        if not prediction:
            return []
        result = prediction[0]
        if result.dtype.kind == 'f' and not is_whole(result):
            return [result]
        if result.dtype.kind == 'U':
            result = np.array([zlib.crc32(text.encode('utf-8', 'replace')) for text in result.ravel().tolist()])
        return [result, *super().signals(prediction[self.parts :])]

    @property
    def score_limit_on_average(self) -> float:
        return mean_score_limit(self.criteria.tolerance)

    def tie_width(self, scores: Iterable[np.ndarray]) -> float:
        """Return the margin that rounding can overturn among scores such as these."""
        ends = [end for array in scores if array.dtype.kind == 'f' and array.size for end in (array.min(), array.max())]
        low, high = float(min(ends, default=0)), float(max(ends, default=0))
        return _TIE_WIDTH * self.criteria.tolerance.max_score_delta * min(high - min(low, 0), _WIDEST_RANGE)

    def is_tie(self, ours: np.ndarray, theirs: np.ndarray, width: float, *, are_probabilities: bool) -> np.ndarray:
        """Mark where each model gives the other's choice all but the score of its own. The classes are axis 1."""
        best, margin = _lead(ours, over=theirs)
        is_near = _lead(theirs, over=ours)[1] <= _TIE_REACH * width
        if are_probabilities:  # Among many small ones, every margin is small.
            return is_near & (margin <= np.minimum(width, self.criteria.tolerance.max_score_delta * best))
        return is_near & (margin <= width)

    def summarise(
        self, names: Sequence[str], reference: Mapping[str, Arrays], converted: Mapping[str, Arrays]
    ) -> tuple[TaskSummary, Sequence[str]]:
        summary = TaskSummary(kind=self.kind, samples=len(names))
        comparable, broken, raw_errors = [], [], []
        for name in names:
            ours, theirs = reference[name], converted[name]
            if not are_finite(*ours, *theirs):
                summary.non_finite_samples += 1
                broken.append(name)
            elif not (ours and theirs and self.can_compare(ours[0], theirs[0])):
                shapes = [list(side[0].shape) if side else None for side in (theirs, ours)]
                summary.faults = summary.faults or ['On {} the result has the shape {}, not {}.'.format(name, *shapes)]
                broken.append(name)
            else:
                comparable.append(name)
                raw_errors.append(_raw_error(*([side[0], *side[self.parts :]] for side in (ours, theirs))))
        if known := [error for error in raw_errors if error is not None]:
            summary.raw_error = float(np.quantile(known, 0.75))  # One near tie can move a softmax far.
        tallies = self.measure(Pairs(comparable, (reference, converted), self.parts), summary) if comparable else {}
        _pool(list(tallies.values()), summary)

        def severity(name: str) -> tuple[float, float]:
            tally = tallies[name]
            return tally.changed / max(tally.results, 1), (tally.drift or 0) / max(tally.results, 1)

        return summary, [*sorted(tallies, key=severity), *broken]

    def decide(self, summary: TaskSummary, *, leans: bool = False) -> Judgement:
        if summary.non_finite_samples:
            reason = f'The outputs hold NaN or infinity on {summary.non_finite_samples} of {summary.samples} samples.'
            return Judgement('fail', reason, summary, math.inf)
        weighing, limit = Weighing(self.sample_noun, summary.samples, leans=leans), self.criteria.allowed_loss
        is_close = summary.raw_error is not None and summary.raw_error <= _CLOSE_RAW_ERROR
        is_vouched_for = is_close and (limit < TENTH or not summary.changed)
        for fault in summary.faults:
            weighing.fail(fault, gap=1 / max(limit, TENTH / 100))
        weighing.loss(summary.loss, limit, self.describe_loss(summary), is_vouched_for=is_vouched_for)
        self._weigh_mean_errors(summary, weighing)
        if summary.unmeasurable and not (is_close and summary.drift):
            weighing.doubt(summary.unmeasurable)
        if not is_close:
            self._weigh_ties(summary, weighing)
        agreement = self.describe_agreement(summary)
        verdict, reason = weighing.outcome(f'{agreement[0].upper()}{agreement[1:]}.')
        return Judgement(verdict, reason, summary, weighing.gap, lacks_only_samples=weighing.lacks_only_samples)

    def _weigh_mean_errors(self, summary: TaskSummary, weighing: Weighing) -> None:
        limit = self.criteria.tolerance.max_drift
        if summary.drift and limit is not None:
            drift, allowed = self.describe_drift(summary), self.limit_phrase.format(limit=limit, least=1 - limit)
            statement = f'{drift[0].upper()}{drift[1:]}; {allowed}.'
            weighing.task_drift(summary.drift, limit, statement, allowed_loss=self.criteria.allowed_loss)
        if summary.score_error:
            most = self.score_limit_on_average
            statement = f'The scores are off by {summary.score_error.value:.2g} on average; {most:g} is allowed.'
            weighing.drift(summary.score_error, most, statement)

    def _weigh_ties(self, summary: TaskSummary, weighing: Weighing) -> None:
        most_ties, differing = self.criteria.tolerance.max_borderline, summary.tied + summary.changed
        if most_ties is not None and summary.tied and differing >= most_ties * summary.results:
            weighing.doubt(
                f'{differing} of {summary.results} results differ. At {summary.tied} of them the margin of the '
                'reference is within rounding, but that is too many to excuse. Use more samples, and clearer ones.'
            )

    def draw(self, shown: SampleResult, reference: Arrays, converted: Arrays) -> SampleResult:
        shown = shown.model_copy()
        if not are_finite(*reference, *converted):
            shown.caption = 'NaN or infinity'
        elif reference and converted and self.can_compare(reference[0], converted[0]):
            self.illustrate(shown, reference[: self.parts], converted[: self.parts])
        else:
            shown.caption = 'no result that can be compared'
        return shown

    @classmethod
    def describe_loss(cls, summary: TaskSummary) -> str:
        return cls.loss_phrase.format(**dict(summary), agreement=1 - (summary.loss.value if summary.loss else 0))

    @classmethod
    def describe_drift(cls, summary: TaskSummary) -> str:
        drift = summary.drift.value if summary.drift else 0
        return cls.drift_phrase.format(drift=drift, likeness=1 - drift)

    @classmethod
    def describe_agreement(cls, summary: TaskSummary) -> str:
        phrases = []
        if summary.loss:
            same = summary.results - summary.changed - summary.tied
            phrases.append(cls.agreement_phrase.format(**dict(summary), same=same, agreement=1 - summary.loss.value))
            if summary.tied:
                phrases.append(
                    f'{summary.tied:,} more {cls.result_noun}{"s are ties" if summary.tied > 1 else " is a tie"}'
                )
        phrases += [cls.describe_drift(summary)] if summary.drift else []
        return '; '.join(phrases) or 'nothing to compare'


def mean_score_limit(tolerance: Tolerance) -> float:
    """Return how far scores may be off on average."""
    return tolerance.max_score_delta if tolerance.max_score_bias is None else _SCATTER * tolerance.max_score_bias


def _lead(scores: np.ndarray, *, over: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the best scores, and by how much they lead those of another model's choices."""
    best = scores.max(axis=1).astype(np.float64)  # A difference of two bytes wraps around.
    return best, best - np.take_along_axis(scores, over.argmax(axis=1)[:, None], axis=1)[:, 0]


def _pool(tallies: Sequence[Tally], summary: TaskSummary) -> None:
    if not tallies:
        return
    results, changed, tied = (np.array(column) for column in list(zip(*tallies))[:3])
    summary.results, summary.changed, summary.tied = int(results.sum()), int(changed.sum()), int(tied.sum())
    if not summary.unmeasurable:
        summary.loss = summary.loss or estimates.share(changed, results)
    if all(tally.drift is not None for tally in tallies):
        summary.drift = estimates.mean(np.array([tally.drift for tally in tallies]), results)


def _raw_error(reference: Arrays, converted: Arrays) -> float | None:
    """Return the largest relative L2 error among one sample's arrays. An offset, as in logits, is no signal."""
    errors = []
    for ours, theirs in zip(reference, converted):
        if ours.dtype.kind in 'fiub' and ours.size and ours.size == theirs.size:
            values = ours.astype(np.float64).ravel()
            if signal := values.std() if values.size > 1 else abs(values[0]):
                errors.append(float(np.sqrt(np.mean(np.square(theirs.ravel() - values))) / signal))
    return max(errors, default=None)


def numbers(value: Any) -> np.ndarray:
    """Return what a decoder gave as an array of numbers, or raise `ValueError`."""
    array = np.asarray(value)
    if array.dtype.kind not in 'fiub' or not array.size:
        raise ValueError('it is no array of numbers' if array.size else 'it is empty')
    return array


def first_fitting(outputs: Arrays, fits: Any) -> int:
    """Return the position of the first output that ``fits``, or raise `ValueError`."""
    for position, output in enumerate(outputs):
        if output.size and fits(output):
            return position
    raise ValueError('no output has that form')


def is_whole(array: np.ndarray) -> bool:
    return array.dtype.kind != 'f' or bool((array == np.rint(array)).all())


def are_probabilities(scores: np.ndarray) -> bool:
    # int8 and fp16 can overshoot by a step.
    return bool(scores.min() >= -0.01 and scores.max() <= 1.01)


def against_zero(scores: np.ndarray, axis: int, *, of_probabilities: bool) -> np.ndarray:
    """Put the score of "no" before the single score of a yes-or-no model."""
    return np.concatenate([1 - scores if of_probabilities else np.zeros_like(scores), scores], axis)
