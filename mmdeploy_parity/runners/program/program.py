"""The right program for a converted detector, as its configs define it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mmdeploy_parity.detections import Detections
from mmdeploy_parity.errors import MalformedOutputError, ParityError
from mmdeploy_parity.runners.deployment import Deployment
from mmdeploy_parity.runners.engine import Arrays
from mmdeploy_parity.runners.preprocessing import Steps, deployed_steps
from mmdeploy_parity.runners.program import heads
from mmdeploy_parity.runners.program.feed import INTERPOLATIONS, Colour, Feed, Placement, Size
from mmdeploy_parity.runners.program.reading import Reading
from mmdeploy_parity.upstream.mmdet_fixes import host_head_type


class UnwritableError(ParityError):
    """A deployment has a step that the NumPy program lacks. The message names it."""


@dataclass(frozen=True)
class RawHead:
    """The decoding of a model that stops short of detections.

    Attributes:
        settings: The decoder's second argument.
        clips: Whether candidates are clipped to the canvas before NMS.
        min_size: A candidate's edges must be longer, in the image's pixels.
        layout: What the outputs hold, in words.
    """

    decode: Callable[[list, dict], tuple]
    settings: dict[str, Any]
    clips: bool
    min_size: float | None
    layout: str


@dataclass(frozen=True)
class Program:
    """All that happens around the model. With no ``head``, its first two outputs are ``dets`` and ``labels``."""

    feed: Feed
    reading: Reading
    head: RawHead | None = None

    def candidates(self, outputs: Arrays, place: Placement) -> Detections:
        """Return the boxes that outputs hold, in the pixels of the model's input."""
        try:
            if self.head is None:
                dets, labels = outputs[0][0], outputs[1][0]
                real = dets[:, 4] > 0
                return Detections(dets[real, :4], dets[real, 4], labels[real].astype(np.int64))
            boxes, scores, labels = self.head.decode(list(outputs), self.head.settings)
        except (IndexError, ValueError) as error:
            raise MalformedOutputError(f"The outputs are not those of this config's model ({error}).") from error
        if self.head.clips:
            boxes = boxes.clip(0, place.canvas * 2)
        found = Detections(boxes, scores, labels)
        if self.head.min_size is None:
            return found
        edges = (boxes[:, 2:] - boxes[:, :2]) * place.image / place.resized
        return found.take(np.flatnonzero(edges.min(axis=1) > self.head.min_size))


def read_program(deployment: Deployment, model: Any) -> Program:
    """Return what mmdeploy's wrapper does around the converted model, or raise `UnwritableError`."""
    feed = read_feed(deployed_steps(deployment), deployment)
    if deployment.decodes_on_host:
        return _with_raw_head(feed, deployment, model.bbox_head)
    if list(deployment.ir_config.get('output_names') or ())[:2] != ['dets', 'labels'] or deployment.is_partitioned:
        raise UnwritableError('outputs other than dets and labels')
    if str(deployment.model_cfg.model.type).startswith(('SOLO', 'Panoptic')):
        raise UnwritableError('a model that predicts masks alone')
    return Program(feed, Reading())


def pytorch_clips(deployment: Deployment, model: Any, accepted: Collection[str] = ()) -> bool:
    """Whether PyTorch clips its last boxes to the canvas, which an export cannot do, unless that is accepted."""
    if deployment.decodes_on_host or {'clip_to_padded', 'boxes_not_clipped'} & set(accepted):
        return False
    coders = [module.bbox_coder for module in model.modules() if hasattr(module, 'bbox_coder')]
    return bool(coders and getattr(coders[-1], 'clip_border', False))


def read_feed(steps: Steps, deployment: Deployment) -> Feed:
    """Return a test pipeline, with the model's data preprocessor, as a feed."""
    feed = Feed()
    for step in steps:
        kind = str(step['type']).rpartition('.')[2]
        is_padded = feed.colour is not None
        if kind == 'LoadImageFromFile' and step.get('color_type', 'color') == 'color':
            feed = replace(feed, resizes_floats=bool(step.get('to_float32')))
        elif kind == 'Resize' and step.get('scale') and feed.fit == 'none' and not is_padded:
            feed = _resizing(feed, step)
        elif kind == 'Pad' and step.get('padding_mode', 'constant') == 'constant' and not is_padded:
            feed = _padding(feed, step)
        elif kind == 'RandomCenterCropPad' and feed.fit == 'none' and not is_padded:
            feed = _centring(feed, step)
        elif kind != 'PackDetInputs':
            raise UnwritableError(f"the pipeline's step {kind}")
    return _preprocessing(feed, deployment.model_cfg.model.get('data_preprocessor') or {})


def _pair(value: Any) -> Size:
    first, second = np.broadcast_to(value, 2).tolist()
    return first, second


def _colour(value: Any) -> Colour:
    return tuple(np.broadcast_to(value, 3).astype(float).tolist())


