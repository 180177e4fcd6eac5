"""The faults in a script's feed, and the feed that it would have with any of them put right."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import cv2
import numpy as np

from mmdeploy_parity.compare.control import spread_over
from mmdeploy_parity.explain.causes.general import InputChannelOrder
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.programs.explain.faults import ProgramFault, feed_faults
from mmdeploy_parity.programs.feed import Feed
from mmdeploy_parity.runtimes.rknn.explain.case import BuildChange
from mmdeploy_parity.runtimes.rknn.explain.feed import edited_feed, feed_changes
from mmdeploy_parity.runtimes.rknn.toolkit.ports import Port
from mmdeploy_parity.runtimes.script.inputs import CALLS_READ, ScriptInputs, pixels_of
from mmdeploy_parity.runtimes.script.observed import Call
from mmdeploy_parity.runtimes.script.origin import Origin

# Letterboxes that round in other ways differ by this many pixels.
_ROUNDING_PX = 1
# What is left when a fitted gain and offset have undone a fault, as a share of the values' range.
_FITTING_ERROR = 1e-3
# The size at which a feed is searched for changes of no known kind, and the share of its contrast that counts as one.
_GLANCE, _UNKNOWN_CHANGE = (8, 8), 0.1


class Wanted(NamedTuple):
    """What an input that takes an image should get. The port has the mean and std that the graph should see applied."""

    port: Port
    is_bgr: bool
    resizing: Feed


class Feeding:
    """A script's feed beside the right one.

    Attributes:
        evidence: By the id of each cause, what the script does and what it should do. ``advice`` may add to that.
        unknown: The inputs whose images it changes in some further way.
    """

    def __init__(self, inputs: ScriptInputs, wanted: Mapping[int, Wanted]):
        self._inputs, self._wanted = inputs, wanted
        self._resize_faults = {
            slot: _resize_faults(wanted[slot].resizing, image.origin) for slot, image in inputs.images.items()
        }
        calls = spread_over(inputs.calls, CALLS_READ)
        own, fed = [self._made_anew(call, None) for call in calls], [call.fed for call in calls]
        changes = feed_changes(inputs.ports, own, fed)
        self._changes = [change for change in changes if change.cause]
        self._resize_ids = {fault.id for faults in self._resize_faults.values() for fault in faults}
        self.evidence = self._describe()
        self.advice = {str(change.id): change.advice for change in self._changes if change.advice}
        undone = own if _replaces_feed(self._changes) else [self._seen(self._edited(row, self._changes)) for row in fed]
        self.unknown = [inputs.ports[slot].name for slot in wanted if _differ_at_a_glance(slot, own, undone)]

    def resizing(self, kept: Collection[str] | None, slot: int | None = None) -> Feed:
        """Return the resize of an input, by default the first image's, if only the ``kept`` causes are left."""
        slot = next(iter(self._inputs.images)) if slot is None else slot
        faults = self._resize_faults[slot]
        left = [fault for fault in faults if kept is None or fault.id in kept]
        if len(left) == len(faults):
            return self._inputs.images[slot].origin.feed
        changes: dict[str, Any] = {name: value for fault in left for name, value in fault.feed.items()}
        return replace(self._wanted[slot].resizing, **changes)

    def fed(self, call: Call, kept: Collection[str]) -> Arrays:
        """Return what the script would feed with only the ``kept`` causes."""
        if set(kept) >= self.evidence.keys():
            return call.fed
        ports, undone = self._inputs.ports, [change for change in self._changes if change.id not in kept]
        made = [port.feed(port.denormalise(array)) for port, array in zip(ports, self._made_anew(call, kept))]
        if len(undone) == len(self._changes) and (self._resize_ids - set(kept) or _replaces_feed(undone)):
            return made
        return list(map(_without_fitting_error, self._edited(call.fed, undone), made))

    def can_keep(self, kept: Collection[str]) -> bool:
        """A fault in the values is known only as a change of the script's own arrays, and so with its own resize."""
        return set(kept) <= self._resize_ids or set(kept) >= self._resize_ids

    def setting_of(self, cause_id: str) -> set[str]:
        """Return the causes that stay while one is tested."""
        return set() if cause_id in self._resize_ids else self._resize_ids

    def _describe(self) -> dict[str, str]:
        evidence = {fault.id: fault.evidence for faults in self._resize_faults.values() for fault in faults}
        evidence.update({str(change.id): change.evidence for change in self._changes})
        if InputChannelOrder.id in evidence:
            fed, due = ('RGB', 'BGR') if next(iter(self._wanted.values())).is_bgr else ('BGR', 'RGB')
            evidence[InputChannelOrder.id] = f'It feeds {fed}, and the model takes {due}.'
        return evidence

    def _seen(self, fed: Arrays) -> list[np.ndarray]:
        return [port.normalise(port.read(array)) for port, array in zip(self._inputs.ports, fed)]

    def _edited(self, fed: Arrays, changes: Sequence[BuildChange]) -> Arrays:
        return edited_feed(self._inputs.ports, changes, fed) if changes else fed

    def _made_anew(self, call: Call, kept: Collection[str] | None) -> Arrays:
        """Return what the graph should see, made from the pictures."""
        seen = self._seen(call.fed)
        for slot, image in self._inputs.images.items():
            port, is_bgr, _ = self._wanted[slot]
            picture, resizing = image.origin.pictures[call], self.resizing(kept, slot)
            seen[slot] = port.normalise(pixels_of(picture, resizing, port.shape[1], bgr=is_bgr))
        return seen


def _differ_at_a_glance(slot: int, due: Sequence[Arrays], seen: Sequence[Arrays]) -> bool:
    """Another filter, noise and a slight blur vanish at a small size. A gamma or an equalised histogram does not."""

    def glance(array: np.ndarray) -> np.ndarray:
        return cv2.resize(array[0].transpose(1, 2, 0).astype(np.float32), _GLANCE, interpolation=cv2.INTER_AREA)

    ours, theirs = (np.array([glance(row[slot]) for row in rows]) for rows in (due, seen))
    return bool(np.sqrt(np.mean(np.square(ours - theirs))) > _UNKNOWN_CHANGE * ours.std())


def _replaces_feed(changes: Collection[BuildChange]) -> bool:
    return any(change.replaces_feed for change in changes)


def _without_fitting_error(edited: np.ndarray, made: np.ndarray) -> np.ndarray:
    return made if np.abs(edited - made).max() <= _FITTING_ERROR * np.ptp(made) else edited


def _resize_faults(right: Feed, origin: Origin) -> list[ProgramFault]:
    """Return the differences that show in these pictures, and are more than another rounding."""
    theirs, sizes = origin.feed, {picture.size for picture in origin.pictures.values()}
    enlarging = replace(theirs, fit='inside') if theirs.fit == 'shrink inside' else theirs
    places = [(right.place_size(size), enlarging.place_size(size)) for size in sizes]

    def differ(field: str) -> bool:
        return any(np.abs(np.subtract(*(getattr(one, field) for one in pair))).max() > _ROUNDING_PX for pair in places)

    changes: dict[str, Any] = dict(interpolation=origin.keys.get('interpolation', right.interpolation))
    if differ('resized'):
        changes.update(
            fit=theirs.fit, size=theirs.size, rounding=theirs.rounding, crop=theirs.crop, canvas=theirs.canvas
        )
    if differ('offset') and theirs.canvas:
        changes.update(anchor=theirs.anchor)
    if 'pad_value' in origin.keys:
        changes.update(colour=theirs.colour, pad_value=None)
    return feed_faults(right, replace(right, **changes))
