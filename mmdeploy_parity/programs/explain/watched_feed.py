"""Work out how a program made the tensors that it was seen to feed."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from mmdeploy_parity.explain.causes.padding import MARK
from mmdeploy_parity.explain.progress import Progress
from mmdeploy_parity.programs.feed import INTERPOLATIONS, ROUNDINGS, Feed, Size

_ANCHORS = ('top left', 'centre', 'centre on centre', 'bottom right')
# In levels of an 8-bit pixel: far more than float32 rounding, and far less than another filter.
_SAME_PIXEL = 0.05
_NEGLIGIBLE = 1e-9


class FeedFit(NamedTuple):
    """The nearest feed.

    Attributes:
        misfit: The share of the tensors' variance that it leaves.
        is_exact: Whether it makes the very tensors.
    """

    feed: Feed
    misfit: float
    is_exact: bool


def fit_feed(right: Feed, images: Sequence[np.ndarray], tensors: Sequence[np.ndarray], progress: Progress) -> FeedFit:
    """Return the feed, as near to the right one as can be, that best makes these NCHW tensors of these images."""

    def is_exact(feed: Feed) -> bool:
        return all(_is_same(feed, feed.tensor(image), tensor) for image, tensor in zip(images, tensors))

    if is_exact(right):
        return FeedFit(right, 0, True)
    fits = [FeedFit(right, 1, False)]
    for reshapes in (False, True):
        seen = [one.reshape(*one.shape[2:], 3) if reshapes else one[0].transpose(1, 2, 0) for one in tensors]
        for feed, misfit in _Fitter(replace(right, reshapes=reshapes), images, seen, progress).fits():
            if is_exact(feed):
                return FeedFit(feed, misfit, True)
            fits.append(FeedFit(feed, misfit, False))
    return min(fits, key=lambda fit: fit.misfit)


def _is_same(feed: Feed, ours: np.ndarray, theirs: np.ndarray) -> bool:
    if ours.shape != theirs.shape or not np.allclose(ours, theirs, 1e-5, _SAME_PIXEL / max(feed.std)):
        return False
    if feed.colour and feed.colour[0] % 1 == MARK:  # A repaired graph knows a letterbox's bars by that fraction.
        is_bar = ours == feed.normalise(feed.colour)[:, None, None]
        return bool((np.abs(theirs - ours)[is_bar] <= MARK / 4 / min(feed.std)).all())
    # A repaired graph knows its padding by the very value, which can be as near to 0 as -1e-12.
    marker = np.float32(feed.pad_value or 0)
    return not marker or bool((theirs[ours == marker] == marker).all())


class _Fitter:
    """Finds the geometry by correlation, which no mean or std disturbs, and then reads the values off."""

    def __init__(self, right: Feed, images: Sequence[np.ndarray], seen: Sequence[np.ndarray], progress: Progress):
        self._right = right
        self._images = images
        self._seen = seen
        self._shapes = [(one.shape[1], one.shape[0]) for one in seen]
        self._progress = progress

    def fits(self) -> Iterator[tuple[Feed, float]]:
        placed: dict[tuple, Feed] = {}
        for feed in self._geometries():
            places = [feed.place(image) for image in self._images]
            if [place.tensor for place in places] == self._shapes:
                placed.setdefault(tuple((place.resized, place.offset) for place in places), feed)
        if not placed:
            return
        geometry, _ = self._best([replace(feed, rgb=rgb) for feed in placed.values() for rgb in self._orders])
        filters = [replace(geometry, interpolation=name, resizes_floats=False) for name in INTERPOLATIONS]
        feed, misfit = self._best([geometry, *filters, replace(geometry, resizes_floats=True)])
        for filled in self._fillings(self._normalised(feed)):
            yield filled, misfit

    @property
    def _orders(self) -> tuple[bool, bool]:
        return self._right.rgb, not self._right.rgb

    def _geometries(self) -> Iterator[Feed]:
        """Yield the likelier ones first, since the first that gives a placement stands for all that do."""
        right, tensor = self._right, _largest(self._shapes)
        contents = list(map(_content_size, self._seen))
        edges = _largest([(max(size), min(size)) for size in contents])
        resizings = [(right.fit, right.size), ('stretch', tensor), ('inside', tensor), ('edges', tensor)]
        resizings += [
            (fit, right.size) for fit in ('stretch', 'inside', 'shrink inside', 'none') if right.fit != 'none'
        ]
        resizings += [('edges', edges), ('inside', _largest(contents)), ('stretch', contents[0])]
        extents: list[tuple[Any, int]] = [(right.canvas, right.divisor), (tensor, 1), ('square', right.divisor)]
        extents += [(None, divisor) for divisor in (1, 32, 64, 16, 128)]
        for (fit, size), rounding, (canvas, divisor), anchor in itertools.product(
            resizings, dict.fromkeys((right.rounding, *ROUNDINGS)), extents, (right.anchor, *_ANCHORS)
        ):
            changes: dict[str, Any] = dict(fit=fit, size=size, rounding=rounding, anchor=anchor)
            yield replace(right, canvas=canvas, divisor=divisor, **changes)

    def _best(self, feeds: Sequence[Feed]) -> tuple[Feed, float]:
        misfits = [self._regress(feed)[2] for feed in feeds]
        return next(pair for pair in zip(feeds, misfits) if pair[1] <= min(misfits) + _NEGLIGIBLE)

    def _regress(self, feed: Feed) -> tuple[np.ndarray, np.ndarray, float]:
        """Return the mean and the std that best turn the resized images into what was seen, and the misfit."""
        self._progress.check_time()
        ours, theirs = [], []
        for image, seen in zip(self._images, self._seen):
            place = feed.place(image)
            (left, top), (width, height) = place.offset, place.resized
            step = max(width // 128, 1)
            ours.append(feed.resize(image, place.resized)[::step, ::step].reshape(-1, 3))
            theirs.append(seen[top : top + height : step, left : left + width : step].reshape(-1, 3))
        pixels, values = (np.concatenate(side).astype(np.float64) for side in (ours, theirs))
        pixels = pixels[:, ::-1] if feed.rgb else pixels
        covariance = ((pixels - pixels.mean(axis=0)) * (values - values.mean(axis=0))).mean(axis=0)
        if not (covariance > 0).all():
            return np.array(feed.mean), np.array(feed.std), 1.0
        std = pixels.var(axis=0) / covariance
        misfit = 1 - covariance / std / values.var(axis=0)
        return pixels.mean(axis=0) - values.mean(axis=0) * std, std, float(misfit.mean())

    def _normalised(self, feed: Feed) -> Feed:
        mean, std, _ = self._regress(feed)
        for known in (feed, replace(feed, mean=feed.mean[::-1], std=feed.std[::-1])):
            if np.allclose(mean, known.mean, 0, 1e-2) and np.allclose(std, known.std, 1e-4, 0):
                return known
        rounded = tuple(float(f'{value:.6g}') for value in std)
        return replace(feed, mean=tuple((np.round(mean, 3) + 0).tolist()), std=rounded)

    def _fillings(self, feed: Feed) -> Iterator[Feed]:
        yield feed
        for image, seen in zip(self._images, self._seen):
            place = feed.place(image)
            if place.resized != place.tensor:
                value = seen[0, 0] if any(place.offset) else seen[-1, -1]
                colour = value * feed.std + feed.mean
                colour = np.round(colour[::-1] if feed.rgb else colour, 2) + 0
                yield replace(feed, colour=tuple(np.rint(colour).tolist()), pad_value=None)
                yield replace(feed, colour=None, pad_value=float(value[0]))
                yield replace(feed, colour=tuple(colour.tolist()), pad_value=None)
                return


def _largest(sizes: Sequence[Size]) -> Size:
    return max(size[0] for size in sizes), max(size[1] for size in sizes)


def _content_size(seen: np.ndarray) -> Size:
    """Return the size of what is left without a border in the colour of a corner."""
    sizes = []
    for corner in (seen[-1, -1], seen[0, 0]):
        differs = (seen != corner).any(axis=2)
        spans = [np.flatnonzero(differs.any(axis=axis)) for axis in (0, 1)]
        width, height = (int(np.ptp(span)) + 1 if len(span) else 1 for span in spans)
        sizes.append((width, height))
    return min(sizes, key=np.prod)
