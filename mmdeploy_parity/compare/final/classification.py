"""Class scores, of which a program may give only the best few."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from mmdeploy_parity.compare.final.base import FinalComparator
from mmdeploy_parity.compare.measures.base import Pairs, Tally
from mmdeploy_parity.compare.measures.classification import ClassificationComparator
from mmdeploy_parity.compare.raw import Arrays
from mmdeploy_parity.results.detections import SampleResult
from mmdeploy_parity.results.tasks import TaskSummary

_TOP = 5
_LARGEST = 'largest change of a score'


def stored_scores(scores: np.ndarray, labels: np.ndarray | None = None) -> Arrays:
    """Return the prediction for every class's score, or for those of ``labels``."""
    scores = np.asarray(scores, np.float32).ravel()
    return [scores] if labels is None else [scores, np.asarray(labels, np.int64).ravel()]


def all_scores(stored: Arrays, others: np.ndarray) -> np.ndarray:
    """Return a score for each class. One that is left out is as in ``others``, but no higher than those given."""
    if len(stored) == 1:
        return stored[0]
    scores, labels = stored
    filled = np.zeros(max(len(others), labels.max() + 1), np.float32)
    filled[: len(others)] = others
    filled = np.minimum(filled, np.nextafter(scores.min(), np.float32(-np.inf)))
    filled[labels] = scores
    return filled


class FinalClassification(FinalComparator, ClassificationComparator):
    limits = ClassificationComparator.limits | {'max_score_delta'}
    sample_noun = 'image'
    result_noun = 'classifications'
    strict_limits = 'every score within {max_score_delta:g}'

    def expand(self, stored: Arrays, other: Arrays) -> Arrays:
        length = stored[1].max() + 1 if len(stored) > 1 else 0
        return [all_scores(stored, all_scores(other, np.zeros(length)))[None]]

    def tally(self, ours: Arrays, theirs: Arrays) -> Tally:
        delta = float(np.abs(theirs[0] - ours[0]).max())
        differs = delta > self.score_limit(float(ours[0].max()))
        is_tied = not differs and ours[0].argmax() != theirs[0].argmax()
        return Tally(1, int(differs), int(is_tied), delta)

    def add_figures(self, pairs: Pairs, summary: TaskSummary) -> None:
        deltas, same_best, same_few = [], [], []
        for ours, theirs in pairs.values():
            expected, found = _ranking(ours[0][0]), _ranking(theirs[0][0])
            deltas.append(np.abs(theirs[0] - ours[0]).max())
            same_best.append(expected[0] == found[0])
            same_few.append(set(expected) == set(found))
        summary.figures[_LARGEST] = float(max(deltas))
        summary.figures['share with the same top-1'] = float(np.mean(same_best))
        if ours[0].size > _TOP:
            summary.figures['share with the same top-5'] = float(np.mean(same_few))

    def describe_extent(self, figures: Mapping[str, float]) -> str:
        return f'by up to {figures[_LARGEST]:.2g} in a score'

    def illustrate(self, shown: SampleResult, ours: Arrays, theirs: Arrays) -> None:
        expected, found = ours[0][0], theirs[0][0]
        choice = 'the same class' if expected.argmax() == found.argmax() else 'another class'
        shown.caption = f'{choice}, and scores that move by up to {np.abs(found - expected).max():.2g}'
        shown.readings = self._best_three(expected), self._best_three(found)

    def _best_three(self, scores: np.ndarray) -> str:
        return ', '.join(f'{self.class_name(label)} ({scores[label]:.3g})' for label in _ranking(scores)[:3])


def _ranking(scores: np.ndarray) -> list[int]:
    return np.argsort(-scores, kind='stable')[:_TOP].tolist()
