"""The keypoints of one object, in the image's pixels."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from mmdeploy_parity.compare.final.base import FinalComparator
from mmdeploy_parity.compare.measures.base import Pairs, Tally
from mmdeploy_parity.compare.measures.keypoints import KeypointComparator
from mmdeploy_parity.compare.raw import Arrays
from mmdeploy_parity.results.tasks import TaskSummary

# Rounding can move a peak to a neighbouring cell of the same height. That befalls few of an object's points, and few
# of a set's. A tie between far peaks shows only in the raw outputs, where the task settles it.
_SAME_HEIGHT = 1e-5
_TIES_IN_AN_OBJECT, _TIES_IN_A_SET = 0.25, 0.01
_LARGEST = 'largest distance in px'


def stored_keypoints(points: np.ndarray, scores: np.ndarray, size: tuple[int, int], spreads: np.ndarray) -> Arrays:
    """Return the prediction for one object.

    Args:
        scores: Empty if a program gives none.
        size: The image's width and height.
        spreads: For each point, the distance in pixels that OKS takes for one standard deviation.
    """
    rows = np.array(points, np.float64).reshape(1, -1, 2), np.array(scores, np.float64).reshape(1, -1)
    return [*rows, np.array(size, np.float64), np.asarray(spreads, np.float64)]


class FinalKeypoints(FinalComparator, KeypointComparator):
    parts = 5
    limits = KeypointComparator.limits | {'max_shift_px', 'max_score_delta'}
    sample_noun = 'object'
    result_noun = 'keypoints'
    strict_limits = 'x and y within {max_shift_px} px, and the score within {max_score_delta:g}'

    def expand(self, stored: Arrays, other: Arrays) -> Arrays:
        points, scores, size, spreads = stored
        has_scores = np.array(scores.size > 0)
        return [points, scores if has_scores else np.ones(points.shape[:2]), size, spreads, has_scores]

    def signals(self, prediction: Arrays) -> Arrays:
        """The places would vary with the object's box alone."""
        return prediction[1:2]

    def further_numbers(self, ours: Arrays, theirs: Arrays) -> tuple[np.ndarray, np.ndarray]:
        count = int(ours[4] and theirs[4])  # A program need not return scores.
        return ours[1][..., None][..., :count], theirs[1][..., None][..., :count]

    def tally(self, ours: Arrays, theirs: Arrays) -> Tally:
        offsets, allowed = theirs[0] - ours[0], self.criteria.tolerance.max_shift_px
        # A tolerance for a lower precision has no limit in pixels.
        moved = np.abs(offsets).max(axis=-1) > (0.5 * ours[3] if allowed is None else allowed)
        rescored = tied = np.zeros_like(moved)
        if ours[4] and theirs[4]:
            deltas, best = np.abs(theirs[1] - ours[1]), float(np.abs(ours[1]).max())
            rescored = deltas > self.score_limit(best)
            if moved.sum() <= max(1, _TIES_IN_AN_OBJECT * moved.size):
                # An equal score alone excuses no point: a program's own fault moves it and keeps its score too.
                is_near = np.abs(offsets).max(axis=-1) <= ours[3]
                tied = moved & is_near & (deltas <= _SAME_HEIGHT * best)
        changed = (moved | rescored) & ~tied
        return Tally(moved.size, int(changed.sum()), int(tied.sum()), float(np.linalg.norm(offsets, axis=-1).sum()))

    def measure(self, pairs: Pairs, summary: TaskSummary) -> dict[str, Tally]:
        tallies = super().measure(pairs, summary)
        points = sum(tally.results for tally in tallies.values())
        if sum(tally.tied for tally in tallies.values()) <= max(1, _TIES_IN_A_SET * points):
            return tallies
        return {name: one._replace(changed=one.changed + one.tied, tied=0) for name, one in tallies.items()}

    def describe_extent(self, figures: Mapping[str, float]) -> str:
        return f'by up to {figures[_LARGEST]:.3g} px'

    def add_figures(self, pairs: Pairs, summary: TaskSummary) -> None:
        distances, similarities, deltas = [], [], []
        for ours, theirs in pairs.values():
            distances.append(np.linalg.norm(theirs[0] - ours[0], axis=-1).ravel())
            similarities.append(np.exp(-0.5 * np.square(distances[-1] / ours[3])).mean())
            if ours[4] and theirs[4]:
                deltas.append(np.abs(theirs[1] - ours[1]).max())
        summary.figures['mean distance in px'] = float(np.concatenate(distances).mean())
        summary.figures[_LARGEST] = float(np.concatenate(distances).max())
        summary.figures['mean OKS'] = float(np.mean(similarities))
        summary.figures['lowest OKS'] = float(min(similarities))
        if deltas:
            summary.figures['largest change of a score'] = float(max(deltas))
