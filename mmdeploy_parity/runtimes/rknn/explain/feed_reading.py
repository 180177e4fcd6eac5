"""Recognise, on a few samples, how each array that an application feeds was made."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import islice

import numpy as np
from scipy.optimize import linear_sum_assignment

from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.runtimes.rknn.explain.feed_fit import EXACT, Fit, are_equal, best_fit
from mmdeploy_parity.runtimes.rknn.toolkit.ports import Port

_SAMPLES_TO_FIT = 8
_SAMPLES_TO_READ = 32
# Another resize or a JPEG round trip leaves less of the variance than this. Another picture leaves more.
_RECOGNISED = 0.1
_NEGLIGIBLE = 0.01


class FeedReading:
    """What is fed, beside what the settings need. Each list has an entry for each input.

    Attributes:
        raws: The fed arrays as the runtime reads them, with the right sign.
        rights: What it would have to read for the graph to see the samples.
        mistyped: The type of each input whose bytes are right, but are read with the wrong sign.
        fits: The account of each fed array that can be recognised.
    """

    def __init__(self, ports: Sequence[Port], inputs: Sequence[Arrays], fed: Sequence[Arrays]):
        shapes = [port.shape for port in ports]
        pairs = islice(zip(inputs, fed), _SAMPLES_TO_READ)
        alike = list(islice((pair for pair in pairs if [array.shape for array in pair[0]] == shapes), _SAMPLES_TO_FIT))
        self.rights = [[port.denormalise(row[slot]) for row, _ in alike] for slot, port in enumerate(ports)]
        self.raws = [[port.read(row[slot]) for _, row in alike] for slot, port in enumerate(ports)]
        self.mistyped: dict[int, np.dtype] = {}
        for slot, port in enumerate(ports):
            if self._has_wrong_sign(slot, port):
                self.mistyped[slot] = self.raws[slot][0].dtype
                self.raws[slot] = list(map(with_other_sign, self.raws[slot]))
        self.fits = _assign(ports, self.raws, self.rights)

    def _has_wrong_sign(self, slot: int, port: Port) -> bool:
        if self.raws[slot][0].dtype not in (np.int8, np.uint8) or are_equal(self.raws[slot], self.rights[slot]):
            return False
        readings = self.raws[slot], list(map(with_other_sign, self.raws[slot]))
        as_fed, other = (best_fit(port, raws, slot, self.rights[slot]) for raws in readings)
        return bool(as_fed and other and other.residual < min(_RECOGNISED, as_fed.residual / 2 - EXACT))


def with_other_sign(array: np.ndarray) -> np.ndarray:
    """Read the same bytes as uint8 for int8, or the other way round."""
    return array.astype(np.uint8 if array.dtype == np.int8 else np.int8)


def value_range(arrays: Arrays) -> str:
    return f'{min(float(array.min()) for array in arrays):.5g} to {max(float(array.max()) for array in arrays):.5g}'


def _assign(ports: Sequence[Port], raws: Sequence[Arrays], rights: Sequence[Arrays]) -> dict[int, Fit]:
    """Return, for each position whose array can be recognised, the input that it was meant for and how it was made."""
    table = [[best_fit(port, raw, *source) for source in enumerate(rights)] for port, raw in zip(ports, raws)]
    costs = np.array([[min(fit.residual, 1.0) if fit else 1e6 for fit in row] for row in table])
    order = linear_sum_assignment(costs)[1]
    moved = order != np.arange(len(ports))
    chosen = costs[np.arange(len(ports)), order][moved]
    if (chosen > _RECOGNISED).any() or costs.diagonal()[moved].sum() <= 2 * chosen.sum() + EXACT / 10:
        order = np.arange(len(ports))
    fits = {slot: table[slot][source] for slot, source in enumerate(order)}
    return {slot: fit for slot, fit in fits.items() if fit and fit.residual <= _RECOGNISED}


def is_rescaled(fit: Fit, rights: Arrays) -> bool:
    gain, offset = fit.gain, fit.offset
    if fit.flipped and len(gain) == 3:
        # A caller who normalises BGR with the figures for RGB has made one mistake. Its two halves then cancel.
        gain, offset = gain * gain[::-1], offset * gain[::-1] + offset[::-1]
    # A blurred or noisy copy of the right picture has a slope of its own.
    slack = _NEGLIGIBLE + 2 * math.sqrt(fit.residual)
    return bool(np.abs(gain - 1).max() > slack or np.abs(offset).max() > slack * max(map(np.ptp, rights)))
