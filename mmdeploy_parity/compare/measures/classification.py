"""Classification: the same top-1 class, and how far the probabilities move."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import softmax

from mmdeploy_parity.compare.comparator import SHARE_LIMITS
from mmdeploy_parity.compare.measures.base import (
    Pairs,
    Tally,
    TaskComparator,
    View,
    against_zero,
    first_fitting,
    numbers,
)
from mmdeploy_parity.compare.measures.class_scores import Form, could_be_ranking, find_form
from mmdeploy_parity.compare.raw import Arrays
from mmdeploy_parity.results.detections import SampleResult
from mmdeploy_parity.results.tasks import TaskSummary

LABELS_OR_SCORES = (
    'These whole numbers may be labels or scores. Decode them: return scores as floats from 0 to 1, or the best label.'
)

_TOP = 5
# Logits on another scale choose the same class, and a saturated softmax hides the rest.
_OTHER_SCALE = 2
# Logits further below the best are masked classes, whose value each runtime clips in its own way.
_MASKED = 1000


class ClassificationComparator(TaskComparator):
    """A result is ``(batch, classes)`` scores, or the best labels of each row in order."""

    kind = 'classification'
    limits = SHARE_LIMITS | {'max_drift'}
    accepts = 'a score for each class, or a label'
    loss_phrase = 'The top-1 class differs on {changed} of {results} samples'
    agreement_phrase = 'the top-1 class is the same on {same} of {results} samples'
    drift_phrase = 'the probabilities move by {drift:.2g} on average'

    @classmethod
    def read_outputs(cls, outputs: Arrays, view: View) -> tuple[Arrays, Sequence[int]]:
        position = first_fitting(outputs, lambda output: sum(length > 1 for length in output.shape[1:]) <= 1)
        output = outputs[position]
        is_one_row = output.ndim == 1 and (output.dtype.kind == 'f' or output.itemsize <= 2)
        return [output.reshape(1 if is_one_row or not output.ndim else len(output), -1)], [position]

    @classmethod
    def read_decoded(cls, decoded: Any, view: View) -> Arrays:
        if isinstance(decoded, str):
            return [np.array([[decoded]])]
        result = numbers(decoded)
        if isinstance(decoded, (list, tuple)) and _mixes_labels_with_scores(decoded):
            raise ValueError('it has both labels and scores')
        return cls.read_outputs([result[None] if result.ndim == 1 else result], view)[0]

    def can_compare(self, ours: np.ndarray, theirs: np.ndarray) -> bool:
        if ours.shape == theirs.shape:
            return (ours.dtype.kind == 'U') == (theirs.dtype.kind == 'U')
        # One side may list more of the best labels than the other.
        are_lists = all(side.dtype.kind in 'iu' and side.itemsize > 2 for side in (ours, theirs))
        return are_lists and len(ours) == len(theirs) and could_be_ranking(ours) and could_be_ranking(theirs)

    def signals(self, prediction: Arrays) -> Arrays:
        found = super().signals(prediction)
        if not found:
            return found
        # Where a softmax is saturated, it is the small probabilities that differ.
        return [np.log(found[0].astype(np.float64).clip(1e-30)), *found]

    def measure(self, pairs: Pairs, summary: TaskSummary) -> dict[str, Tally]:
        results = {name: (ours[0], theirs[0]) for name, (ours, theirs) in pairs.items()}
        form = find_form([ours for ours, _ in results.values()])
        if form.holds == 'labels or scores':
            summary.unmeasurable = LABELS_OR_SCORES
            return {}
        if form.holds == 'labels' or any(ours.shape != theirs.shape for ours, theirs in results.values()):
            differences = {name: ours[:, 0] != theirs[:, 0] for name, (ours, theirs) in results.items()}
            return {name: Tally(len(differs), int(differs.sum())) for name, differs in differences.items()}
        scores = {
            name: (_all_classes(ours, form), _all_classes(theirs, form)) for name, (ours, theirs) in results.items()
        }
        bounded = form.holds == 'probabilities'
        if not bounded:
            summary.faults += _on_another_scale(list(scores.values()))
        return self._measure_scores(scores, summary, bounded=bounded)

    def _measure_scores(
        self, scores: Mapping[str, tuple[np.ndarray, np.ndarray]], summary: TaskSummary, *, bounded: bool
    ) -> dict[str, Tally]:
        width, tallies, in_top = self.tie_width(ours for ours, _ in scores.values()), {}, []
        for name, (ours, theirs) in scores.items():
            rows, chosen = np.arange(len(ours)), theirs.argmax(axis=1)
            differs = ours.argmax(axis=1) != chosen
            tied = differs & self.is_tie(ours, theirs, width, are_probabilities=bounded)
            drift = _moved(*((ours, theirs) if bounded else (softmax(ours, axis=1), softmax(theirs, axis=1))))
            tallies[name] = Tally(len(ours), int((differs & ~tied).sum()), int(tied.sum()), drift.sum())
            in_top += ((ours > ours[rows, chosen, None]).sum(axis=1) < _TOP).tolist()
        if ours.shape[1] > _TOP:
            summary.figures["share within the reference's top 5"] = float(np.mean(in_top))
        return tallies

    def illustrate(self, shown: SampleResult, ours: Arrays, theirs: Arrays) -> None:
        form = find_form(ours[:1])
        choices = [_choices(side[0], form) for side in (ours, theirs)]
        row = next((n for n, (one, other) in enumerate(zip(*choices)) if one[0] != other[0]), None)
        shown.caption = 'the same class' if row is None else 'another class'
        shown.readings = choices[0][row or 0][1], choices[1][row or 0][1]


def _choices(result: np.ndarray, form: Form) -> list[tuple[Any, str]]:
    """Return each row's best class, and its best three in words."""
    if form.holds in ('labels', 'labels or scores'):
        return [(row[0], str(row[0])) for row in result]
    scores = _all_classes(result, form)
    ranks = np.argsort(-scores, axis=1, kind='stable')[:, :3]
    return [(best[0], ', '.join(f'class {n} ({row[n]:.3g})' for n in best)) for row, best in zip(scores, ranks)]


def _mixes_labels_with_scores(decoded: Sequence) -> bool:
    """NumPy would make one row of scores of a pair such as ``(label, score)``."""
    values = np.array(decoded, object).ravel()
    has_label = any(isinstance(value, (int, np.integer)) and value > 1 for value in values)
    return has_label and any(isinstance(value, (float, np.floating)) for value in values)


def _all_classes(result: np.ndarray, form: Form) -> np.ndarray:
    scores = form.scores(result)
    return against_zero(scores, 1, of_probabilities=form.holds == 'probabilities') if scores.shape[1] == 1 else scores


def _on_another_scale(pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> list[str]:
    spreads = np.zeros(2)
    for sides in pairs:
        is_open = sides[0] > sides[0].max(axis=1, keepdims=True) - _MASKED
        spreads += [np.std(side, axis=1, where=is_open).sum() for side in sides]
    expected, found = spreads
    # Logits that all but tie are mostly noise.
    if max(expected, found) < len(pairs) or expected / _OTHER_SCALE <= found <= expected * _OTHER_SCALE:
        return []
    ratio = found / max(expected, 1e-30)
    return [f"The scores are on another scale: they spread {ratio:.2g} times as far as the reference's."]


def _moved(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """Return the largest change in a probability. A sum would grow with the number of classes."""
    return np.abs(theirs - ours).max(axis=1).clip(max=1)
