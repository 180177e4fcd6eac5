"""Trials on a user's own script around a zoo detector, with no fault, one, or two."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.score.detectors import exported, some_images
from benchmarks.score.trial import Trial
from tests.programs.apps import CAUSES, causes_of, write_app
from tests.zoo import Case, Outcome

_FAMILIES = ('yolox', 'retinanet', 'yolov3')
# The others need a second fault to show, or are what some heads do themselves.
_FAULTS = sorted(CAUSES.keys() - {'offset', 'factor', 'clip'})
_PAIRS = 8


def _check(family: str, faults: Sequence[str], images: list[Path], folder: Path) -> Outcome:
    app = write_app(folder, exported(family), family, faults)
    return Case.of(family).check([exported(family)], folder / 'report', '--app', f'{app}:detect', images=images)


def trials(rng: np.random.Generator) -> Iterator[Trial]:
    for family in _FAMILIES:
        yield Trial('healthy application', partial(_check, family, [], some_images(rng)))
    # One fault from each half, since two in one half can amount to a third.
    before, after = ['colours', 'stretch', 'size', 'nearest', 'centred'], ['xywh', 'label', 'threshold', 'whole']
    pairs = [[str(rng.choice(before)), str(rng.choice(after))] for _ in range(_PAIRS)]
    for faults in [*([fault] for fault in _FAULTS), ['centred', 'offset'], *pairs]:
        family = str(rng.choice(_FAMILIES))
        planted = dict.fromkeys(causes_of(family, faults), 'processing')
        # The export's own clipping shows where a program does not undo it.
        yield Trial(
            'a fault in a program', partial(_check, family, faults, some_images(rng)), planted, {'clip_to_padded'}
        )
