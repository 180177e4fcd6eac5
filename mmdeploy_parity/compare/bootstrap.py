"""A paired bootstrap of the difference in mAP, on the matches that COCO's evaluator has made."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

RESAMPLES = 1000
_RECALLS = np.linspace(0, 1, 101)
_CELLS_AT_ONCE = 1 << 21


class ClassMatches(NamedTuple):
    """One class's detections, by falling score.

    Attributes:
        images: The position of each detection's image.
        hits: For each IoU threshold, whether each detection found an object.
        ignored: Likewise, whether it counts neither way, as on a crowd.
        objects: How many objects each image holds.
    """

    images: np.ndarray
    hits: np.ndarray
    ignored: np.ndarray
    objects: np.ndarray


def weighted_map(classes: Sequence[ClassMatches], weights: np.ndarray) -> np.ndarray:
    """Return COCO's mAP for each row of ``weights``, which says how often each image is drawn."""
    total, present = np.zeros((2, len(weights)))
    for matches in classes:
        objects = weights @ matches.objects.astype(np.float64)
        drawn = weights[:, matches.images]
        seen = np.cumsum(drawn, axis=1)
        for hits, ignored in zip(matches.hits, matches.ignored):
            # Only a hit can raise precision or recall, so the curve is needed only there.
            hit, skipped = np.flatnonzero(hits & ~ignored), np.flatnonzero(ignored)
            found = np.cumsum(drawn[:, hit], axis=1)
            not_counted = np.pad(np.cumsum(drawn[:, skipped], axis=1), ((0, 0), (1, 0)))[
                :, np.searchsorted(skipped, hit)
            ]
            precision = found / np.maximum(seen[:, hit] - not_counted, 1)
            envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
            reached = np.searchsorted(_RECALLS, found / np.maximum(objects, 1)[:, None], side='right')
            total += (envelope * np.diff(reached, axis=1, prepend=0)).sum(axis=1) / len(_RECALLS) / len(matches.hits)
        present += objects > 0
    return total / np.maximum(present, 1)


def drop_interval(first: Sequence[ClassMatches], second: Sequence[ClassMatches]) -> tuple[float, float] | None:
    """Return the 95% interval of the first model's mAP less the second's. Both see the same draws of images."""
    images = len(first[0].objects)
    if images < 2:
        return None
    if all(np.array_equal(ours, theirs) for pair in zip(first, second) for ours, theirs in zip(*pair)):
        return 0.0, 0.0
    widest = max(images, *(len(matches.images) for matches in (*first, *second)))
    rows, generator = max(1, _CELLS_AT_ONCE // widest), np.random.default_rng(0)
    drops = []
    for start in range(0, RESAMPLES, rows):
        weights = generator.multinomial(images, np.full(images, 1 / images), min(rows, RESAMPLES - start))
        drops.append(weighted_map(first, weights) - weighted_map(second, weights))
    low, high = np.percentile(np.concatenate(drops), [2.5, 97.5])
    return float(low), float(high)
