"""Keypoints: the share that stays in place (PCK), and the normalised mean error (NME)."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mmdeploy_parity.compare import estimates
from mmdeploy_parity.compare.comparator import SHARE_LIMITS
from mmdeploy_parity.compare.control import FOLLOWS
from mmdeploy_parity.compare.keys import holds, refuse_misnamed
from mmdeploy_parity.compare.measures.base import Pairs, Tally, TaskComparator, View, first_fitting, numbers
from mmdeploy_parity.compare.measures.layout import channels_first
from mmdeploy_parity.compare.raw import Arrays
from mmdeploy_parity.detections import HIGHEST_SCORE
from mmdeploy_parity.results.detections import SampleResult
from mmdeploy_parity.results.tasks import TaskSummary

KEYS = ('keypoints', 'scores')

# A point is in place within this share of the diagonal of the box around the reference's points.
IN_PLACE = 0.05
# A point whose score is under this share of the usual best is not in the picture, and lands anywhere.
VISIBLE = 0.3
# Points that vary by a smaller share of the diagonal could all fall on one int8 step.
_LEAST_VARIATION = 0.005
# One point has lost its score if that is off by this many times what the scores may be on average.
RESCORED = 5
_MOST_DRAWN = 500


class KeypointComparator(TaskComparator):
    """A result is ``(batch, points, 2)`` places, their scores, and the picture's width and height in their units.

    Its last array has each point's further numbers: its score if it has one, and a third that may be a depth.
    """

    kind = 'keypoints'
    parts = 4
    limits = SHARE_LIMITS | {'max_drift', 'max_score_bias'}
    accepts = 'x and y for each point, or dict(keypoints=, scores=)'
    loss_phrase = '{changed} of {results} keypoints are off by over 5% of the object, or far off in their score'
    agreement_phrase = '{same} of {results} keypoints lie within 5% of the object'
    drift_phrase = 'the normalised mean error is {drift:.2g}'

    @classmethod
    def read_outputs(cls, outputs: Arrays, view: View) -> tuple[Arrays, Sequence[int]]:
        (points, scores, extent, further), positions = cls._read_in_input(outputs, view)
        return [points - extent * view.start[::-1], scores, extent * view.filled[::-1], further], positions

    @staticmethod
    def _read_in_input(outputs: Arrays, view: View) -> tuple[Arrays, Sequence[int]]:
        """Return a result whose third array has the input's width and height in the units of the points."""
        if _are_simcc(outputs):
            (x, x_scores), (y, y_scores) = (_peaks(output) for output in outputs)
            frame = np.array([output.shape[-1] for output in outputs])
            scores = np.minimum(x_scores, y_scores)
            return [np.stack([x, y], axis=-1), scores, frame, scores[..., None]], [0, 1]
        position = first_fitting(outputs, lambda output: _is_heatmap(output) or _as_points(output) is not None)
        if _is_heatmap(outputs[position]):
            maps = channels_first(outputs[position], view)
            (x, scores), (y, _) = _peaks(maps.max(axis=2)), _peaks(maps.max(axis=3))
            return [np.stack([x, y], axis=-1), scores, np.array(maps.shape[:1:-1]), scores[..., None]], [position]
        points, further = np.split(np.asarray(_as_points(outputs[position])), [2], axis=-1)
        is_in_pixels = view.input and np.abs(points).max() > 2
        frame = np.array(view.input[::-1] if view.input and is_in_pixels else (1, 1))
        return [points, np.ones(points.shape[:2]), frame, further], [position]

    @classmethod
    def read_decoded(cls, decoded: Any, view: View) -> Arrays:
        named = decoded if isinstance(decoded, Mapping) else dict(keypoints=decoded)
        if 'keypoints' not in named:
            raise ValueError(f'it has the keys {list(named)}')
        given = numbers(named['keypoints'])
        if given.ndim not in (2, 3) or given.shape[-1] not in (2, 3):
            raise ValueError(f'it has the shape {list(given.shape)}')
        points, further = np.split(given.reshape(-1, *given.shape[-2:]).astype(np.float64), [2], axis=-1)
        scores = np.ones(points.shape[:2])
        refuse_misnamed(named, KEYS, 'scores', holds(scores.size))
        if named.get('scores') is not None:
            scores = numbers(named['scores']).reshape(scores.shape).astype(np.float64)
            further = np.concatenate([further, scores[..., None]], axis=-1)
        return [points, scores, np.array((view.image or (1, 1))[::-1], np.float64), further]

    def signals(self, prediction: Arrays) -> Arrays:
        return [prediction[0] / prediction[2]] if len(prediction) >= self.parts else []

    def further_numbers(self, ours: Arrays, theirs: Arrays) -> tuple[np.ndarray, np.ndarray]:
        """Return what each side says of a point beside its place, as ``(batch, points, numbers)``."""
        return ours[3], theirs[3]

    def measure(self, pairs: Pairs, summary: TaskSummary) -> dict[str, Tally]:
        results = dict(pairs)
        least = VISIBLE * np.percentile(np.concatenate([ours[1].ravel() for ours, _ in results.values()]), 90)
        spread = _diagonal(np.concatenate([ours[0].reshape(-1, 2) for ours, _ in results.values()]))
        score_errors = self._score_errors(results, summary)
        tallies = {}
        for name, (ours, theirs) in results.items():
            # A single point has no extent of its own.
            sizes = np.maximum(_diagonal(ours[0]), 0.1 * spread or np.linalg.norm(ours[2]))
            is_visible = (ours[1] >= least) | (least <= 0)
            errors = is_visible * np.linalg.norm(theirs[0] - ours[0], axis=-1) / sizes[:, None]
            is_rescored = score_errors.get(name, 0) > RESCORED * self.score_limit_on_average
            judged, changed = is_visible | is_rescored, (errors > IN_PLACE) | is_rescored
            tallies[name] = Tally(int(judged.sum()), int(changed.sum()), drift=errors.clip(max=1).sum())
        summary.faults += _ignores_its_input(list(results.values()))
        return tallies

    def _score_errors(
        self, results: Mapping[str, tuple[Arrays, Arrays]], summary: TaskSummary
    ) -> dict[str, np.ndarray]:
        """Return the error of each point's score, by sample, and put their mean into the summary."""
        sides = {name: self.further_numbers(ours, theirs) for name, (ours, theirs) in results.items()}
        if any(ours.shape != theirs.shape for ours, theirs in sides.values()):
            summary.faults.append('Only one of the two models gives its keypoints a score. Return it from both.')
            return {}
        sides = {name: pair for name, pair in sides.items() if pair[0].size}
        if not sides:
            return {}
        unit = _unit(np.concatenate([ours.ravel() for ours, _ in sides.values()]))
        errors = {name: np.abs(theirs - ours).max(axis=-1) / unit for name, (ours, theirs) in sides.items()}
        totals, counts = np.array([(error.sum(), error.size) for error in errors.values()]).T
        summary.score_error = estimates.mean(totals, counts)
        return errors

    def illustrate(self, shown: SampleResult, ours: Arrays, theirs: Arrays) -> None:
        if not shown.width:
            shown.width, shown.height = (max(round(length), 256) for length in ours[2].tolist())
        scale = np.array([shown.width, shown.height]) / ours[2]
        first, second = (side[0].reshape(-1, 2) * scale for side in (ours, theirs))
        distances = np.linalg.norm(second - first, axis=1)
        shown.caption = f'the points move by {distances.mean():.3g} px on average, and by up to {distances.max():.3g}'
        shown.points = list(map(tuple, np.c_[first, second][:_MOST_DRAWN].round(1).tolist()))


