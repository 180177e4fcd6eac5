"""Find the image behind each array that a script has fed, and the way in which it was resized.

It compares the green channel by correlation, which neither the colour order nor any mean and std disturbs.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import cv2
import numpy as np

from mmdeploy_parity.compare.control import spread_over
from mmdeploy_parity.programs.feed import INTERPOLATIONS, ROUNDINGS, Feed, Placement, Size
from mmdeploy_parity.programs.model_input import ModelInput, per_channel
from mmdeploy_parity.runtimes.script.observed import Call, Picture

_CALLS_PROBED = 6
_NEIGHBOURS = 4
_CROP_RATIOS = (0.875, 1.0, 0.95, 0.9)
_SKETCH_SIDE, _FINE_SIDE = 32, 128
# The share of an array's variance that a picture leaves open. Another picture leaves far more than the first, another
# filter leaves less than the second at the fine size, and rounding less than the third.
_SAME_PICTURE, _SAME_PLACE, _SAME_FILTER = 0.1, 0.02, 1e-6


class _Memory(NamedTuple):
    """A way to read a fed array, which need not be the one in which the runtime reads it."""

    is_planar: bool
    is_unsigned: bool


class _Resizing(NamedTuple):
    keys: dict[str, Any]
    feed: Feed


@dataclass(frozen=True)
class Origin:
    """Where one input's arrays come from.

    Attributes:
        keys: The resize, in the keys of ``model_input``.
        feed: The same, to the pixel. It leaves the values as they are.
        pictures: The picture of each call that has one.
        is_placed: Whether the pictures are sure to lie in the arrays just where ``feed`` puts them.
    """

    keys: Mapping[str, Any]
    feed: Feed
    pictures: Mapping[Call, Picture]
    is_placed: bool


def find_origin(calls: Sequence[Call], slot: int, shape: Sequence[int], pictures: Sequence[Picture]) -> Origin | None:
    """Return None if no array of this input is recognised. ``shape`` is that of one image in NCHW."""
    return _Search(calls, slot, shape, pictures).run() if pictures else None


class _Search:
    def __init__(self, calls: Sequence[Call], slot: int, shape: Sequence[int], pictures: Sequence[Picture]):
        self._calls, self._slot, self._pictures = calls, slot, pictures
        self._channels, self._size = shape[1], (shape[3], shape[2])
        self._plane = lru_cache(maxsize=4 * _NEIGHBOURS)(self._read_plane)
        self._fed = lru_cache(maxsize=4 * _CALLS_PROBED)(self._read_fed)
        self._picture_sketch = lru_cache(maxsize=None)(self._sketch_picture)
        self._fed_sketch = lru_cache(maxsize=None)(self._sketch_fed)

    def run(self) -> Origin | None:
        probes = spread_over(self._calls, _CALLS_PROBED)
        is_signed = self._calls[0].fed[self._slot].dtype == np.int8
        memories = itertools.starmap(_Memory, itertools.product((False, True), (False, True)[: 1 + is_signed]))
        rough = min(itertools.product(memories, _usual(self._size)), key=lambda way: self._rough_misfit(probes, *way))
        memory, resizing = rough
        pairs = self._pairs(probes, memory, resizing.feed)
        if not pairs:
            return None
        resizing, is_exact = self._refined(pairs, memory)
        keys, feed = dict(resizing.keys), resizing.feed
        if is_exact and any(feed.place_size(one.size).resized != one.size for one in pairs.values()):
            keys['interpolation'] = feed.interpolation
        pairs = self._pairs(self._calls, memory, feed)
        if (grey := self._pad_value(pairs, memory, feed)) is not None:
            keys['pad_value'], feed = grey, replace(feed, colour=per_channel(grey))
        probed = {call: pairs[call] for call in spread_over(list(pairs), _CALLS_PROBED)}
        return (
            Origin(keys, feed, pairs, self._misfit(probed, memory, feed, _FINE_SIDE) < _SAME_PLACE) if pairs else None
        )

    def _rough_misfit(self, probes: Sequence[Call], memory: _Memory, resizing: _Resizing) -> float:
        return sum(min(self._misfits(call, self._near(call), memory, resizing.feed), default=1) for call in probes)

    def _read_before(self, call: Call) -> list[Picture]:
        return [picture for picture in self._pictures if picture.moment <= call.number]

    def _near(self, call: Call) -> list[Picture]:
        """A script feeds what it has just read, or it has read all images first and takes them in turn."""
        read, turn = self._read_before(call), self._calls.index(call)
        return list(dict.fromkeys([*read[turn : turn + 1], *read[:_NEIGHBOURS], *read[-_NEIGHBOURS:]]))

    def _pairs(self, calls: Sequence[Call], memory: _Memory, feed: Feed) -> dict[Call, Picture]:
        pairs = {}
        for call in calls:
            read = self._read_before(call)[::-1]  # Among equals, the latest.
            misfits = self._misfits(call, read, memory, feed)
            if min(misfits, default=1) < _SAME_PICTURE:
                pairs[call] = read[int(np.argmin(misfits))]
        return pairs

    def _misfits(self, call: Call, pictures: Sequence[Picture], memory: _Memory, feed: Feed) -> list[float]:
        places = (feed.place_size(picture.size)._replace(image=(0, 0)) for picture in pictures)
        theirs = (self._fed_sketch(call, memory, place) for place in places)
        return list(map(_misfit, (self._picture_sketch(picture, feed) for picture in pictures), theirs))

    def _refined(self, pairs: Mapping[Call, Picture], memory: _Memory) -> tuple[_Resizing, bool]:
        """Return the resize that fits best at full size, and whether it makes the very arrays."""
        by_places: dict[tuple, _Resizing] = {}
        for resizing in _all(self._size):
            by_places.setdefault(tuple(resizing.feed.place_size(one.size) for one in pairs.values()), resizing)
        best, misfit = self._best(list(by_places.values()), pairs, memory)
        if misfit > _SAME_FILTER:
            filtered = [_Resizing(best.keys, replace(best.feed, interpolation=name)) for name in INTERPOLATIONS]
            best, misfit = self._best(filtered, pairs, memory)
        return best, misfit <= _SAME_FILTER

    def _best(
        self, resizings: Sequence[_Resizing], pairs: Mapping[Call, Picture], memory: _Memory
    ) -> tuple[_Resizing, float]:
        best = resizings[0], np.inf
        for resizing in resizings:
            if best[1] > _SAME_FILTER and (misfit := self._misfit(pairs, memory, resizing.feed)) < best[1]:
                best = resizing, misfit
        return best

    def _misfit(self, pairs: Mapping[Call, Picture], memory: _Memory, feed: Feed, side: int | None = None) -> float:
        misfits = []
        for call, picture in pairs.items():
            parts = self._visible(picture, feed), _part(self._fed(call, memory), feed.place_size(picture.size))
            misfits.append(_misfit(*(_shrunk(part, side) if side else part for part in parts)))
        return float(np.mean(misfits))

    def _pad_value(self, pairs: Mapping[Call, Picture], memory: _Memory, feed: Feed) -> int | None:
        """Return the grey of the bars, on the scale of pixels, if any picture has bars."""
        for call, picture in pairs.items():
            place, fed = feed.place_size(picture.size), self._fed(call, memory)
            if feed.canvas and max(np.subtract(place.tensor, place.resized)) > 2:
                ours, theirs = self._visible(picture, feed), _part(fed, place)
                bar = fed[0, 0] if any(place.offset) else fed[-1, -1]
                grey = ours.mean() + (bar - theirs.mean()) * ours.std() / theirs.std()
                return int(np.rint(grey).clip(0, 255))
        return None

    def _visible(self, picture: Picture, feed: Feed) -> np.ndarray:
        """Return the part of the resized picture that lies in the input."""
        place = feed.place_size(picture.size)
        (left, top), (width, height) = np.maximum(np.negative(place.offset), 0), place.tensor
        return feed.resize(self._plane(picture), place.resized)[top : top + height, left : left + width]

    def _sketch_picture(self, picture: Picture, feed: Feed) -> np.ndarray:
        return _shrunk(self._visible(picture, feed), _SKETCH_SIDE)

    def _sketch_fed(self, call: Call, memory: _Memory, place: Placement) -> np.ndarray:
        return _shrunk(_part(self._fed(call, memory), place), _SKETCH_SIDE)

    def _read_plane(self, picture: Picture) -> np.ndarray:
        pixels = picture.image.read()
        return cv2.cvtColor(pixels, cv2.COLOR_BGR2GRAY) if self._channels == 1 else pixels[..., 1].copy()

    def _read_fed(self, call: Call, memory: _Memory) -> np.ndarray:
        array, (width, height), green = call.fed[self._slot], self._size, self._channels // 2
        array = array.view(np.uint8) if memory.is_unsigned else array
        if memory.is_planar:
            return np.nan_to_num(array.reshape(-1, height, width)[green].astype(np.float32))
        return np.nan_to_num(array.reshape(height, width, -1)[..., green].astype(np.float32))


def _usual(size: Size) -> list[_Resizing]:
    ways: list[dict[str, Any]] = [dict(resize=name) for name in ('stretch', 'letterbox_center', 'letterbox')]
    ways += [dict(resize='center_crop', crop_ratio=ratio) for ratio in _CROP_RATIOS]
    return [_Resizing(keys, ModelInput(**keys).resizing(size)) for keys in ways]


def _all(size: Size) -> Iterator[_Resizing]:
    """Yield the usual ways first, and then the letterboxes that round otherwise or enlarge no image."""
    usual = _usual(size)
    yield from usual
    for keys, feed in (resizing for resizing in usual if resizing.feed.canvas):
        anchors = ('centre', 'centre on centre') if feed.anchor == 'centre' else (feed.anchor,)
        for fit, rounding, anchor in itertools.product(('inside', 'shrink inside'), ROUNDINGS, anchors):
            changes: dict[str, Any] = dict(fit=fit, rounding=rounding, anchor=anchor)
            yield _Resizing(keys, replace(feed, **changes))


def _part(fed: np.ndarray, place: Placement) -> np.ndarray:
    """Return the part of an input that a picture covers."""
    (left, top), (width, height) = np.maximum(place.offset, 0), place.resized
    return fed[top : top + height, left : left + width]


def _shrunk(plane: np.ndarray, side: int) -> np.ndarray:
    return cv2.resize(plane.astype(np.float32), (side, side), interpolation=cv2.INTER_AREA)


def _misfit(ours: np.ndarray, theirs: np.ndarray) -> float:
    x, y = (values.ravel() - values.mean(dtype=np.float64) for values in (ours.astype(float), theirs.astype(float)))
    covariance = float((x * y).sum())
    return 1 - covariance**2 / float((x * x).sum() * (y * y).sum()) if covariance > 0 else 1.0
