"""Embeddings: the same nearest neighbour among the samples, and the cosine to the reference's vector."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mmdeploy_parity.compare.comparator import SHARE_LIMITS
from mmdeploy_parity.compare.measures.base import Pairs, Tally, TaskComparator, View, first_fitting, numbers
from mmdeploy_parity.compare.nearby import row_blocks
from mmdeploy_parity.compare.raw import Arrays
from mmdeploy_parity.results.detections import SampleResult
from mmdeploy_parity.results.tasks import TaskSummary

# One less the cosine. That is ten times what int8 may drift on average.
_FAR = 0.5


class EmbeddingComparator(TaskComparator):
    """A result is ``(batch, features)``."""

    kind = 'embedding'
    limits = SHARE_LIMITS | {'max_drift'}
    accepts = 'a vector'
    loss_phrase = '{changed} of {results} vectors have another nearest neighbour, or a cosine under 0.5'
    agreement_phrase = '{same} of {results} vectors have the same nearest neighbour'
    drift_phrase = "the mean cosine to the reference's vectors is {likeness:.6g}"
    limit_phrase = 'it must be {least:.7g}'

    @classmethod
    def read_outputs(cls, outputs: Arrays, view: View) -> tuple[Arrays, Sequence[int]]:
        def is_vector(output: np.ndarray) -> bool:
            return output.dtype.kind == 'f' and sum(length > 1 for length in output.shape[output.ndim > 1 :]) == 1

        position = first_fitting(outputs, is_vector)
        output = outputs[position]
        return [output.reshape(len(output) if output.ndim > 1 else 1, -1)], [position]

    @classmethod
    def read_decoded(cls, decoded: Any, view: View) -> Arrays:
        return cls.read_outputs([numbers(decoded).astype(np.float64)], view)[0]

    def measure(self, pairs: Pairs, summary: TaskSummary) -> dict[str, Tally]:
        results = dict(pairs)
        if len({ours[0].shape[1] for ours, _ in results.values()}) > 1:
            summary.unmeasurable = 'The vectors differ in length from sample to sample. Pool them with --decode.'
            return {}
        ours, theirs = (_unit(np.concatenate([pair[side][0] for pair in results.values()])) for side in (0, 1))
        changed, tied = self._neighbours(ours, theirs)
        drift = _distance(ours, theirs)
        # A vector that points elsewhere has lost its neighbours, even if the nearest is by chance the same or a tie.
        is_far = drift > _FAR
        changed, tied = changed | is_far, tied & ~is_far
        if len(np.unique(ours, axis=0)) < 3:
            summary.unmeasurable = 'Fewer than three different vectors have no neighbours to choose among. Give more.'
        summary.figures['least cosine'] = float(1 - drift.max())
        ends = np.cumsum([len(pair[0][0]) for pair in results.values()])
        rows = np.split(np.arange(len(ours)), ends[:-1])
        return {
            name: Tally(len(own), int(changed[own].sum()), int(tied[own].sum()), drift[own].sum())
            for name, own in zip(results, rows)
        }

    def illustrate(self, shown: SampleResult, ours: Arrays, theirs: Arrays) -> None:
        shown.caption = f'a cosine of {1 - _distance(_unit(ours[0]), _unit(theirs[0])).max():.6g}'

    def _neighbours(self, ours: np.ndarray, theirs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Mark the vectors whose nearest neighbour changes, and apart from them those for which that is a tie."""
        changed, tied = np.zeros((2, len(ours)), bool)
        for block in row_blocks(len(ours), len(ours)) if len(ours) > 1 else ():
            rows = np.arange(len(block))
            expected, found = ours[block] @ ours.T, theirs[block] @ theirs.T
            # Vectors that all point one way differ only in the last digits of their cosines.
            width = self.tie_width([expected - expected.min()])
            expected[rows, block] = found[rows, block] = -np.inf
            margin = expected.max(axis=1) - expected[rows, found.argmax(axis=1)]
            changed[block], tied[block] = margin > width, (margin > 0) & (margin <= width)
        return changed, tied


def _unit(vectors: np.ndarray) -> np.ndarray:
    vectors = vectors.astype(np.float64)
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30)


def _distance(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """Return one less the cosine. Two vectors of zeros are the same."""
    return np.where(ours.any(axis=1) | theirs.any(axis=1), 1 - (ours * theirs).sum(axis=1), 0).clip(0)
