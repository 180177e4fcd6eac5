"""The faults that a user's program can have around any of these models, and the means to describe others."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import cv2
import numpy as np
from mmengine.dataset import Compose

from mmdeploy_parity.explain.causes.catalogue import find_cause
from mmdeploy_parity.explain.causes.codebase import ExportedModel, editing
from mmdeploy_parity.explain.causes.detector import intercept
from mmdeploy_parity.explain.causes.imitated import Suspect
from mmdeploy_parity.models.reference import Imitation
from mmdeploy_parity.programs.explain.faults import POST_PROCESSING, PREPROCESSING
from mmdeploy_parity.tasks.codebases.causes import RESIZES
from mmdeploy_parity.tasks.codebases.steps import Normalisation, Renormalise
from mmdeploy_parity.upstream.patching import replaced

_IMAGENET = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
_FILTERS = [('cv2', name) for name in ('bilinear', 'nearest', 'bicubic', 'area')]
_FILTERS += [('pillow', name) for name in ('bilinear', 'bicubic')]
# The steps that cut out a pose estimator's input, with the one that imitates a program's stretching.
_WARPS = ('TopdownAffine', 'BottomupResize', 'StretchBox')
_WARP_FILTERS = dict(nearest=cv2.INTER_NEAREST, bicubic=cv2.INTER_CUBIC)
_ADVICE = {
    PREPROCESSING: "Prepare the input as the model config's test pipeline and data preprocessor do.",
    POST_PROCESSING: 'Read the outputs as the codebase does.',
}


def program_fault(where: str, group: str, imitation: Imitation, description: str) -> Suspect:
    """Return a fault in its own words, since the catalogue words it for boxes or for a model that normalises inside."""
    cause: Any = copy.copy(find_cause(imitation.id))
    cause.description, cause.source, cause.advice = f'The program {description}.', 'your program', _ADVICE[where]
    cause.summary = f'The program {description}'
    return Suspect(cause, where, imitation, group)


def editing_result(cause_id: str, edit: Callable[[Any], None]) -> Imitation:
    """Return the imitation that calls ``edit`` on the data sample that the model predicts."""

    def test_step(original: Callable, data: Any) -> list:
        predicted = original(data)
        edit(predicted[0])
        return predicted

    return Imitation(cause_id, patch=lambda model: intercept(model, 'test_step', test_step))


def colour_faults(export: ExportedModel) -> Iterator[Suspect]:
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
    yield program_fault(PREPROCESSING, 'colours', swapped, 'feeds the colour channels in reverse order')
    for cause_id, other_mean, other_std, description in others:
        other = Normalisation.of(own.swaps, other_mean, other_std)
        if other != own:
            yield program_fault(PREPROCESSING, 'values', Renormalise(own, other).imitation(cause_id), description)
    reshaped = Renormalise(own, own, reshapes=True).imitation('input_layout')
    yield program_fault(PREPROCESSING, 'layout', reshaped, 'reshapes HWC to CHW, where it must transpose')


def changing(cause_id: str, names: tuple[str, ...], **changes: Any) -> Imitation:
    """Return the imitation that changes some settings of the pipeline's steps of these kinds."""
    return editing(cause_id, names, lambda step: dict(step, **changes))


def filter_faults(export: ExportedModel) -> Iterator[Suspect]:
    resize = export.step(*RESIZES)
    for backend, name in _FILTERS if resize else ():
        if (backend, name) != (resize.get('backend', 'cv2'), resize.get('interpolation', 'bilinear')):
            imitation = changing('app_resize', RESIZES, backend=backend, interpolation=name)
            yield program_fault(PREPROCESSING, 'filter', imitation, f"resizes with {backend}'s {name} filter")
    for name in _WARP_FILTERS if export.step(*_WARPS) else ():
        imitation = editing('app_resize', _WARPS, partial(WithFilter, name))
        yield program_fault(PREPROCESSING, 'filter', imitation, f"resizes with cv2's {name} filter")


@dataclass(frozen=True)
class WithFilter:
    """Runs a step that has no setting for its filter with another one."""

    name: str
    step: Any

    def __call__(self, results: dict[str, Any]) -> dict[str, Any]:
        transform, chosen = Compose([self.step]), _WARP_FILTERS[self.name]
        warp, resize = cv2.warpAffine, cv2.resize
        with (
            replaced(cv2, 'warpAffine', lambda *given, **options: warp(*given, **dict(options, flags=chosen))),
            replaced(cv2, 'resize', lambda *given, **options: resize(*given, **dict(options, interpolation=chosen))),
        ):
            return transform(results)
