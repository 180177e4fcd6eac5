"""Compare a tensor slice by slice, since its large values can hide the loss of all its small ones."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

# A slice with fewer values is too noisy to be judged alone. It still counts within its group.
_MIN_VALUES = 16
# The absolute floor: a slice that is near zero is measured against values of at most this size.
_FLOOR = 1.0


def range_groups(peaks: np.ndarray, *, few_values: bool = False) -> tuple[list[np.ndarray], np.ndarray]:
    """Sort slices, by their largest magnitudes, into groups of like range and a rest that is near zero.

    Scores beside pixel coordinates are a group of their own. A channel that is almost dead, or a class that is almost
    absent, is not: its relative error means nothing.
    """
    order = np.argsort(-peaks, kind='stable')
    ranked = peaks[order]
    gaps = ranked[:-1] / np.maximum(ranked[1:], np.finfo(np.float32).tiny)
    starts = np.flatnonzero(gaps >= (64 if few_values else 16)) + 1
    groups = np.split(order, starts)
    for number, start in enumerate(starts, 1):
        if ranked[start] < (2e-3 if ranked[start - 1] >= 1000 * ranked[start] else 5e-2):
            return groups[:number], order[start:]
    return groups, order[:0]


class AxisErrors:
    """Running sums for the slices along one axis of an output."""

    def __init__(self, axis: int, length: int):
        self._axis = axis
        self._error, self._energy, self._peak = np.zeros((3, length))
        self._values = self._samples = 0

    def add(self, reference: np.ndarray, difference: np.ndarray) -> None:
        others = tuple(axis for axis in range(reference.ndim) if axis != self._axis)
        self._error += np.square(difference).sum(others)
        self._energy += np.square(reference).sum(others)
        self._peak = np.maximum(self._peak, np.abs(reference).max(others))
        self._values += reference.size // len(self._peak)
        self._samples += 1

    def worst(self, floor: float) -> Iterator[tuple[float, str]]:
        """Yield the relative L2 error and the index of each group of like range, and of its worst slice."""
        error, energy = self._error / self._values, self._energy / self._values
        few_values = self._values < _MIN_VALUES * self._samples
        groups, near_zero = range_groups(self._peak, few_values=few_values)
        scales = [max(energy[group].mean(), floor**2) for group in groups]
        if len(groups) > 1:
            for group, scale in zip(groups, scales):
                yield float(np.sqrt(error[group].mean() / scale)), self._index(group)
        if few_values:
            return
        for group, scale in zip([*groups, near_zero], [*scales, min(scales[-1], _FLOOR**2)]):
            if len(group):
                # A weak slice carries the rounding noise of its group, so the group's size is its floor.
                errors = np.sqrt(error[group] / (energy[group] + scale))
                yield float(errors.max()), self._index(group[[errors.argmax()]])

    def _index(self, members: np.ndarray) -> str:
        members = np.sort(members)
        if len(members) == 1:
            index = str(members[0])
        elif members[-1] - members[0] + 1 == len(members):
            index = f'{members[0]}:{members[-1] + 1}'
        else:
            index = f'[{", ".join(map(str, members[:4]))}{", ..." if len(members) > 4 else ""}]'
        return f'[{":, " * self._axis}{index}]'
