"""A fault is one way in which a program departs from the right one."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mmdeploy_parity.programs import wording
from mmdeploy_parity.programs.feed import Feed
from mmdeploy_parity.programs.program import Program

PREPROCESSING, POST_PROCESSING = 'preprocessing', 'post-processing'

_RESIZING = ('fit', 'size', 'rounding', 'crop')
_FILTERING = ('interpolation', 'resizes_floats')
_EXTENT = ('canvas', 'divisor')
_FILLING = ('colour', 'pad_value', 'anchor')
_NORMALISING = ('mean', 'std')


@dataclass(frozen=True, eq=False)
class ProgramFault:
    """A cause, as new values for the fields of a program's feed and of its reading.

    Attributes:
        evidence: What the program does, and what it should do.
    """

    id: str
    evidence: str
    feed: Mapping[str, Any] = field(default_factory=dict)
    reading: Mapping[str, Any] = field(default_factory=dict)

    @property
    def half(self) -> str:
        return PREPROCESSING if self.feed else POST_PROCESSING


def with_faults(program: Program, faults: Iterable[ProgramFault]) -> Program:
    for fault in faults:
        feed, reading = replace(program.feed, **fault.feed), replace(program.reading, **fault.reading)
        program = replace(program, feed=feed, reading=reading)
    return program


def feed_faults(right: Feed, theirs: Feed) -> list[ProgramFault]:
    """Split the difference between two feeds into its causes."""
    faults: list[ProgramFault] = []
    taken: set[str] = set()

    def add(cause_id: str, names: Iterable[str], done: str, due: str) -> None:
        changes = {name: getattr(theirs, name) for name in names if name not in taken}
        changes = {name: value for name, value in changes.items() if value != getattr(right, name)}
        taken.update(changes)
        if changes:
            faults.append(ProgramFault(cause_id, f'Its way is to {done}. The right way is to {due}.', feed=changes))

    add('input_layout', ['reshapes'], 'reshape HWC to CHW', 'transpose it')
    if theirs.rgb != right.rgb:
        # A program that normalises before it swaps has the mean and std in reverse too.
        swaps_last = (theirs.mean, theirs.std) == (right.mean[::-1], right.std[::-1])
        names = ['rgb', *(_NORMALISING if swaps_last else ())]
        add('input_channel_order', names, f'feed {wording.colours(theirs)}', f'feed {wording.colours(right)}')
    add(_normalisation_id(right, theirs), _NORMALISING, wording.normalising(theirs), wording.normalising(right))
    # Another size brings its own canvas, and a letterbox in the place of a stretch brings all of its padding.
    implied: tuple[str, ...] = _EXTENT if (theirs.fit, theirs.size) != (right.fit, right.size) else ()
    if implied and (right.fit == 'stretch' or right.crop):
        implied += _FILLING
    add('app_resize', (*_RESIZING, *implied), wording.resizing(theirs), wording.resizing(right))
    add('app_resize', _FILTERING, f'resize with {wording.filtering(theirs)}', f'use {wording.filtering(right)}')
    add('app_padding', (*_EXTENT, *_FILLING), wording.padding(theirs), wording.padding(right))
    return faults


def _normalisation_id(right: Feed, theirs: Feed) -> str:
    mean, std = np.array(right.mean), np.array(right.std)

    def is_theirs(other_mean: Any, other_std: Any) -> bool:
        return np.allclose(theirs.mean, other_mean, 1e-3, 1e-2) and np.allclose(theirs.std, other_std, 1e-3)

    if is_theirs(mean + mean * std, std * std) or is_theirs(mean, std * 255) or is_theirs(mean * 255, std * 255):
        return 'input_normalized_twice'
    if is_theirs(0, 1) or is_theirs(0, 255) or is_theirs(mean / 255, std / 255):
        return 'input_not_normalized'
    return 'input_mean_std'
