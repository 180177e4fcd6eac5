"""What reduced precision does to the objects that a detector finds. The reference's detections are the truth."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from scipy.special import pdtrc

from mmdeploy_parity.compare import estimates
from mmdeploy_parity.compare.boxes import box_iou
from mmdeploy_parity.compare.comparator import Criteria
from mmdeploy_parity.compare.pairing import MIN_PAIR_IOU, UNPAIRED, pair_detections
from mmdeploy_parity.compare.points import PointSums, pair_points, pool_points, sum_points
from mmdeploy_parity.compare.ties import Ties
from mmdeploy_parity.detections import Detections
from mmdeploy_parity.results.detections import Harm, LostGroup
from mmdeploy_parity.results.estimate import Estimate
from mmdeploy_parity.settings import Tolerance

# An object whose score moves by up to this many times ``max_score_delta`` is still the same result.
_SCORE_NOISE = 3
_CLOSE_IOU, _CLOSE_SCORE = 0.9, 0.05
# No NMS takes boxes that overlap less for one object.
_FAR_IOU = 0.2
_SAME_SCORE = 0.02
# COCO's sizes, by the side of a square of the same area.
_SIZES, _SIZE_EDGES = ('small objects', 'medium objects', 'large objects'), (32, 96)
_GEOMETRY = ('x', 'y', 'width', 'height')
# A group is named if at least this share of it is lost, at 95% confidence.
_GROUP_LOSS = 0.25
_BEYOND_CHANCE = 1e-3
_MOST_GROUPS = 5


class _Image(NamedTuple):
    """One image's counts, and its sums over the pairs.

    Attributes:
        lost: The confident objects that are not kept, of which some are ``relabelled``.
        dropped: The objects that rounding may have tipped out of the list, and ``added`` those tipped into it.
        faded: The objects whose score has crossed the threshold by a little: downwards less upwards.
    """

    name: str
    objects: int
    detections: int
    confident_objects: int
    confident_detections: int
    lost: int
    relabelled: int
    invented: int
    dropped: int
    added: int
    faded: int
    pairs: int
    close: int
    overlap_error: float
    masks: int
    mask_error: float
    score_change: float
    score_error: float
    x: float
    y: float
    width: float
    height: float


class HarmTally:
    """Takes one image at a time."""

    def __init__(self, criteria: Criteria):
        self._criteria = criteria
        self._noise = min(_SCORE_NOISE * criteria.tolerance.max_score_delta, 1)
        self._loose = Tolerance(max_shift_px=None, min_iou=MIN_PAIR_IOU, max_score_delta=self._noise)
        self._images: list[_Image] = []
        self._points: list[PointSums] = []
        self._objects: Counter[int | str] = Counter()
        self._lost: defaultdict[int | str, list[int]] = defaultdict(list)

    def add(self, name: str, reference: Detections, converted: Detections) -> tuple[int, float]:
        """Count an image, whose lists are `canonical`. Return a key by which the worst image sorts last."""
        threshold = self._criteria.score_threshold
        is_object, is_detection = reference.scores >= threshold, converted.scores >= threshold
        rows, columns, mask_iou = self._pair(reference, converted)
        same_label = reference.labels[rows] == converted.labels[columns]
        change = converted.scores[columns].astype(np.float64) - reference.scores[rows]
        crosses = is_object[rows] != is_detection[columns]
        is_same_result = ~crosses | (np.abs(change) <= self._noise)

        kept = is_same_result & same_label
        gone = np.setdiff1d(np.flatnonzero(is_object), rows[kept])
        new = np.setdiff1d(np.flatnonzero(is_detection), columns[kept])
        ties = Ties(reference, converted, self._criteria.tolerance, self._criteria.rules)
        lost = [row for row in gone if self._is_confident(reference.scores[row]) and not ties.explain_loss(row)]
        invented = [n for n in new if self._is_confident(converted.scores[n]) and not ties.explain_gain(n)]
        for row, column in self._moved(reference, converted, np.setdiff1d(gone, lost), np.setdiff1d(new, invented)):
            lost.append(row)
            invented.append(column)
        self._count_groups(reference, np.flatnonzero(is_object), gone)

        measured = same_label & (is_object[rows] | is_detection[columns])
        ours, theirs, change = reference.boxes[rows[measured]], converted.boxes[columns[measured]], change[measured]
        iou = box_iou(ours, theirs)
        mask_errors = 1 - mask_iou[measured] if len(mask_iou) else mask_iou
        image = _Image(
            name,
            int(is_object.sum()),
            int(is_detection.sum()),
            int(self._is_confident(reference.scores).sum()),
            int(self._is_confident(converted.scores).sum()),
            len(lost),
            len(np.intersect1d(lost, rows[is_same_result & ~same_label])),
            len(invented),
            len(gone) - len(lost),
            len(new) - len(invented),
            int(np.sign(-change[(crosses & is_same_result)[measured]]).sum()),
            len(iou),
            int(((iou >= _CLOSE_IOU) & (np.abs(change) <= _CLOSE_SCORE)).sum()),
            (1 - iou).sum(),
            len(mask_errors),
            mask_errors.sum(),
            change.sum(),
            np.abs(change).sum(),
            *_relative_errors(ours, theirs).sum(axis=0),
        )
        self._images.append(image)
        points = pair_points(reference, converted, rows[measured], columns[measured])
        sums = sum_points(points, self._criteria.tolerance) if points else PointSums()
        self._points.append(sums)
        return image.lost + image.invented + sums.moved + sums.rescored, image.overlap_error + sums.drift

    def harm(self) -> Harm:
        if not self._images:
            return Harm()
        of = SimpleNamespace(**dict(zip(_Image._fields, map(np.array, zip(*self._images)))))
        # Rounding tips boxes over a cut both ways, so only the surplus one way is harm.
        surplus = of.dropped - of.added
        losses = of.lost + surplus * (surplus.sum() > 0)
        inventions = of.invented - surplus * (surplus.sum() < 0)
        harm = Harm(
            objects=of.objects.sum(),
            images_with_objects=np.count_nonzero(of.objects),
            kept=np.sum(of.objects - of.lost - of.dropped),
            lost=np.sum(losses - of.relabelled),
            relabelled=np.sum(of.relabelled),
            invented=np.sum(inventions),
            at_a_cut=np.sum(of.dropped + of.added),
            faded=np.sum(of.faded),
            close=np.sum(of.close),
            loss=_larger(estimates.share(losses, of.objects), estimates.share(of.lost, of.confident_objects)),
            invention=_larger(
                estimates.share(inventions, of.detections), estimates.share(of.invented, of.confident_detections)
            ),
            overlap_error=estimates.mean(of.overlap_error, of.pairs),
            mask_error=estimates.mean(of.mask_error, of.masks),
            score_error=estimates.mean(of.score_error, of.pairs),
            groups=self._lost_groups(),
            emptied=self._emptied(),
            keypoints=pool_points(self._points),
        )
        if change := estimates.mean(of.score_change, of.pairs):
            harm.score_bias, harm.mean_score_change = estimates.magnitude(change), change.value
        biases = {name: bias for name in _GEOMETRY if (bias := estimates.mean(getattr(of, name), of.pairs))}
        if biases:
            harm.biased = max(biases, key=lambda name: abs(biases[name].value))
            harm.box_bias = estimates.magnitude(biases[harm.biased])
        return harm

    def _pair(self, reference: Detections, converted: Detections) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the indices of the boxes that show the same object, and their masks' IoU if they have masks."""
        partners = pair_detections(reference, converted, self._criteria.score_threshold, self._loose)
        rows = np.flatnonzero(partners != UNPAIRED)
        columns = partners[rows]
        if reference.masks is None or converted.masks is None:
            return rows, columns, np.zeros(0)
        iou = np.array([reference.masks[row].iou(converted.masks[column]) for row, column in zip(rows, columns)])
        overlaps = iou > MIN_PAIR_IOU
        return rows[overlaps], columns[overlaps], iou[overlaps]

    def _moved(
        self, reference: Detections, converted: Detections, dropped: np.ndarray, added: np.ndarray
    ) -> Iterator[tuple[int, int]]:
        """Pair boxes that a cut in score would excuse, though one has the other's class and score in a far place."""
        criteria = self._criteria
        if criteria.rules.max_count in (len(reference), len(converted)):  # At a cut in rank, equal scores are a tie.
            return
        width = min(criteria.tolerance.max_score_delta, _SAME_SCORE)
        labels, scores, is_free = converted.labels[added], converted.scores[added], np.ones(len(added), bool)
        for row in dropped[reference.scores[dropped] > criteria.score_threshold + self._noise]:
            is_alike = (labels == reference.labels[row]) & (np.abs(scores - reference.scores[row]) <= width)
            alike = np.flatnonzero(is_free & is_alike)
            twins = alike[box_iou(reference.boxes[row], converted.boxes[added[alike]]) < _FAR_IOU]
            if len(twins):
                is_free[twins[0]] = False
                yield row, added[twins[0]]

    def _is_confident(self, scores: np.ndarray) -> np.ndarray:
        return scores > max(self._criteria.score_threshold, self._criteria.rules.score_floor) + self._noise

    def _count_groups(self, reference: Detections, objects: np.ndarray, lost: np.ndarray) -> None:
        def groups(rows: np.ndarray) -> Counter[int | str]:
            boxes = reference.boxes[rows].astype(np.float64)
            sides = np.sqrt((boxes[:, 2:] - boxes[:, :2]).clip(0).prod(axis=1))
            return Counter([*reference.labels[rows].tolist(), *(_SIZES[n] for n in np.digitize(sides, _SIZE_EDGES))])

        self._objects += groups(objects)
        for group, count in groups(lost).items():
            self._lost[group].append(count)

    def _lost_groups(self) -> list[LostGroup]:
        everything = sum(image.objects for image in self._images)
        all_lost = sum(sum(self._lost.get(size, ())) for size in _SIZES)
        found = []
        for group, counts in self._lost.items():
            lost, objects = sum(counts), self._objects[group]
            others = (all_lost - lost) / (everything - objects) if everything > objects else 1
            if estimates.binomial_interval(lost, objects)[0] > max(_GROUP_LOSS, others):
                name, label = (group, None) if isinstance(group, str) else (self._class_name(group), group)
                found.append(LostGroup(name=name, label=label, lost=lost, objects=objects, images=len(counts)))
        found.sort(key=lambda group: (-estimates.binomial_interval(group.lost, group.objects)[0], group.name))
        return found[:_MOST_GROUPS]

    def _class_name(self, label: int) -> str:
        names = self._criteria.class_names
        return f'objects of class {label} ({names[label]})' if 0 <= label < len(names) else f'objects of class {label}'

    def _emptied(self) -> list[str]:
        images = [image for image in self._images if image.objects]
        emptied = [image.name for image in images if image.lost and image.lost + image.dropped == image.objects]
        if len(emptied) < 2:
            return []
        rate = sum(image.lost + image.dropped for image in images) / sum(image.objects for image in images)
        expected = sum(rate**image.objects for image in images)
        return sorted(emptied) if pdtrc(len(emptied) - 1, expected) < _BEYOND_CHANCE else []


def _larger(of_all: Estimate | None, of_confident: Estimate | None) -> Estimate | None:
    """Many doubtful boxes must not dilute what happens to the confident ones."""
    return of_confident if of_all and of_confident and of_confident.value > of_all.value else of_all


def _relative_errors(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """Return each pair's error in `_GEOMETRY`, as a share of the reference's width or height."""
    error = theirs.astype(np.float64) - ours
    sizes = np.tile(ours[:, 2:] - ours[:, :2], 2).astype(np.float64)
    errors = np.concatenate([(error[:, :2] + error[:, 2:]) / 2, error[:, 2:] - error[:, :2]], axis=1)
    return np.divide(errors, sizes, out=np.zeros_like(errors), where=sizes > 0).clip(-1, 1)
