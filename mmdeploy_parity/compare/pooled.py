"""One output's error over all samples together, measured as suits what it holds."""

from __future__ import annotations

from collections import Counter

import numpy as np
from scipy.special import expit

from mmdeploy_parity.results.tensors import Pooled

# Probabilities below this decide nothing.
_ACTIVE = 0.1
# An output with this many labels for each sample is a map, which can have a background.
_MAP_SIZE = 64
# Many different whole numbers that are off by one or two, both ways, are rounded values such as pixels.
_MANY_LEVELS, _MANY_VALUES = 32, 1024
_ZERO = 1e-6


class PooledTally:
    """Running sums. It takes one sample's finite values at a time, as float64.

    Args:
        squashed_by: The operator, ``Sigmoid`` or ``Softmax``, that makes the output a probability.
    """

    def __init__(self, squashed_by: str | None):
        self._squashed_by = squashed_by
        self._error = self._energy = self._active_error = self._active_energy = 0.0
        self._values = self._samples = 0
        self._labels: _LabelTally | None = _LabelTally()
        self._variation = _Variation()
        self._logits = _LogitTally()

    def add(self, ours: np.ndarray, theirs: np.ndarray, *, is_integer: bool) -> None:
        squares = np.square(theirs - ours)
        self._error += squares.sum()
        self._energy += np.square(ours).sum()
        self._values += ours.size
        self._samples += 1
        self._variation.add(ours, theirs)
        if self._squashed_by:
            larger = np.maximum(np.abs(ours), np.abs(theirs))
            self._active_error += squares[larger >= _ACTIVE].sum()
            self._active_energy += np.square(larger[larger >= _ACTIVE]).sum()
        else:
            self._logits.add(ours, theirs)
        if self._labels and not self._labels.add(ours, theirs, is_integer=is_integer):
            self._labels = None

    def pooled(self) -> Pooled | None:
        if not self._samples:
            return None
        if self._labels and not self._squashed_by and (labels := self._labels.pooled(self._samples)):
            return labels
        noise, size = np.sqrt(self._error / self._values), np.sqrt(self._energy / self._values)
        found = Pooled(error=noise / max(size, _ZERO), score_step=self._logits.step)
        if self._labels and self._labels.are_integers:
            found.holds = 'rounded values'
        # A flat softmax has no large value, and its small ones are all there is to compare.
        if self._active_energy or (self._squashed_by == 'Sigmoid' and found.error < 0.5):
            active = np.sqrt(self._active_error / self._active_energy) if self._active_energy else 0
            found = Pooled(holds='probabilities', error=max(active, noise))
            if not self._active_energy:
                return found
        expected, followed = self._variation.sizes()
        if expected > _ZERO * max(size, 1):
            found.variation = expected / size
            found.signal_error, found.following = noise / expected, followed / expected
        return found


class _Variation:
    """How far each side's samples lie from their mean. Only samples of the first one's shape have a mean."""

    def __init__(self) -> None:
        self._first: np.ndarray | None = None
        self._sums: np.ndarray | float = 0.0
        self._squares = np.zeros(2)
        self._samples = 0

    def add(self, ours: np.ndarray, theirs: np.ndarray) -> None:
        both = np.stack([ours, theirs])
        if self._first is None:
            self._first = both
        if both.shape == self._first.shape:
            shifted = (both - self._first).reshape(2, -1)  # Or a large offset would swallow the digits.
            self._sums = self._sums + shifted
            self._squares += np.square(shifted).mean(axis=1)
            self._samples += 1

    def sizes(self) -> tuple[float, float]:
        if self._samples < 2:
            return 0.0, 0.0
        squares = self._squares - np.square(self._sums).mean(axis=1) / self._samples
        ours, theirs = np.sqrt(squares.clip(0) / (self._samples - 1))
        return float(ours), float(theirs)


class _LogitTally:
    """A deep background of logits makes a large norm, beside which the error of the few that matter looks small."""

    def __init__(self) -> None:
        self._values = self._deep = self._undecided = 0
        self._change = 0.0

    def add(self, ours: np.ndarray, theirs: np.ndarray) -> None:
        undecided = np.abs(ours) < 2
        self._values += ours.size
        self._deep += np.count_nonzero(ours < -4)
        self._undecided += np.count_nonzero(undecided)
        self._change += np.abs(expit(theirs[undecided]) - expit(ours[undecided])).sum()

    @property
    def step(self) -> float | None:
        return self._change / self._undecided if self._undecided and self._deep > 0.75 * self._values else None


class _LabelTally:
    def __init__(self) -> None:
        self._expected: Counter[float] = Counter()
        self._agreed: Counter[float] = Counter()
        self.are_integers = False
        self._distance = self._offset = 0.0

    def add(self, ours: np.ndarray, theirs: np.ndarray, *, is_integer: bool) -> bool:
        """Count a sample, and return whether its values can be labels."""
        self.are_integers |= is_integer
        if not is_integer and not all((side == np.rint(side)).all() for side in (ours, theirs)):
            return False
        for counter, labels in ((self._expected, ours), (self._agreed, ours[ours == theirs])):
            counter.update(dict(zip(*(column.tolist() for column in np.unique(labels, return_counts=True)))))
        self._distance += np.abs(theirs - ours).sum()
        self._offset += (theirs - ours).sum()
        return True

    def pooled(self, samples: int) -> Pooled | None:
        labels = sum(self._expected.values())
        changed = labels - sum(self._agreed.values())
        is_near = self._distance <= 2 * changed and abs(self._offset) < 0.9 * changed
        are_rounded = is_near and len(self._expected) >= _MANY_LEVELS and labels >= _MANY_VALUES * samples
        if are_rounded or not (self.are_integers or len(self._expected) > 1):
            return None
        background, count = self._expected.most_common(1)[0]
        is_map = labels >= _MAP_SIZE * samples
        if is_map and 2 * count > labels:
            labels = max(labels - self._agreed[background], _MAP_SIZE * samples)
        return Pooled(holds='labels', error=changed / max(labels, 1), changed=changed, labels=labels, is_map=is_map)
