"""Read a test pipeline as a feed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from mmdeploy_parity.errors import UnwritableError
from mmdeploy_parity.models.deployment import Deployment
from mmdeploy_parity.models.preprocessing import Steps, step_kind
from mmdeploy_parity.programs.feed import AREA_OR_BILINEAR, INTERPOLATIONS, Colour, Feed, Fit, Size
from mmdeploy_parity.programs.model_input import per_channel

# mmyolo's differ from mmdet's only in training.
_PREPROCESSORS = ('DetDataPreprocessor', 'PPYOLOEDetDataPreprocessor', 'YOLOv5DetDataPreprocessor')
_FIRST_RESIZES = (
    'Resize',
    'FixScaleResize',
    'FixShapeResize',
    'ResizeEdge',
    'YOLOv5KeepRatioResize',
    'RandomCenterCropPad',
)


def read_feed(steps: Steps, deployment: Deployment) -> Feed:
    """Return a detector's test pipeline, with the model's data preprocessor, as a feed."""
    return _preprocessing(read_steps(steps), deployment.model_cfg.model.get('data_preprocessor') or {})


def read_steps(steps: Steps) -> Feed:
    """Return the feed that resizes, crops and pads as a test pipeline does, or raise `UnwritableError`."""
    feed = Feed()
    for step in steps:
        kind = step_kind(step)
        if kind.startswith('Pack') or (feed.fit != 'none' and _only_makes_floats(step)):
            continue
        is_finished = feed.colour is not None or feed.crop is not None
        is_second_resize = kind in _FIRST_RESIZES and feed.fit != 'none'
        if kind not in _READERS or is_finished or is_second_resize:
            raise UnwritableError(f"the pipeline's step {kind}")
        feed = _READERS[kind](feed, step)
    return feed


def _loading(feed: Feed, step: Mapping[str, Any]) -> Feed:
    if step.get('color_type', 'color') != 'color':
        raise UnwritableError(f'LoadImageFromFile with the color_type {step["color_type"]}')
    return replace(feed, resizes_floats=bool(step.get('to_float32')))


def _resizing_edge(feed: Feed, step: Mapping[str, Any]) -> Feed:
    if step.get('edge', 'short') != 'short':
        raise UnwritableError(f'ResizeEdge with the edge {step["edge"]}')
    return replace(_resizing(feed, step), fit='cover', rounding='down')


def _cropping(feed: Feed, step: Mapping[str, Any]) -> Feed:
    crop = _pair(step['crop_size'])
    if feed.fit not in ('cover', 'stretch') or np.greater(crop, feed.size).any():
        raise UnwritableError('a CenterCrop that can be larger than the image')
    return replace(feed, crop=crop)


def _pair(value: Any) -> Size:
    first, second = np.broadcast_to(value, 2).tolist()
    return first, second


def _resizing(feed: Feed, step: Mapping[str, Any]) -> Feed:
    if not step.get('scale'):
        raise UnwritableError('a resize without a scale')
    library = 'pillow ' if step.get('backend') == 'pillow' else ''
    interpolation = library + step.get('interpolation', 'bilinear')
    if interpolation not in INTERPOLATIONS:
        raise UnwritableError(f'the interpolation {interpolation}')
    size = _pair(step['scale'])
    return replace(feed, fit='edges' if step.get('keep_ratio') else 'stretch', size=size, interpolation=interpolation)


def _resizing_down(feed: Feed, step: Mapping[str, Any]) -> Feed:
    resized = _resizing(feed, step)
    return replace(resized, rounding='down') if step.get('keep_ratio') else resized


def _resizing_to_shape(feed: Feed, step: Mapping[str, Any]) -> Feed:
    resized = _resizing(feed, {**step, 'scale': (step['width'], step['height'])})
    if not step.get('keep_ratio'):
        return resized
    return replace(resized, fit='inside', rounding='twice', canvas=resized.size, colour=_pad_colour(step))


def _keeping_ratio(feed: Feed, step: Mapping[str, Any]) -> Feed:
    if step.get('backend', 'cv2') != 'cv2':
        raise UnwritableError(f'YOLOv5KeepRatioResize with the backend {step["backend"]}')
    return replace(feed, fit='edges', size=_pair(step['scale']), rounding='down', interpolation=AREA_OR_BILINEAR)


def _letterboxing(feed: Feed, step: Mapping[str, Any]) -> Feed:
    for option in ('use_mini_pad', 'stretch_only', 'half_pad_param'):
        if step.get(option):
            raise UnwritableError(f'LetterResize with {option}')
    own, canvas = _resizing(feed, step), _pair(step['scale'])
    fit: Fit = 'inside' if step.get('allow_scale_up', True) else 'shrink inside'
    if feed.fit == 'none':
        feed = replace(own, fit=fit, rounding='half to even')
    elif fit == 'inside' or max(feed.size) > min(canvas):
        if own.interpolation != 'bilinear':
            raise UnwritableError(f'a second resize with the interpolation {own.interpolation}')
        feed = replace(feed, refit=fit)
    return replace(feed, canvas=canvas, colour=_pad_colour(step), anchor='centre')


def _only_makes_floats(step: dict[str, Any]) -> bool:
    """A repair puts such a step before the padding, whose colour is then no whole number."""
    if step_kind(step) != 'Normalize' or step.get('to_rgb', True):
        return False
    return (per_channel(step['mean']), per_channel(step['std'])) == ((0, 0, 0), (1, 1, 1))


def _pad_colour(step: Mapping[str, Any]) -> Colour:
    value = step.get('pad_val', 0)
    return per_channel(value.get('img', 0) if isinstance(value, Mapping) else value)


def _padding(feed: Feed, step: Mapping[str, Any]) -> Feed:
    if step.get('padding_mode', 'constant') != 'constant':
        raise UnwritableError(f'Pad with the padding_mode {step["padding_mode"]}')
    feed = replace(feed, colour=_pad_colour(step))
    if step.get('size_divisor'):
        feed = replace(feed, divisor=step['size_divisor'], pad_value=None)
    if step.get('pad_to_square'):
        return replace(feed, canvas='square')
    return replace(feed, canvas=_pair(step['size'])) if step.get('size') else feed


def _centring(feed: Feed, step: Mapping[str, Any]) -> Feed:
    mode, number = step.get('test_pad_mode') or ('logical_or', 127)
    mean = per_channel(step['mean'])
    feed = replace(feed, anchor='centre on centre', colour=mean[::-1] if step.get('to_rgb') else mean, pad_value=None)
    if mode == 'size_divisor':
        return replace(feed, divisor=number)
    if step.get('test_pad_add_pix') != 1 or number & (number + 1):
        raise UnwritableError('this test_pad_mode of RandomCenterCropPad')
    return replace(feed, canvas='next multiple', divisor=number + 1)


_READERS = dict(
    LoadImageFromFile=_loading,
    Resize=_resizing,
    FixScaleResize=_resizing_down,
    FixShapeResize=_resizing_to_shape,
    ResizeEdge=_resizing_edge,
    YOLOv5KeepRatioResize=_keeping_ratio,
    LetterResize=_letterboxing,
    CenterCrop=_cropping,
    Pad=_padding,
    RandomCenterCropPad=_centring,
)


def _preprocessing(feed: Feed, preprocessor: Mapping[str, Any]) -> Feed:
    kind = str(preprocessor.get('type', 'DetDataPreprocessor')).rpartition('.')[2]
    if kind not in _PREPROCESSORS:
        raise UnwritableError(f'the data preprocessor {kind}')
    feed = replace(feed, rgb=bool(preprocessor.get('bgr_to_rgb') or preprocessor.get('rgb_to_bgr')))
    if preprocessor.get('mean') is not None:
        feed = replace(feed, mean=per_channel(preprocessor['mean']), std=per_channel(preprocessor['std']))
    divisor = preprocessor.get('pad_size_divisor', 1)
    if feed.divisor % divisor == 0:
        return feed
    if feed.divisor != 1:
        raise UnwritableError('padding to two divisors in turn')
    if feed.anchor == 'centre' and any(edge % divisor for edge in _pair(feed.canvas)):
        raise UnwritableError('padding at the right and the bottom of a letterbox')
    return replace(feed, divisor=divisor, pad_value=float(preprocessor.get('pad_value', 0)))
