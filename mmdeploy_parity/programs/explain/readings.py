"""Seek the faults by which a program gets from the model's outputs to its own detections."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mmdeploy_parity.compare.boxes import box_iou, boxes_agree, corner_shift
from mmdeploy_parity.programs.explain.case import ProgramCase, Samples
from mmdeploy_parity.programs.explain.faults import ProgramFault, with_faults
from mmdeploy_parity.programs.feed import Placement
from mmdeploy_parity.programs.program import Program
from mmdeploy_parity.samples.images import ImageSample

# The usual ones first, since a range of thresholds can keep the same boxes.
NMS_IOUS = (0.45, 0.5, 0.4, 0.3, 0.6, 0.7, 0.65, 0.55, 0.35, 0.25, 0.2, 0.15, 0.1, 0.05, 0.01, 0.75, 0.8, 0.9)


def _fault(cause_id: str, evidence: str, **reading: Any) -> ProgramFault:
    return ProgramFault(cause_id, evidence, reading=reading)


_FACTORS = [
    _fault('app_rescale', f'It {words}. Divide x by resized width / image width, and y likewise.', factor=name)
    for name, words in {
        'padded': 'divides boxes by padded size / image size',
        'one': "leaves boxes in the pixels of the model's input",
        'ratio': 'divides x and y by one ratio, from before the edges were rounded',
        'of x': "divides y by x's factor",
        'of y': "divides x by y's factor",
        'larger padded': 'divides x and y by the larger of padded size / image size',
        'swapped': "divides x by y's factor, and y by x's",
        'swapped edges': "takes the image's width for its height",
        'inverse': 'multiplies boxes by the factor',
    }.items()
]
_OFFSETS = [
    _fault('app_rescale', f'It {words}. Subtract the padding at the left and the top, before scaling.', offset=name)
    for name, words in {
        'none': "forgets the padding's offset",
        'half': 'subtracts half of the padding, as if the image were centred',
        'exact half': 'subtracts exactly half of the padding',
        'unscaled': 'subtracts the offset after scaling',
    }.items()
]
_FORMATS = [
    _fault('app_box_format', 'It gives width and height where the far corner is due.', format='xywh'),
    _fault('app_box_format', 'It takes the far corner for width and height.', format='from xywh'),
    _fault('app_box_format', 'It has x and y swapped.', format='yxyx'),
    _fault('app_box_format', 'It gives the centre and the size where the corners are due.', format='cxcywh'),
    _fault('app_box_format', "It takes the model's corners for a centre and a size.", misread='from cxcywh'),
    _fault('app_box_format', "It takes the model's far corner for width and height.", misread='from xywh'),
    _fault('app_box_format', 'It takes the centre for the top left corner.', misread='centre for corner'),
    _fault('app_box_format', 'It takes the centre and the size for the two corners.', misread='cxcywh'),
    _fault('app_box_format', 'It gives fractions of the image, not pixels.', relative=True),
]
_CLIPS = [
    _fault('app_clip', 'It clips to the width and the height of the image.', clip='image'),
    _fault('app_clip', 'It clips to width - 1 and height - 1.', clip='last pixel'),
    _fault('app_clip', 'It sets negative coordinates to 0.', clip='zero'),
    _fault('app_clip', 'It does not clip to the image, which the reference does.', clip=None),
]
_ROUNDINGS = [
    _fault('app_rounding', 'It cuts the fractions off.', whole=np.trunc),
    _fault('app_rounding', 'It rounds to the nearest pixel.', whole=np.rint),
]
# A program has at most one fault of each group.
PLACING_FAULTS = (_FACTORS, _OFFSETS, _FORMATS)
LABEL_FAULTS = (
    _fault('app_label_offset', 'Its labels are too high by 1.', relabel=lambda labels: labels + 1),
    _fault('app_label_offset', 'Its labels are too low by 1.', relabel=lambda labels: labels - 1),
)


def reading_faults(
    case: ProgramCase, program: Program, samples: Samples, labelings: Sequence[ProgramFault]
) -> list[ProgramFault]:
    """Return the fewest faults that bring a program with the target's feed nearest to the target."""
    faults = _geometry(case, program, samples)
    for options in ([[fault] for fault in labelings], _selections(case, program)):
        least = case.loss(with_faults(program, faults), samples)
        best: list[ProgramFault] = []
        for option in options:
            if not least:
                break
            loss = case.loss(with_faults(program, [*faults, *option]), samples)
            if loss < least * (1 if case.is_exact else 0.75):
                least, best = loss, option
        faults += best
    return faults


