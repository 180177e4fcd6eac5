"""The usual faults of a program around a segmentor, a pose estimator or a classifier."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from mmengine.structures import PixelData

from mmdeploy_parity.explain.causes.catalogue import find_cause
from mmdeploy_parity.explain.causes.codebase import ExportedModel, Suspect, editing
from mmdeploy_parity.explain.causes.detector import intercept
from mmdeploy_parity.explain.causes.programs import AppSoftmax
from mmdeploy_parity.models.reference import Imitation
from mmdeploy_parity.programs.explain.faults import POST_PROCESSING, PREPROCESSING
from mmdeploy_parity.tasks.codebases.causes import RESIZES
from mmdeploy_parity.tasks.codebases.steps import Normalisation, Renormalise
from mmdeploy_parity.tasks.pose import causes as pose
from mmdeploy_parity.tasks.pose.crop import StretchBox
from mmdeploy_parity.tasks.pose.peaks import leaving_peaks

_IMAGENET = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
_FILTERS = [('cv2', name) for name in ('bilinear', 'nearest', 'bicubic', 'area')]
_FILTERS += [('pillow', name) for name in ('bilinear', 'bicubic')]
_ADVICE = {
    PREPROCESSING: "Prepare the input as the model config's test pipeline and data preprocessor do.",
    POST_PROCESSING: 'Read the outputs as the codebase does.',
}


def _fault(where: str, group: str, imitation: Imitation, description: str) -> Suspect:
    """The catalogue words these ids for boxes, or for a model that normalises inside."""
    cause: Any = copy.copy(find_cause(imitation.id))
    cause.description, cause.source, cause.advice = f'The program {description}.', 'your program', _ADVICE[where]
    cause.summary = f'The program {description}'
    return Suspect(cause, where, imitation, group)


def _editing_result(cause_id: str, edit: Callable[[Any], None]) -> Imitation:
    def test_step(original: Callable, data: Any) -> list:
        predicted = original(data)
        edit(predicted[0])
        return predicted

    return Imitation(cause_id, patch=lambda model: intercept(model, 'test_step', test_step))


def _colour_faults(export: ExportedModel) -> Iterator[Suspect]:
    own = Normalisation.of_preprocessor(export.model.data_preprocessor)
    mean, std = np.array(own.mean), np.array(own.std)
    others = [
        ('input_not_normalized', 0, 1, 'feeds pixels from 0 to 255, with no mean or std'),
        ('input_not_normalized', 0, 255, 'divides by 255, and applies no mean or std'),
        ('input_not_normalized', mean / 255, std / 255, 'applies a mean and std for 0 to 1 to pixels from 0 to 255'),
        ('input_normalized_twice', mean * 255, std * 255, 'divides by 255 before a mean and std for 0 to 255'),
        ('input_normalized_twice', mean, std * 255, 'divides by 255 after the mean and std'),
        ('input_normalized_twice', mean + mean * std, std * std, 'applies the mean and std twice'),
        ('input_mean_std', *_IMAGENET, "uses ImageNet's mean and std"),
        ('input_mean_std', 127.5, 127.5, 'scales the pixels to run from -1 to 1'),
        ('input_mean_std', mean, 1, 'does not divide by the std'),
        ('input_mean_std', mean[::-1], std[::-1], 'has the mean and std in reverse order'),
    ]
    # Each step starts from what the one before has made, so the swap comes first.
    swapped = Renormalise(own, replace(own, swaps=not own.swaps)).imitation('input_channel_order')
    yield _fault(PREPROCESSING, 'colours', swapped, 'feeds the colour channels in reverse order')
    for cause_id, other_mean, other_std, description in others:
        other = Normalisation.of(own.swaps, other_mean, other_std)
        if other != own:
            yield _fault(PREPROCESSING, 'values', Renormalise(own, other).imitation(cause_id), description)
    reshaped = Renormalise(own, own, reshapes=True).imitation('input_layout')
    yield _fault(PREPROCESSING, 'layout', reshaped, 'reshapes HWC to CHW, where it must transpose')


def _changing(cause_id: str, names: tuple[str, ...], **changes: Any) -> Imitation:
    return editing(cause_id, names, lambda step: dict(step, **changes))


def _filter_faults(export: ExportedModel) -> Iterator[Suspect]:
    resize = export.step(*RESIZES)
    for backend, name in _FILTERS if resize else ():
        if (backend, name) != (resize.get('backend', 'cv2'), resize.get('interpolation', 'bilinear')):
            imitation = _changing('app_resize', RESIZES, backend=backend, interpolation=name)
            yield _fault(PREPROCESSING, 'filter', imitation, f"resizes with {backend}'s {name} filter")


def classification_faults(export: ExportedModel) -> Iterator[Suspect]:
    if crop := export.step('CenterCrop').get('crop_size'):

        def stretch(step: dict) -> dict:
            filtering = {key: step[key] for key in ('backend', 'interpolation') if key in step}
            return dict(type='Resize', scale=crop, **filtering)

        yield _fault(
            PREPROCESSING, 'size', editing('app_resize', RESIZES, stretch), 'stretches the whole image, with no crop'
        )
        shorter = _changing('app_resize', ('ResizeEdge',), scale=int(np.min(crop)))
        yield _fault(PREPROCESSING, 'size', shorter, "resizes the shorter edge to the crop's size")
    yield from _filter_faults(export)
    yield from _colour_faults(export)
    softmax = _editing_result(AppSoftmax.id, lambda found: found.set_pred_score(found.pred_score.softmax(0)))
    yield Suspect(AppSoftmax(), POST_PROCESSING, softmax, 'scores')

    def count_from_one(found: Any) -> None:
        found.set_pred_score([0, *found.pred_score.tolist()])

    yield _fault(POST_PROCESSING, 'labels', _editing_result('app_label_offset', count_from_one), 'counts labels from 1')


def segmentation_faults(export: ExportedModel) -> Iterator[Suspect]:
    if export.step('Resize').get('keep_ratio'):
        stretch = _changing('app_resize', ('Resize',), keep_ratio=False)
        yield _fault(PREPROCESSING, 'size', stretch, "stretches the image to Resize's scale")
        unresized = editing('app_resize', ('Resize',), lambda _: dict(type='Resize', scale_factor=1.0))
        yield _fault(PREPROCESSING, 'size', unresized, 'does not resize the image')
    yield from _filter_faults(export)
    yield from _colour_faults(export)

    def count_from_one(found: Any) -> None:
        found.pred_sem_seg = PixelData(data=found.pred_sem_seg.data + 1)

    yield _fault(POST_PROCESSING, 'labels', _editing_result('app_label_offset', count_from_one), 'counts labels from 1')


def pose_faults(export: ExportedModel) -> Iterator[Suspect]:
    for padding in sorted({1.0, pose.USUAL_PADDING} - {export.step(pose.BOX).get('padding', pose.USUAL_PADDING)}):
        imitation = _changing('app_padding', (pose.BOX,), padding=padding)
        yield _fault(PREPROCESSING, 'size', imitation, f'enlarges the box by a factor of {padding:g}')
    stretch = editing('app_resize', (pose.AFFINE,), lambda step: StretchBox(tuple(step['input_size'])))
    yield _fault(PREPROCESSING, 'size', stretch, 'stretches the bare box to the input')
    yield from _colour_faults(export)
    if pose.codec_name(export) == 'MSRAHeatmap':
        plain = Imitation('app_rounding', patch=lambda model: leaving_peaks(model.head.decoder, lambda *_: True))
        yield _fault(POST_PROCESSING, 'peaks', plain, "takes each heatmap's best cell, and does not refine it")

    def leave_in_input(found: Any) -> None:
        corner = found.input_center - found.input_scale / 2
        found.pred_instances.keypoints = (
            (found.pred_instances.keypoints - corner) / found.input_scale * found.input_size
        )

    unmapped = _editing_result('app_rescale', leave_in_input)
    yield _fault(POST_PROCESSING, 'mapping', unmapped, "leaves the points in the input's pixels")
