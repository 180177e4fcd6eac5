"""The values that each tensor takes on the calibration data, and the int8 ranges that the toolkit makes of them."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.runtimes.rknn.int8.emulation import Emulation
from mmdeploy_parity.runtimes.rknn.int8.errors import EmulationError
from mmdeploy_parity.runtimes.rknn.int8.layers import Layers
from mmdeploy_parity.runtimes.rknn.toolkit.build import Range

# The toolkit spends no levels where these operators are flat.
_FLAT_BEYOND = {'Sigmoid': (-7.0, math.inf), 'HardSigmoid': (-3.0, 3.0)}
_HARD_SWISH_FLOOR = -3.0


class Extremes(NamedTuple):
    """The lowest and the highest value of each channel."""

    low: np.ndarray
    high: np.ndarray


def by_channel(values: Tensor) -> Tensor:
    """Return a row for each channel of a feature map, and for each slice along axis 1 of any other tensor."""
    return values.transpose(0, 1).reshape(values.shape[1], -1) if values.ndim > 1 else values.reshape(1, -1)


def measure_extremes(emulation: Emulation, samples: Iterable[Arrays]) -> dict[str, Extremes]:
    """Return those of each tensor that is rounded, or that an activation reads."""
    layers = emulation.layers
    found: dict[str, Extremes] = {}
    for sample in samples:
        values = emulation.run(sample)
        for name in {*layers.rounded, *layers.activations} & values.keys():
            rows = by_channel(values[name])
            low, high = rows.amin(1).numpy(), rows.amax(1).numpy()
            if not np.isfinite([low, high]).all():
                raise EmulationError(f'{name} is not finite on the calibration data')
            known = found.get(name, Extremes(low, high))
            found[name] = Extremes(np.minimum(known.low, low), np.maximum(known.high, high))
    return found


def toolkit_ranges(layers: Layers, extremes: dict[str, Extremes]) -> dict[str, Range]:
    """Return the range that the algorithm ``normal`` gives each rounded tensor."""
    ranges = {}
    for name in layers.rounded:
        floor, ceiling = flat_beyond(layers, name)
        low, high = float(extremes[name].low.min(initial=0)), float(extremes[name].high.max(initial=0))
        ranges[name] = max(low, floor), min(high, ceiling)
    return ranges


def flat_beyond(layers: Layers, name: str) -> Range:
    """Return the values beyond which all that reads a tensor gives the same result."""
    readers = layers.graph.consumers.get(name, ())
    if layers.is_only_activated(name) and layers.activations[name].floor == _HARD_SWISH_FLOOR:
        return _HARD_SWISH_FLOOR, math.inf
    if len(readers) == 1 and layers.kind(readers[0]) in _FLAT_BEYOND:
        return _FLAT_BEYOND[layers.kind(readers[0])]
    return -math.inf, math.inf
