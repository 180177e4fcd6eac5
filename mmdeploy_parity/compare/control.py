"""The arithmetic of negative controls. Agreement is evidence only where wrong results would not agree too."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

Arrays = Sequence[np.ndarray]
T = TypeVar('T')

# A model ignores its input if it makes less than this share of the reference's changes.
FOLLOWS = 0.25

_MOST_VALUES = 1 << 12
# Values that vary by a smaller share of their size differ only by fp32's rounding.
_ROUNDING = 3e-7
_NOISY_TRIES = 4


def spread_over(items: Sequence[T], count: int) -> list[T]:
    """Take at most ``count`` items from end to end, since a set is often sorted by class or by time."""
    positions = np.linspace(0, len(items) - 1, min(count, len(items)))
    return [items[position] for position in positions.round().astype(int)]


def mismatched(names: Sequence[str]) -> dict[str, str]:
    """Give each name another of the names, always the same one."""
    order = [names[position] for position in np.random.default_rng(0).permutation(len(names))]
    return dict(zip(order, [*order[1:], *order[:1]]))


def slopes(samples: Iterable[tuple[Arrays, Arrays]]) -> list[float]:
    """Return, for each array that changes from sample to sample, how much of that the second side's makes too.

    That is the slope of a regression, which neither noise nor a constant error lowers.
    """
    groups: defaultdict[tuple, _Regression] = defaultdict(_Regression)
    for reference, converted in samples:
        for position, (ours, theirs) in enumerate(zip(reference, converted)):
            if ours.size and ours.size == theirs.size:
                groups[position, ours.shape].add(np.stack([_thinned(ours), _thinned(theirs)]))
    return [group.slope for group in groups.values() if group.varies]


class _Regression:
    """Running sums of the changes since the first sample, so that a large offset does not swallow the digits."""

    def __init__(self) -> None:
        self.varies = False
        self._count = 0
        self._first = self._sums = np.zeros(0)
        self._products = np.zeros(2)

    def add(self, both: np.ndarray) -> None:
        """Take the reference's values in one row, and the converted model's in another."""
        if not np.isfinite(both).all():
            return
        if not self._count:
            self._first, self._sums = both, np.zeros_like(both)
        changes = both - self._first
        self.varies |= bool((np.abs(changes[0]) > _ROUNDING * np.abs(self._first[0])).any())
        self._count += 1
        self._sums += changes
        self._products += changes @ changes[0]

    @property
    def slope(self) -> float:
        variance, covariance = self._products - self._sums @ self._sums[0] / self._count
        return float(covariance / variance) if variance > 0 else 0.0


def altered(arrays: Arrays) -> Iterator[list[np.ndarray]]:
    """Yield other values in the same shapes and types, the least strange first."""
    yield [np.flip(array).copy() for array in arrays]
    yield [np.zeros_like(array) for array in arrays]
    yield [_mirrored(array) for array in arrays]
    yield [_raised(array) for array in arrays]  # The others leave an array of zeros as it is.
    generator = np.random.default_rng(0)
    for _ in range(_NOISY_TRIES):
        yield [_noise(array, generator) for array in arrays]


def are_identical(first: Arrays, second: Arrays) -> bool:
    return len(first) == len(second) and all(map(np.array_equal, first, second))


def _thinned(array: np.ndarray) -> np.ndarray:
    step = array.size // _MOST_VALUES
    # An odd step does not keep to the same few columns of a map.
    return array.ravel()[:: step | 1].astype(np.float64)


def _mirrored(array: np.ndarray) -> np.ndarray:
    """Make the highest values the lowest."""
    if array.dtype.kind not in 'fiub' or not array.size:
        return array
    values = array.astype(np.float64)
    return np.asarray(values.max() + values.min() - values).astype(array.dtype)


def _raised(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind == 'b':
        return np.asarray(~array)
    return np.asarray(array + 1, array.dtype) if array.dtype.kind in 'fiu' else array


def _noise(array: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Whole numbers may be indices, so they are only shuffled."""
    if array.dtype.kind != 'f':
        return generator.permutation(array.ravel()).reshape(array.shape)
    size = float(np.abs(array).max(initial=1))
    return np.asarray(generator.uniform(-size, size, array.shape)).astype(array.dtype)
