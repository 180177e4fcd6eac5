"""What a program around a plain detector is free to choose, since no config says otherwise.

The YOLO projects themselves differ in these, so the reference takes over the program's choices before it is judged.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mmdeploy_parity.compare.boxes import box_iou
from mmdeploy_parity.detections import Detections
from mmdeploy_parity.programs.explain.case import ProgramCase, Samples
from mmdeploy_parity.programs.feed import ROUNDINGS
from mmdeploy_parity.programs.program import Program

USUAL_NMS_IOUS = (0.4, 0.45, 0.5, 0.6, 0.65, 0.7)
# Each takes boxes back to the image, and they differ by less than a pixel of the model's input.
WAYS_BACK = [dict(factor=factor, offset=offset) for factor in ('resized', 'ratio') for offset in ('own', 'exact half')]

_CLIPS = ('image', None, 'last pixel')
_DIFFERING_SAMPLES = 6
# Corners that were rounded to whole pixels move the IoU of two boxes by about this much.
_IOU_SLACK = 0.02


def ways_back(program: Program) -> list[dict[str, str]]:
    return [way for way in WAYS_BACK if way['offset'] == 'own' or program.feed.anchor == 'centre']


def with_own_choices(program: Program, case: ProgramCase, *, may_change_nms: bool) -> Program:
    """Return the correct program that is most like the one whose detections are the case's target."""
    nms_ious = USUAL_NMS_IOUS if may_change_nms and program.reading.nms_iou else ()
    sizes = {sample.name: case.image(sample).shape[1::-1] for sample in case.samples}
    program = program.with_reading(clip='image' if _stays_inside(case.target, sizes) else None)
    if nms_ious:
        program = program.with_reading(nms_iou=_tightest_nms(case.target, sizes, program.reading.nms_iou))
    differing = (sample for sample in case.samples if case.loss(program, [sample]))
    samples = list(itertools.islice(differing, _DIFFERING_SAMPLES))
    if not samples:
        return program
    best = _nearest([program, *_with_each_rounding(program)], case, samples)
    for key, values in (('nms_iou', nms_ious), ('clip', _CLIPS)):
        best = _nearest([best, *(best.with_reading(**{key: value}) for value in values)], case, samples)
    # Beside a real fault, any of them can be a little nearer by chance.
    return best if 2 * case.loss(best, samples) < case.loss(program, samples) else program


def _with_each_rounding(program: Program) -> list[Program]:
    roundings: Any = ROUNDINGS if program.feed.fit == 'inside' else ()
    rounded = [
        replace(program, feed=replace(program.feed, rounding=rounding))
        for rounding in (program.feed.rounding, *roundings)
    ]
    return [variant.with_reading(**way) for variant in rounded for way in ways_back(program)]


def _nearest(programs: Sequence[Program], case: ProgramCase, samples: Samples) -> Program:
    return min(programs, key=lambda program: case.loss(program, samples))


def describe_choices(usual: Program, chosen: Program) -> list[str]:
    """Return a sentence on the choices that the reference has taken over, if there are any."""
    ours, theirs = usual.reading, chosen.reading
    choices = {
        f'NMS at IoU {theirs.nms_iou or 0:g}': ours.nms_iou != theirs.nms_iou,
        'no clip to the image' if theirs.clip is None else 'a clip to the last pixel': ours.clip != theirs.clip,
        'its rounding of the letterbox': (usual.feed, ours.factor, ours.offset)
        != (chosen.feed, theirs.factor, theirs.offset),
    }
    taken = [words for words, differs in choices.items() if differs]
    return (
        [f"The reference took over your program's own choices, which are no faults: {', '.join(taken)}."]
        if taken
        else []
    )


def _stays_inside(target: Mapping[str, Detections], sizes: Mapping[str, tuple[int, ...]]) -> bool:
    return all(
        ((target[name].boxes >= -0.5) & (target[name].boxes <= np.tile(size, 2) + 0.5)).all()
        for name, size in sizes.items()
    )


def _tightest_nms(
    target: Mapping[str, Detections], sizes: Mapping[str, tuple[int, ...]], usual: float | None
) -> float | None:
    """If no two boxes of a class overlap by more than some IoU, an NMS at that IoU keeps the very same boxes."""
    largest = max(
        itertools.chain.from_iterable(_overlaps(target[name], size) for name, size in sizes.items()), default=0
    )
    return next((iou for iou in USUAL_NMS_IOUS[1:] if largest <= iou + _IOU_SLACK), usual)


def _overlaps(found: Detections, size: tuple[int, ...]) -> Iterable[float]:
    """Yield each box's largest IoU with a later one of its class. A box that was clipped had another before."""
    is_clipped = (np.abs(found.boxes[:, :2]) < 1e-3) | (np.abs(found.boxes[:, 2:] - size + 0.5) < 0.501)
    whole = found.take(np.flatnonzero(~is_clipped.any(axis=1)))
    for index in range(len(whole) - 1):
        rivals = whole.boxes[index + 1 :][whole.labels[index + 1 :] == whole.labels[index]]
        yield float(box_iou(whole.boxes[index], rivals).max(initial=0))
