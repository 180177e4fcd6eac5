"""Classification: the same top-1 class, and how far the probabilities move."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import softmax

from mmdeploy_parity.compare.measures.base import (
    Pairs,
    Tally,
    TaskComparator,
    View,
    against_zero,
    are_probabilities,
    first_fitting,
    is_whole,
    numbers,
)
from mmdeploy_parity.compare.raw import Arrays
from mmdeploy_parity.results.detections import SampleResult
from mmdeploy_parity.results.tasks import TaskSummary

_TOP = 5


class ClassificationComparator(TaskComparator):
    """A result is ``(batch, classes)`` scores, or ``(batch, 1)`` labels."""

    kind = 'classification'
    accepts = 'a score for each class, or a label'
    loss_phrase = 'The top-1 class differs on {changed} of {results} samples'
    agreement_phrase = 'the top-1 class is the same on {same} of {results} samples'
    drift_phrase = 'the probabilities move by {drift:.2g} on average'

    @classmethod
    def read_outputs(cls, outputs: Arrays, view: View) -> tuple[Arrays, Sequence[int]]:
        position = first_fitting(outputs, lambda output: sum(length > 1 for length in output.shape[1:]) <= 1)
        output = outputs[position]
        is_one_row = output.ndim == 1 and output.dtype.kind == 'f'
        return [output.reshape(1 if is_one_row or not output.ndim else len(output), -1)], [position]

    @classmethod
    def read_decoded(cls, decoded: Any, view: View) -> Arrays:
        if isinstance(decoded, str):
            return [np.array([[decoded]])]
        result = numbers(decoded)
        if result.dtype.kind != 'f' and result.ndim == 1:  # The best labels, in order.
            result = result[:1]
        return cls.read_outputs([result], view)[0]

    def measure(self, pairs: Pairs, summary: TaskSummary) -> dict[str, Tally]:
        reference = [ours[0] for ours, _ in pairs.values()]
        if all(map(_are_labels, reference)):
            differences = {name: ours[0][:, 0] != theirs[0][:, 0] for name, (ours, theirs) in pairs.items()}
            return {name: Tally(len(differs), int(differs.sum())) for name, differs in differences.items()}
        bounded = all(map(are_probabilities, reference))
        width, tallies, in_top = self.tie_width(reference), {}, []
        for name, sides in pairs.items():
            ours, theirs = (_with_all_classes(side[0], of_probabilities=bounded) for side in sides)
            rows, chosen = np.arange(len(ours)), theirs.argmax(axis=1)
            differs = ours.argmax(axis=1) != chosen
            tied = differs & self.is_tie(ours.max(axis=1), ours[rows, chosen], width, are_probabilities=bounded)
            drift = _moved(*((ours, theirs) if bounded else (softmax(ours, axis=1), softmax(theirs, axis=1))))
            tallies[name] = Tally(len(ours), int((differs & ~tied).sum()), int(tied.sum()), drift.sum())
            in_top += ((ours > ours[rows, chosen, None]).sum(axis=1) < _TOP).tolist()
        if reference[0].shape[1] > _TOP:
            summary.figures["share within the reference's top 5"] = float(np.mean(in_top))
        return tallies

    def illustrate(self, shown: SampleResult, ours: Arrays, theirs: Arrays) -> None:
        choices = [self._choices(side[0]) for side in (ours, theirs)]
        row = next((n for n, (one, other) in enumerate(zip(*choices)) if one[0] != other[0]), None)
        shown.caption = 'the same class' if row is None else 'another class'
        shown.readings = choices[0][row or 0][1], choices[1][row or 0][1]

    def _choices(self, result: np.ndarray) -> list[tuple[Any, str]]:
        """Return each row's best class, and its best three in words."""
        if _are_labels(result):
            return [(row[0], str(row[0])) for row in result]
        scores = _with_all_classes(result, of_probabilities=are_probabilities(result))
        ranks = np.argsort(-scores, axis=1, kind='stable')[:, :3]
        return [(best[0], ', '.join(f'class {n} ({row[n]:.3g})' for n in best)) for row, best in zip(scores, ranks)]


def _are_labels(result: np.ndarray) -> bool:
    return result.dtype.kind != 'f' or (result.shape[1] == 1 and is_whole(result))


def _with_all_classes(scores: np.ndarray, *, of_probabilities: bool) -> np.ndarray:
    scores = scores.astype(np.float64)
    return against_zero(scores, 1, of_probabilities=of_probabilities) if scores.shape[1] == 1 else scores


def _moved(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """Return the largest change in a probability. A sum would grow with the number of classes."""
    return np.abs(theirs - ours).max(axis=1).clip(max=1)
