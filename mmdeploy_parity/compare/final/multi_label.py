"""The scores of a classifier that gives an image any number of labels, each by its own score."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from mmdeploy_parity.compare.comparator import SHARE_LIMITS
from mmdeploy_parity.compare.final.base import FinalComparator
from mmdeploy_parity.compare.measures.base import Pairs, Tally
from mmdeploy_parity.compare.measures.classification import ClassificationComparator
from mmdeploy_parity.compare.raw import Arrays
from mmdeploy_parity.results.detections import SampleResult
from mmdeploy_parity.results.tasks import TaskSummary

_LARGEST = 'largest change of a score'
_LOST, _GAINED = 'labels lost', 'labels gained'
_MOST_NAMED = 6


def stored_label_scores(scores: np.ndarray, labels: np.ndarray | None, cut: float) -> Arrays:
    """Return the prediction for every class's score, or for those of ``labels``.

    Args:
        cut: The score from which a class is one of the image's labels.
    """
    scores = np.asarray(scores, np.float32).ravel()
    listed = [] if labels is None else [np.asarray(labels, np.int64).ravel()]
    return [scores, np.array([cut], np.float32), *listed]


def every_score(stored: Arrays, others: np.ndarray) -> np.ndarray:
    """Return a score for each class. One that is left out is no label, and otherwise as in ``others``."""
    if len(stored) == 2:
        return stored[0]
    scores, cut, labels = stored
    filled = np.zeros(max(len(others), labels.max(initial=-1) + 1), np.float32)
    filled[: len(others)] = np.minimum(others, np.nextafter(cut, np.float32(-np.inf)))
    filled[labels] = scores
    return filled


class FinalMultiLabel(FinalComparator, ClassificationComparator):
    """A result is a row of scores, and the score from which a class is a label."""

    kind = 'multi_label'  # type: ignore[assignment]
    parts = 2
    limits = SHARE_LIMITS | {'max_drift', 'max_score_delta'}
    sample_noun = 'image'
    result_noun = 'label sets'
    strict_limits = 'every score within {max_score_delta:g}'
    loss_phrase = '{changed} of {results} labels are lost or gained'
    agreement_phrase = '{same} of {results} labels are the same'
    drift_phrase = 'their scores move by {drift:.2g} on average'

    def expand(self, stored: Arrays, other: Arrays) -> Arrays:
        length = stored[2].max(initial=-1) + 1 if len(stored) > 2 else 0
        return [every_score(stored, every_score(other, np.zeros(length)))[None], stored[1]]

    def tally(self, ours: Arrays, theirs: Arrays) -> Tally:
        delta = float(np.abs(theirs[0] - ours[0]).max())
        differs = delta > self.score_limit(float(ours[0].max()))
        return Tally(1, int(differs), int(not differs and (_labels(ours) != _labels(theirs)).any()), delta)

    def measure(self, pairs: Pairs, summary: TaskSummary) -> dict[str, Tally]:
        if self.is_strict:
            return super().measure(pairs, summary)
        self.add_figures(pairs, summary)
        tallies = {name: self._count_labels(ours, theirs) for name, (ours, theirs) in pairs.items()}
        if not any(tally.results for tally in tallies.values()):
            summary.unmeasurable = 'Neither model gives any of these images a label. Use images that have labels.'
            return {}
        return tallies

    def _count_labels(self, ours: Arrays, theirs: Arrays) -> Tally:
        """The classes that both models reject are so many that they would hide the loss of every label."""
        either, differs = _labels(ours) | _labels(theirs), _labels(ours) != _labels(theirs)
        deltas = np.abs(theirs[0] - ours[0])[0]
        # A class that a program leaves out has been moved to the cut, so its distance shows in the reference alone.
        is_tie = np.maximum(deltas, np.abs(ours[0][0] - ours[1])) <= self.tie_width([np.array([0.0, 1.0])])
        changed, tied = int((differs & ~is_tie).sum()), int((differs & is_tie).sum())
        return Tally(int(either.sum()), changed, tied, float(deltas[either].sum()))

    def add_figures(self, pairs: Pairs, summary: TaskSummary) -> None:
        results = list(pairs.values())
        summary.figures[_LARGEST] = max(float(np.abs(theirs[0] - ours[0]).max()) for ours, theirs in results)
        summary.figures[_LOST] = sum(int((_labels(ours) & ~_labels(theirs)).sum()) for ours, theirs in results)
        summary.figures[_GAINED] = sum(int((~_labels(ours) & _labels(theirs)).sum()) for ours, theirs in results)

    def describe_extent(self, figures: Mapping[str, float]) -> str:
        if figures[_LOST] or figures[_GAINED]:
            return f'with {figures[_LOST]:g} of their labels lost and {figures[_GAINED]:g} gained'
        return f'by up to {figures[_LARGEST]:.2g} in a score'

    def illustrate(self, shown: SampleResult, ours: Arrays, theirs: Arrays) -> None:
        choice = 'the same labels' if (_labels(ours) == _labels(theirs)).all() else 'other labels'
        shown.caption = f'{choice}, and scores that move by up to {np.abs(theirs[0] - ours[0]).max():.2g}'
        shown.readings = self._named(ours), self._named(theirs)

    def _named(self, result: Arrays) -> str:
        scores = result[0][0]
        labels = np.argsort(-scores, kind='stable')[: _labels(result).sum()].tolist()
        named = ', '.join(f'{self.class_name(label)} ({scores[label]:.3g})' for label in labels[:_MOST_NAMED])
        return named + ', ...' * (len(labels) > _MOST_NAMED) or 'no label'


def _labels(result: Arrays) -> np.ndarray:
    return result[0][0] >= result[1]