def _geometry(case: ProgramCase, program: Program, samples: Samples) -> list[ProgramFault]:
    """Choose by the target's boxes that have no equal among the candidates, whatever the labels and the selection."""
    scenes = [_scene(case, program, sample) for sample in samples]
    are_whole = all((scene.theirs == np.rint(scene.theirs)).all() for scene in scenes)
    groups = [*PLACING_FAULTS, _CLIPS, _ROUNDINGS if are_whole else []]
    best: list[ProgramFault] = []
    least = _unplaced(case, program, scenes, np.inf)
    for count in range(1, len(groups) + 1):
        limit = least * (1 if case.is_exact else 0.5)
        for chosen in itertools.combinations(groups, count):
            for faults in itertools.product(*chosen):
                if not least:
                    return best
                case.progress.check_time()
                if (loss := _unplaced(case, with_faults(program, faults), scenes, limit)) < limit:
                    best, least, limit = list(faults), loss, loss
    return best


class _Scene(NamedTuple):
    """An image's pairs of a target's box and a candidate with its score. ``rows`` numbers the target's boxes."""

    total: int
    rows: np.ndarray
    theirs: np.ndarray
    ours: np.ndarray
    place: Placement


def _scene(case: ProgramCase, program: Program, sample: ImageSample) -> _Scene:
    criteria = case.comparator.criteria
    (found, place), target = case.candidates(program, sample), case.target[sample.name]
    target = target.take(np.flatnonzero(target.scores >= criteria.score_threshold))
    rows, columns = np.nonzero(np.abs(target.scores[:, None] - found.scores) <= criteria.tolerance.max_score_delta)
    return _Scene(len(target), rows, target.boxes[rows], found.boxes[columns], place)


def _unplaced(case: ProgramCase, program: Program, scenes: Sequence[_Scene], limit: float) -> int:
    """Count the target's boxes that no candidate lands on. The count stops at ``limit``."""
    count = 0
    for total, rows, theirs, ours, place in scenes:
        restored = program.reading.restore(ours, place)
        shift = corner_shift(restored, theirs) * program.reading.unit(place)
        agree = boxes_agree(box_iou(restored, theirs), shift, case.comparator.criteria.tolerance)
        count += total - len(set(rows[agree].tolist()))
        if count >= limit:
            break
    return count


def _selections(case: ProgramCase, program: Program) -> list[list[ProgramFault]]:
    lowest = min(float(case.target[sample.name].scores.min(initial=1)) for sample in case.samples)
    cuts = []
    if case.comparator.criteria.score_threshold < lowest < 1:
        evidence = f'It returns no score below {lowest:.3f}.'
        cuts.append([_fault('app_threshold', evidence, min_score=lowest - 1e-4)])
    suppressions = [
        [_fault('app_nms', f'NMS {scope} at IoU {iou:g} keeps the same boxes.', nms_iou=iou, class_agnostic=agnostic)]
        for agnostic, scope in ((False, 'within each class'), (True, 'across classes'))
        for iou in (program.reading.nms_iou or NMS_IOUS[0], *NMS_IOUS)
    ]
    if program.reading.nms_iou is not None:
        suppressions.append([_fault('app_nms', 'It runs no NMS.', nms_iou=1.0)])
    return [*cuts, *suppressions, *(cut + suppression for cut in cuts for suppression in suppressions)]