def _are_simcc(outputs: Arrays) -> bool:
    """Whether these are a distribution along x and one along y for each point."""
    is_pair = len(outputs) == 2 and outputs[0].shape[:2] == outputs[1].shape[:2]
    return is_pair and all(output.ndim == 3 and output.shape[2] > 8 for output in outputs)


def _is_heatmap(output: np.ndarray) -> bool:
    return output.ndim == 4 and min(output.shape[2:]) > 4


def _as_points(output: np.ndarray) -> np.ndarray | None:
    """Return x and y, and any third number of each point. Only a decoder can say if that is a depth or a score."""
    if output.ndim >= 3 and output.shape[-1] in (2, 3):
        return output.reshape(len(output), -1, output.shape[-1]).astype(np.float64)
    if output.ndim >= 2 and output.size == len(output) * max(output.shape[1:]) and not output[0].size % 2:
        return output.reshape(len(output), -1, 2).astype(np.float64)
    return None


def _peaks(profiles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the place and the height of the peak along the last axis. A parabola keeps near ties from jumping."""
    best = profiles.argmax(axis=-1)[..., None]
    left, top, right = (
        np.take_along_axis(profiles, (best + step).clip(0, profiles.shape[-1] - 1), -1)[..., 0].astype(np.float64)
        for step in (-1, 0, 1)
    )
    bend = 2 * (2 * top - left - right)
    return best[..., 0] + 0.5 + np.divide(right - left, bend, out=np.zeros_like(top), where=bend > 0), top


def _unit(scores: np.ndarray) -> float:
    """Return what stands for a score of 1. Logits, percentages and tiny scores are measured by their usual best."""
    usual_best = float(np.percentile(np.abs(scores), 90))
    return 1.0 if not usual_best or VISIBLE <= usual_best <= HIGHEST_SCORE else usual_best


def _diagonal(points: np.ndarray) -> np.ndarray:
    return np.linalg.norm(np.ptp(points, axis=-2), axis=-1)


def _ignores_its_input(pairs: Sequence[tuple[Arrays, Arrays]]) -> list[str]:
    """The mean shape lies near every face, so a small error does not show that a model looks at one."""
    if len(pairs) < 3 or len({ours[0].shape for ours, _ in pairs}) > 1:
        return []
    scale = np.stack([ours[2] for ours, _ in pairs])[:, None, None]
    ours, theirs = (np.stack([pair[side][0] for pair in pairs]) / scale for side in (0, 1))
    expected, found = (float(np.sqrt(points.var(axis=0).mean())) for points in (ours, theirs))
    if expected < _LEAST_VARIATION * _diagonal(ours).mean() or found >= FOLLOWS * expected:
        return []
    return [
        f"The keypoints barely follow the input: they vary {found / expected:.2g} times as much as the reference's."
    ]
