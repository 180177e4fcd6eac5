"""Segmentation: the mean IoU over the classes, without a background that fills most of the picture."""

from __future__ import annotations

import base64
import io
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from mmdeploy_parity.compare import estimates
from mmdeploy_parity.compare.measures.base import (
    AmbiguousError,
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
from mmdeploy_parity.compare.measures.layout import channels_first
from mmdeploy_parity.compare.raw import Arrays
from mmdeploy_parity.compare.weighing import TENTH
from mmdeploy_parity.results.detections import SampleResult
from mmdeploy_parity.results.tasks import TaskSummary

ONE_CLASS = 'Both models give every pixel the same class. Use images that show what they know.'

# A class with a smaller share of the foreground is too noisy for the mean. It must still not vanish.
_RARE = 0.01
_VANISHED_PIXELS, _VANISHED_IMAGES = 256, 3
_OVERLAY_SIDE = 320
# RGBA for a pixel: background on both sides, the same class, lost by the converted model, and changed by it.
_OVERLAY_COLOURS = np.array([(0, 0, 0, 0), (255, 255, 255, 70), (41, 182, 255, 230), (255, 176, 0, 230)], np.uint8)


class SegmentationComparator(TaskComparator):
    """A result is ``(batch, classes, height, width)`` scores or one channel of labels, and the picture's place.

    That is `View.filled`, and then `View.start`, which older stored runs lack.
    """

    kind = 'segmentation'
    parts = 2
    result_noun = 'pixel'
    accepts = 'a map of labels, such as the argmax over the classes, or a map of float scores for each class'
    loss_phrase = 'The masks have a mean IoU of {agreement:.3f} and so lose a part'
    agreement_phrase = 'the masks have a mean IoU of {agreement:.3f}'

    @classmethod
    def read_outputs(cls, outputs: Arrays, view: View) -> tuple[Arrays, Sequence[int]]:
        position = first_fitting(outputs, lambda output: 2 <= output.ndim <= 4 and np.squeeze(output).ndim >= 2)
        return [_as_batch(outputs[position], view), np.array([*view.filled, *view.start])], [position]

    @classmethod
    def read_decoded(cls, decoded: Any, view: View) -> Arrays:
        result = numbers(decoded)
        if not 2 <= result.ndim <= 4:
            raise ValueError(f'it has the shape {list(result.shape)}')
        if result.ndim == 3 and _may_be_label_maps(result):
            raise AmbiguousError(f'whole numbers in the shape {list(result.shape)} may be labels, colours or scores')
        result = _as_batch(result[None] if result.ndim == 3 else result, view)
        return [result, np.array((1.0, 1.0) if result.shape[2:] == view.image else [*view.filled, *view.start])]

    def measure(self, pairs: Pairs, summary: TaskSummary) -> dict[str, Tally]:
        are_labels = all(_are_labels(ours[0]) for ours, _ in pairs.values())
        bounded = all(are_probabilities(ours[0]) for ours, _ in pairs.values())
        both, either, expected, tallies = [], [], Counter[int](), {}
        for name, (ours, theirs) in pairs.items():
            truth, found, tied = self._labels(ours[0], theirs[0], are_labels=are_labels, bounded=bounded)
            same, of_truth = count_labels(truth[truth == found]), count_labels(truth)
            both.append(same)
            either.append(of_truth + count_labels(found) - same)
            expected += of_truth
            tallies[name] = Tally(truth.size, truth.size - sum(same.values()), tied)
        unions: Counter[int] = sum(either, Counter())
        commonest, pixels = expected.most_common(1)[0]
        if 2 * pixels > sum(expected.values()):
            del unions[commonest]
        if not unions:
            summary.unmeasurable = ONE_CLASS
            return tallies
        classes = [label for label, union in unions.items() if union >= _RARE * sum(unions.values())] or list(unions)
        rows = [[counts[label] for counts in image for label in classes] for image in zip(both, either)]
        summary.loss = estimates.resampled(np.array([row for row in rows if any(row)]), _lost_iou)
        summary.figures['share of the pixels that agree'] = sum(map(sum, map(Counter.values, both))) / sum(
            expected.values()
        )
        summary.faults += _vanished(both, either, expected)
        return tallies

    def illustrate(self, shown: SampleResult, ours: Arrays, theirs: Arrays) -> None:
        kinds = dict(are_labels=_are_labels(ours[0]), bounded=are_probabilities(ours[0]))
        truth, found, _ = self._labels(ours[0], theirs[0], **kinds)
        row = (truth != found).sum(axis=(1, 2)).argmax()
        height, width = np.ceil(ours[1][:2] * truth.shape[1:]).astype(int)
        top, left = np.rint(ours[1][2:] * truth.shape[1:]).astype(int) if len(ours[1]) > 2 else (0, 0)
        truth, found = (
            labels[row, max(top, 0) : top + height, max(left, 0) : left + width] for labels in (truth, found)
        )
        shown.caption = f'{np.count_nonzero(truth != found):,} of {truth.size:,} pixels differ'
        background = 0 if (truth == 0).any() else count_labels(truth).most_common(1)[0][0]
        marks = np.where(truth == found, truth != background, np.where(found == background, 2, 3))
        overlay, png = Image.fromarray(_OVERLAY_COLOURS[marks]), io.BytesIO()
        left, top = min(left, 0), min(top, 0)  # What a crop has cut off stays clear.
        overlay = overlay.crop((left, top, left + width, top + height))
        overlay.thumbnail((_OVERLAY_SIDE, _OVERLAY_SIDE), Image.Resampling.NEAREST)
        overlay.save(png, 'PNG')
        shown.overlay = base64.b64encode(png.getvalue()).decode()
        shown.width, shown.height = shown.width or int(width), shown.height or int(height)

    def _labels(
        self, ours: np.ndarray, theirs: np.ndarray, *, are_labels: bool, bounded: bool
    ) -> tuple[np.ndarray, np.ndarray, int]:
        """Return both label maps, and the number of ties. At those, the converted map gets the reference's label."""
        if are_labels:
            return np.rint(ours[:, 0]).astype(np.int64), np.rint(theirs[:, 0]).astype(np.int64), 0
        if ours.shape[1] == 1:
            ours, theirs = (against_zero(scores, 1, of_probabilities=bounded) for scores in (ours, theirs))
        truth, found = ours.argmax(axis=1), theirs.argmax(axis=1)
        tied = truth != found
        expected, given = (np.moveaxis(scores, 1, -1)[tied] for scores in (ours, theirs))
        tied[tied.copy()] = self.is_tie(expected, given, self.tie_width([ours]), are_probabilities=bounded)
        foreground = truth.size - count_labels(truth).most_common(1)[0][1]
        if tied.sum() > max(TENTH * foreground, 1):  # Ties lie along edges. A whole region of them is a loss.
            return truth, found, 0
        return truth, np.where(tied, truth, found), int(tied.sum())


def _as_batch(output: np.ndarray, view: View) -> np.ndarray:
    return output.reshape(-1, 1, *output.shape[-2:]) if output.ndim < 4 else channels_first(output, view)


def _may_be_label_maps(result: np.ndarray) -> bool:
    """Whether taking the best of several channels could hide what each holds. It does not where they are one-hot."""
    if result.dtype.kind == 'f' or 1 in (result.shape[0], result.shape[2]):
        return False
    is_binary = result.min() >= 0 and result.max() <= 1
    return not (is_binary and any((result.sum(axis) == 1).all() for axis in (0, 2)))


def _are_labels(result: np.ndarray) -> bool:
    return result.shape[1] == 1 and is_whole(result)


def count_labels(labels: np.ndarray) -> Counter[int]:
    if labels.size and labels.min() >= 0 and labels.max() < labels.size:  # Counting is much faster than sorting.
        return +Counter(dict(enumerate(np.bincount(labels.ravel()).tolist())))
    return Counter(dict(zip(*(column.tolist() for column in np.unique(labels, return_counts=True)))))


def _lost_iou(sums: np.ndarray) -> np.ndarray:
    both, either = np.split(sums, 2, axis=1)
    return 1 - (both / np.maximum(either, 1)).sum(axis=1) / np.maximum((either > 0).sum(axis=1), 1)


def _vanished(both: Sequence[Counter[int]], either: Sequence[Counter[int]], expected: Counter[int]) -> list[str]:
    kept: Counter[int] = sum(both, Counter())
    sentences = []
    for label, pixels in expected.most_common():
        images = sum(counts[label] > 0 for counts in either)
        if kept[label] < TENTH * pixels and pixels >= _VANISHED_PIXELS and images >= min(_VANISHED_IMAGES, len(both)):
            sentences.append(f'Class {label} is lost: {kept[label]:,} of its {pixels:,} pixels are left.')
    return sentences[:3]
