"""The keypoints of all the people that a model finds in an image."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from mmdeploy_parity.compare.final.keypoints import FinalKeypoints
from mmdeploy_parity.compare.measures.base import Pairs, Tally
from mmdeploy_parity.compare.raw import Arrays
from mmdeploy_parity.results.detections import SampleResult
from mmdeploy_parity.results.tasks import TaskSummary

# The corners of a person's box follow the keypoints, with the person's score as theirs.
CORNERS = 2
_CORNER_SIGMA = 0.1
_SAME_PERSON = 0.5
_UNPAIRED = 'people lost or invented'


def stored_poses(
    points: np.ndarray, scores: np.ndarray, boxes: np.ndarray, size: tuple[int, int], sigmas: np.ndarray, cut: float
) -> Arrays:
    """Return the prediction for an image.

    Args:
        points: ``(people, keypoints, 2)``, and ``scores`` a number for each.
        boxes: For each person x1, y1, x2, y2 and a score.
        size: The image's width and height.
        sigmas: OKS's constant for each keypoint.
        cut: The lowest score of a person that the verdict covers.
    """
    order = np.argsort(-boxes[:, 4], kind='stable')
    places = np.concatenate([points, boxes[:, :4].reshape(-1, CORNERS, 2)], axis=1)[order]
    rated = np.concatenate([scores, boxes[:, [4] * CORNERS]], axis=1)[order]
    constants = np.r_[sigmas, [_CORNER_SIGMA] * CORNERS]
    return [np.asarray(part, np.float64) for part in (places, rated, size, constants, [cut])]


class FinalPoses(FinalKeypoints):
    """People are paired by their boxes. Each pair is then compared as one object of a top-down estimator."""

    kind = 'poses'  # type: ignore[assignment]
    sample_noun = 'image'
    result_noun = 'keypoints and box corners'

    def expand(self, stored: Arrays, other: Arrays) -> Arrays:
        return stored

    def signals(self, prediction: Arrays) -> Arrays:
        """The number of people varies, so the best one's scores stand for the image."""
        return [scores[0] if len(scores) else np.zeros(scores.shape[1]) for scores in prediction[1:2]]

    def can_compare(self, ours: np.ndarray, theirs: np.ndarray) -> bool:
        return ours.shape[1:] == theirs.shape[1:]

    def measure(self, pairs: Pairs, summary: TaskSummary) -> dict[str, Tally]:
        sides: tuple[dict[str, Arrays], dict[str, Arrays]] = {}, {}
        keys, tallies, unpaired = {}, {}, 0
        for name, (ours, theirs) in pairs.items():
            paired, alone = self._pair(ours, theirs)
            keys[name] = [f'{number} {name}' for number in range(len(paired))]
            for side, people in zip(sides, zip(*paired)):
                side.update(zip(keys[name], people))
            points = alone * ours[0].shape[1]
            tallies[name], unpaired = [Tally(points, points, 0, 0.0)], unpaired + alone
        by_person = super().measure(Pairs(list(sides[0]), sides, self.parts), summary) if sides[0] else {}
        summary.figures[_UNPAIRED] = unpaired
        if not (by_person or unpaired):
            summary.unmeasurable = 'Neither model finds anyone in these images. Use images that show people.'
            return {}
        return {name: Tally(*map(sum, zip(*tallies[name], *map(by_person.get, keys[name])))) for name in pairs}

    def describe_extent(self, figures: Mapping[str, float]) -> str:
        if figures[_UNPAIRED]:
            return f'with {figures[_UNPAIRED]:g} of the people lost or invented'
        return super().describe_extent(figures)

    def illustrate(self, shown: SampleResult, ours: Arrays, theirs: Arrays) -> None:
        paired, alone = self._pair(ours, theirs)
        if paired:
            first, second = ([np.concatenate([one[0] for one in people]), *ours[1:]] for people in zip(*paired))
            super().illustrate(shown, first, second)
        captions = [shown.caption if paired else 'no person that both find', f'{alone} found by one model alone']
        shown.caption = '; '.join(captions[: 2 if alone else 1])

    def _pair(self, ours: Arrays, theirs: Arrays) -> tuple[list[tuple[Arrays, Arrays]], int]:
        """Return the pairs that the verdict covers, and how many of the people that it covers have no partner."""
        cut, margin = float(ours[4][0]), self.criteria.tolerance.max_score_delta
        own, other = ours[1][:, -1], theirs[1][:, -1]
        overlaps = _overlaps(ours[0][:, -CORNERS:], theirs[0][:, -CORNERS:], ours[2])
        distances = np.abs(ours[0][:, None] - theirs[0][None]).mean(axis=(2, 3)) / ours[2].max()
        is_open = (overlaps > _SAME_PERSON) & (np.maximum(own[:, None], other[None]) >= cut)
        # The closest pairs come first. An assignment that made the most pairs would part equal people for that.
        costs = np.abs(own[:, None] - other[None]) + distances
        matches: dict[int, int] = {}
        for row, column in np.argwhere(is_open)[np.argsort(costs[is_open], kind='stable')].tolist():
            if row not in matches and column not in matches.values():
                matches[row] = column
        alone = np.r_[np.delete(own, list(matches)), np.delete(other, list(matches.values()))]
        paired = [(_person(ours, row), _person(theirs, column)) for row, column in matches.items()]
        return paired, int((alone >= cut + margin).sum())


def _person(result: Arrays, row: int) -> Arrays:
    places, scores, size, sigmas, _ = result
    side = np.sqrt(max(np.prod(places[row, -1] - places[row, -2]), 1))
    return [places[row][None], scores[row][None], size, 2 * sigmas * side, np.array(True)]


def _overlaps(first: np.ndarray, second: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Return the IoU of the boxes' parts within the image, since one side may clip them. None is under a pixel."""
    first, second = (boxes.clip(0, size) + np.array([[0], [1]]) for boxes in (first[:, None], second[None]))
    start, end = np.maximum(first, second)[..., 0, :], np.minimum(first, second)[..., 1, :]
    shared = (end - start).clip(min=0).prod(axis=-1)
    areas = [(boxes[..., 1, :] - boxes[..., 0, :]).prod(axis=-1) for boxes in (first, second)]
    return shared / np.maximum(sum(areas) - shared, 1)
