"""Which axis of a batch of maps holds the channels. Read the wrong way, a broken model can agree."""

from __future__ import annotations

import numpy as np

from mmdeploy_parity.compare.measures.base import AmbiguousError, View

# An axis at one end holds the channels if both others are this many times as long, and it is no longer than this.
_SHORTER, _FEW_CHANNELS = 3, 32


def channels_first(maps: np.ndarray, view: View) -> np.ndarray:
    """Return four axes as ``(batch, channels, height, width)``, or raise `AmbiguousError`."""
    first, middle, last = maps.shape[1:]
    sizes = [size for size in (view.input, view.image) if size]
    # Each is a sign that the channels come first, and one that they come last. The surest lead.
    signs = [
        (first == 1, last == 1 and first > 1),
        ((middle, last) in sizes, (first, middle) in sizes),
        (_has_proportions(middle, last, sizes), _has_proportions(first, middle, sizes)),
        (_is_short(first, middle, last), _is_short(last, first, middle)),
        (middle == last != first, first == middle > last),
    ]
    for is_first, is_last in signs:
        if is_first != is_last:
            return maps if is_first else maps.transpose(0, 3, 1, 2)
    raise AmbiguousError(f'in the shape {list(maps.shape[1:])} the channels may come first or last')


def _has_proportions(rows: int, columns: int, sizes: list[tuple[int, int]]) -> bool:
    """A map has the proportions of the input, whatever its stride, give or take a cell."""
    return any(abs(rows * width - columns * height) <= max(height, width) for height, width in sizes)


def _is_short(length: int, *others: int) -> bool:
    return length <= _FEW_CHANNELS and _SHORTER * length <= min(others)
