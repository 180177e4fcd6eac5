"""Text recognition: the same text from greedy CTC decoding, and the character error rate."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np

from mmdeploy_parity.compare.measures.base import (
    AmbiguousError,
    Pairs,
    Tally,
    TaskComparator,
    View,
    are_probabilities,
    first_fitting,
    numbers,
)
from mmdeploy_parity.compare.raw import Arrays
from mmdeploy_parity.results.detections import SampleResult
from mmdeploy_parity.results.tasks import TaskSummary

STEPS_LAST = 'The probabilities add up along the steps, not the symbols. Decode them, and return (steps, symbols).'


class TextComparator(TaskComparator):
    """A result is ``(batch, steps, symbols)`` scores, ``(batch, steps)`` symbols, or ``(batch,)`` finished texts.

    Its second array says whether the symbols have been through CTC's collapse.
    """

    kind = 'text'
    parts = 2
    accepts = 'a string, a list of symbol numbers, or the scores of each step'
    loss_phrase = '{changed} of {results} texts differ'
    agreement_phrase = '{same} of {results} texts are the same'

    @classmethod
    def read_outputs(cls, outputs: Arrays, view: View) -> tuple[Arrays, Sequence[int]]:
        def fits(output: np.ndarray) -> bool:
            return np.squeeze(output).ndim in ((2, 3) if output.dtype.kind == 'f' else (1, 2))

        position = first_fitting(outputs, fits)
        steps = np.squeeze(outputs[position])  # A batch of one can be on either of the first two axes.
        if steps.ndim == 2 and steps.dtype.kind != 'f' and steps.itemsize == 1:
            raise AmbiguousError(f'bytes in the shape {list(steps.shape)} may be the symbols of a batch, or scores')
        per_text = 2 if steps.dtype.kind == 'f' else 1
        return [steps.reshape(-1, *steps.shape[-per_text:]), np.array(False)], [position]

    @classmethod
    def read_decoded(cls, decoded: Any, view: View) -> Arrays:
        given = np.asarray(decoded)
        if given.dtype.kind == 'U':
            return [given.reshape(-1), np.array(True)]
        if given.ndim == 1 and (given.dtype.kind in 'iu' or not given.size):
            return [given[None].astype(np.int64), np.array(True)]
        return cls.read_outputs([numbers(given)], view)[0]

    def can_compare(self, ours: np.ndarray, theirs: np.ndarray) -> bool:
        if ours.ndim < 3:
            return ours.ndim == theirs.ndim and len(ours) == len(theirs)
        return ours.shape == theirs.shape

    def measure(self, pairs: Pairs, summary: TaskSummary) -> dict[str, Tally]:
        if all(_has_steps_last(ours[0]) for ours, _ in pairs.values()):
            summary.unmeasurable = STEPS_LAST
            return {}
        blank = _blank(ours[0] for ours, _ in pairs.values())
        width = self.tie_width(ours[0] for ours, _ in pairs.values())
        tallies, edits, characters = {}, 0, 0
        for name, (ours, theirs) in pairs.items():
            expected, found = _texts(ours, blank), _texts(theirs, blank)
            differs = np.array([one != other for one, other in zip(expected, found)])
            tied = differs & self._differ_only_at_ties(ours[0], theirs[0], width)
            # Two empty texts say nothing about a model.
            results = sum(bool(one or other) for one, other in zip(expected, found))
            tallies[name] = Tally(results, int((differs & ~tied).sum()), int(tied.sum()))
            edits += sum(map(_edit_distance, expected, found))
            characters += sum(map(len, expected))
        if characters:
            summary.figures['character error rate'] = edits / characters
        elif not edits:
            summary.unmeasurable = 'Neither model reads any text. Use images that show a line of text each.'
        return tallies

    def illustrate(self, shown: SampleResult, ours: Arrays, theirs: Arrays) -> None:
        blank = _blank([ours[0]])
        pair = max(zip(_texts(ours, blank), _texts(theirs, blank)), key=lambda pair: _edit_distance(*pair))
        edits = _edit_distance(*pair)
        shown.caption = f'an edit distance of {edits}' if edits else 'the same text'
        first, second = (text if isinstance(text, str) else ' '.join(map(str, text)) for text in pair)
        shown.readings = first, second

    def _differ_only_at_ties(self, ours: np.ndarray, theirs: np.ndarray, width: float) -> np.ndarray:
        if ours.ndim < 3:
            return np.zeros(len(ours), bool)
        tied = self.is_tie(ours.swapaxes(1, 2), theirs.swapaxes(1, 2), width, are_probabilities=are_probabilities(ours))
        return tied.all(axis=1)


def _has_steps_last(result: np.ndarray) -> bool:
    if result.ndim < 3 or not are_probabilities(result):
        return False
    over_steps, over_symbols = (np.allclose(result.sum(axis, np.float64), 1, atol=0.02) for axis in (1, 2))
    return over_steps and not over_symbols


def _blank(results: Any) -> int:
    """Return CTC's blank, which is the first symbol or the last: the one that the reference gives more often."""
    counts: Counter[int] = Counter()
    last = 0
    for result in results:
        if result.dtype.kind != 'U' and result.size:
            counts.update((result.argmax(axis=2) if result.ndim == 3 else result).ravel().tolist())
            last = max(last, result.shape[2] - 1 if result.ndim == 3 else int(result.max()))
    return max(0, last, key=counts.__getitem__)


def _texts(result: Arrays, blank: int) -> list[Sequence]:
    steps, is_collapsed = result
    if is_collapsed:
        return steps.tolist()
    symbols = steps.argmax(axis=2) if steps.ndim == 3 else steps
    return [[symbol for symbol, _ in groupby(row) if symbol != blank] for row in symbols.tolist()]


def _edit_distance(first: Sequence, second: Sequence) -> int:
    costs = list(range(len(second) + 1))
    for done, one in enumerate(first, 1):
        above, costs = costs, [done]
        for position, other in enumerate(second):
            costs.append(min(above[position] + (one != other), above[position + 1] + 1, costs[-1] + 1))
    return costs[-1]
