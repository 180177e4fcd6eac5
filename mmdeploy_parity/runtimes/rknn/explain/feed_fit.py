"""Work out how an array that the application feeds was made from the one that it should feed."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product

import numpy as np

from mmdeploy_parity.runtimes.rknn.toolkit.ports import Port

# For each order that an image's memory can have, the transposition that leads from it to NCHW.
_LAYOUTS = {'NHWC': (0, 3, 1, 2), 'NCHW': (0, 1, 2, 3), 'NWHC': (0, 3, 2, 1), 'NCWH': (0, 1, 3, 2)}
_VALUES_TO_FIT = 20_000
# Rounding to whole pixels leaves about this share of an image's variance.
EXACT = 1e-4


@dataclass(frozen=True, eq=False)
class Fit:
    """One account of a fed array: the right values are ``gain * fed + offset``, once layout and colours are undone.

    Attributes:
        source: The position of the input that the array is meant for.
        layout: The order that its memory really has, if that is not the one in which it is read.
        gain: With ``offset``, one number for each fed channel.
        residual: The share of the right values' variance that this account leaves open.
    """

    source: int
    layout: str | None
    flipped: bool
    gain: np.ndarray
    offset: np.ndarray
    residual: float

    @property
    def faults(self) -> int:
        return bool(self.layout) + self.flipped


def relaid(port: Port, raw: np.ndarray, layout: str | None, shape: Sequence[int]) -> np.ndarray:
    """Return, in the graph's ``shape``, an array whose memory has ``layout`` but was read as ``port`` reads."""
    if layout is None:
        return raw.reshape(shape)
    if len(shape) == 3:
        return raw.reshape(shape[0], shape[2], shape[1]).transpose(0, 2, 1)
    axes = _LAYOUTS[layout]
    return port.feed(raw).reshape([shape[axes.index(axis)] for axis in range(4)]).transpose(axes)


def are_equal(raws: Sequence[np.ndarray], rights: Sequence[np.ndarray]) -> bool:
    return all(map(np.array_equal, raws, rights))


def best_fit(port: Port, raws: Sequence[np.ndarray], source: int, rights: Sequence[np.ndarray]) -> Fit | None:
    """Return the simplest account of what ``port`` is fed, as made from the right values of the input ``source``."""
    if raws[0].size != rights[0].size:
        return None
    if are_equal(raws, rights):
        return next(_fits(port, raws, source, rights))
    fits = sorted(_fits(port, raws, source, rights), key=lambda fit: fit.faults)
    least = min(fit.residual for fit in fits)
    return next(fit for fit in fits if fit.residual <= 2 * least + EXACT / 10)


def _fits(port: Port, raws: Sequence[np.ndarray], source: int, rights: Sequence[np.ndarray]) -> Iterator[Fit]:
    shape = rights[0].shape
    layouts: list[str | None] = [None]
    if len(shape) == len(port.shape) == 4:
        layouts += _LAYOUTS
    elif len(shape) == 3:
        layouts.append('the order with the last two axes swapped')
    right = _by_channel(rights, port)
    for layout, flipped in product(layouts, [False, True] if len(shape) == 4 and shape[1] == 3 else [False]):
        fed = _by_channel([relaid(port, raw, layout, shape) for raw in raws], port)
        gain, offset, residual = _regress(fed, right[::-1] if flipped else right)
        broadcast = (-1, *[1] * (len(shape) - 2))
        yield Fit(source, layout, flipped, gain.reshape(broadcast), offset.reshape(broadcast), residual)


def _by_channel(arrays: Sequence[np.ndarray], port: Port) -> np.ndarray:
    has_channels = arrays[0].ndim == 4 or (arrays[0].ndim > 1 and port.mean.size + port.std.size > 2)
    rows = [
        np.moveaxis(array, 1, 0).reshape(array.shape[1], -1) if has_channels else array.reshape(1, -1)
        for array in arrays
    ]
    picks = _picks(rows[0].shape[1])
    return np.nan_to_num(np.concatenate([row[:, picks] for row in rows], axis=1).astype(np.float64))


@lru_cache(maxsize=8)
def _picks(count: int) -> np.ndarray:
    return np.sort(np.random.default_rng(0).permutation(count)[:_VALUES_TO_FIT])


def _regress(fed: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    x, y = fed - fed.mean(1, keepdims=True), right - right.mean(1, keepdims=True)
    spread = np.square(x).sum(1)
    gain = np.divide((x * y).sum(1), spread, out=np.ones(len(x)), where=spread > 0)
    total = np.square(y).sum()
    # No normalisation turns values upside down, and too few values fit any line.
    if (gain <= 0).any() or not total or x.shape[1] < 4:
        return np.ones(len(x)), np.zeros(len(x)), 0.0 if np.allclose(fed, right) else math.inf
    return gain, right.mean(1) - gain * fed.mean(1), float(np.square(y - gain[:, None] * x).sum() / total)