def _resizing(feed: Feed, step: Mapping[str, Any]) -> Feed:
    library = 'pillow ' if step.get('backend') == 'pillow' else ''
    interpolation = library + step.get('interpolation', 'bilinear')
    if interpolation not in INTERPOLATIONS:
        raise UnwritableError(f'the interpolation {interpolation}')
    size = _pair(step['scale'])
    return replace(feed, fit='edges' if step.get('keep_ratio') else 'stretch', size=size, interpolation=interpolation)


def _padding(feed: Feed, step: Mapping[str, Any]) -> Feed:
    value = step.get('pad_val', 0)
    feed = replace(feed, colour=_colour(value.get('img', 0) if isinstance(value, Mapping) else value))
    if step.get('size_divisor'):
        feed = replace(feed, divisor=step['size_divisor'], pad_value=None)
    if step.get('pad_to_square'):
        return replace(feed, canvas='square')
    return replace(feed, canvas=_pair(step['size'])) if step.get('size') else feed


def _centring(feed: Feed, step: Mapping[str, Any]) -> Feed:
    mode, number = step.get('test_pad_mode') or ('logical_or', 127)
    mean = _colour(step['mean'])
    feed = replace(feed, anchor='centre on centre', colour=mean[::-1] if step.get('to_rgb') else mean, pad_value=None)
    if mode == 'size_divisor':
        return replace(feed, divisor=number)
    if step.get('test_pad_add_pix') != 1 or number & (number + 1):
        raise UnwritableError('this test_pad_mode of RandomCenterCropPad')
    return replace(feed, canvas='next multiple', divisor=number + 1)


def _preprocessing(feed: Feed, preprocessor: Mapping[str, Any]) -> Feed:
    kind = str(preprocessor.get('type', 'DetDataPreprocessor')).rpartition('.')[2]
    if kind != 'DetDataPreprocessor':
        raise UnwritableError(f'the data preprocessor {kind}')
    feed = replace(feed, rgb=bool(preprocessor.get('bgr_to_rgb') or preprocessor.get('rgb_to_bgr')))
    if preprocessor.get('mean') is not None:
        feed = replace(feed, mean=_colour(preprocessor['mean']), std=_colour(preprocessor['std']))
    divisor = preprocessor.get('pad_size_divisor', 1)
    if feed.divisor % divisor == 0:
        return feed
    if feed.divisor != 1:
        raise UnwritableError('padding to two divisors in turn')
    return replace(feed, divisor=divisor, pad_value=float(preprocessor.get('pad_value', 0)))


def _with_raw_head(feed: Feed, deployment: Deployment, head: Any) -> Program:
    kind, cfg = host_head_type(deployment.model_cfg), deployment.model_cfg.model.test_cfg
    nms = cfg.get('nms') or {}
    if nms.get('type') != 'nms':
        raise UnwritableError(f'NMS of the type {nms.get("type")}')
    priors, coder = head.prior_generator, getattr(head, 'bbox_coder', None)
    settings = dict(
        classes=head.num_classes, strides=list(map(list, priors.strides)), score_thr=cfg.get('score_thr', 0)
    )
    reading = Reading(nms_iou=nms['iou_threshold'], class_agnostic=bool(nms.get('class_agnostic')))
    if kind == 'YOLOXHead':
        layout = 'class logits for each level, then boxes, then objectness logits'
        return Program(feed, reading, RawHead(heads.decode_yolox, settings, False, None, layout))

    settings['nms_pre'] = cfg.get('nms_pre', -1)
    if hasattr(priors, 'base_anchors'):
        settings['anchors'] = [np.round(base.double().numpy(), 4).tolist() for base in priors.base_anchors]
    is_plain_delta = type(coder).__name__ == 'DeltaXYWHBBoxCoder' and not getattr(coder, 'add_ctr_clamp', False)
    if kind == 'RTMDetSepBNHead':
        decode, layout = heads.decode_rtmdet, 'class logits for each level, then distances to the four edges'
        settings['offset'] = priors.offset
    elif kind == 'YOLOV3Head':
        decode, layout = heads.decode_yolov3, "a map for each level, with each anchor's box, objectness and classes"
        settings['conf_thr'] = cfg.get('conf_thr', -1)
    elif kind in ('RetinaHead', 'SSDHead') and is_plain_delta and deployment.is_partitioned:
        decode, layout = heads.decode_anchors, "class logits for each level, then the anchors' deltas"
        means, stds = list(head.bbox_coder.means), list(head.bbox_coder.stds)
        settings.update(softmax=not head.use_sigmoid_cls, delta_mean=means, delta_std=stds)
    else:
        raise UnwritableError(f'the decoding of this {type(head).__name__}')
    min_size = cfg.get('min_bbox_size', -1)
    raw = RawHead(decode, settings, getattr(coder, 'clip_border', False), min_size if min_size >= 0 else None, layout)
    return Program(feed, replace(reading, max_count=cfg.get('max_per_img')), raw)
