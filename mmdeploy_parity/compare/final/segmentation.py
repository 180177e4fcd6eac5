"""Label maps of the original image's size. They are kept as runs, since a set of them would not fit in memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

import numpy as np

from mmdeploy_parity.compare.final.base import FinalComparator
from mmdeploy_parity.compare.measures.base import Pairs, Tally
from mmdeploy_parity.compare.measures.segmentation import ONE_CLASS, SegmentationComparator, count_labels
from mmdeploy_parity.compare.raw import Arrays
from mmdeploy_parity.results.tasks import TaskSummary

# Rounding can turn a cell whose two best classes tie, and a resize makes several pixels of that.
_ROUNDED_PIXELS = 8
_DIFFERING = 'share of the pixels that differ'


def stored_labels(labels: np.ndarray) -> Arrays:
    """Return the prediction for a map of labels."""
    flat = labels.ravel()
    starts = np.flatnonzero(np.r_[True, flat[1:] != flat[:-1]])
    return [flat[starts].astype(np.int32), np.diff(starts, append=flat.size).astype(np.int32), np.array(labels.shape)]


def label_map(stored: Arrays) -> np.ndarray:
    values, lengths, shape = stored
    return np.repeat(values, lengths).reshape(shape)


class FinalSegmentation(FinalComparator, SegmentationComparator):
    limits = SegmentationComparator.limits | {'min_mask_iou'}
    sample_noun = 'image'
    result_noun = 'label maps'
    strict_limits = 'an IoU of {min_mask_iou:g} outside the largest class'

    def expand(self, stored: Arrays, other: Arrays) -> Arrays:
        return [label_map(stored)[None, None], np.ones(2)]

    def tally(self, ours: Arrays, theirs: Arrays) -> Tally:
        is_same = ours[0] == theirs[0]
        differing = is_same.size - np.count_nonzero(is_same)
        # A background that fills the image would hide the loss of a small object.
        union = is_same.size - max(count_labels(ours[0][is_same]).values(), default=0)
        allowed = max(_ROUNDED_PIXELS, (1 - self.criteria.tolerance.min_mask_iou) * union)
        return Tally(1, int(differing > allowed), drift=differing / is_same.size)

    def describe_extent(self, figures: Mapping[str, float]) -> str:
        return f'in {100 * figures[_DIFFERING]:.3g}% of all pixels'

    def add_figures(self, pairs: Pairs, summary: TaskSummary) -> None:
        both, total = Counter[int](), Counter[int]()
        for ours, theirs in pairs.values():
            both += count_labels(ours[0][ours[0] == theirs[0]])
            total += count_labels(ours[0]) + count_labels(theirs[0])
        for label in sorted(total):
            summary.by_class[self.class_name(label)] = both[label] / (total[label] - both[label])
        if len(total) == 1:
            summary.unmeasurable = ONE_CLASS
        if self.is_strict:
            summary.figures[_DIFFERING] = 1 - 2 * sum(both.values()) / sum(total.values())
            summary.figures['mean IoU'] = float(np.mean(list(summary.by_class.values())))
