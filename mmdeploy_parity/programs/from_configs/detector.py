"""The correct program for a converted detector, as its configs define it."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from mmdeploy_parity.errors import UnwritableError
from mmdeploy_parity.models.deployment import Deployment
from mmdeploy_parity.models.preprocessing import deployed_steps, reference_steps
from mmdeploy_parity.programs import heads
from mmdeploy_parity.programs.feed import Feed
from mmdeploy_parity.programs.from_configs.pipeline import read_feed
from mmdeploy_parity.programs.program import CorrectPrograms, Program, RawHead
from mmdeploy_parity.programs.reading import Reading
from mmdeploy_parity.upstream.mmdet_fixes import has_mmyolo_head, host_head_type

_ANCHOR_MAPS = "a map for each level, with each anchor's box, objectness and classes"
_MMYOLO_NMS_PRE = 100_000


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


def correct_programs(deployment: Deployment, model: Any, accepted: Collection[str]) -> CorrectPrograms:
    """Return mmdeploy's program, and PyTorch's ways where they are others. Raises `UnwritableError`."""
    deployed, own_feed = read_program(deployment, model), None
    with suppress(UnwritableError):
        own_feed = read_feed(reference_steps(deployment), deployment)
    usual, unclipped, imitated = (
        last_clip(deployment, model, causes) for causes in ((), ['boxes_not_clipped'], accepted)
    )
    readings = [dict(clip=clip) for clip in (usual, unclipped) if clip]
    other_feed = None if own_feed == deployed.feed else own_feed
    return CorrectPrograms(deployed, other_feed, readings, None if imitated == usual else dict(clip=imitated))


def mask_threshold(deployment: Deployment) -> float:
    test_cfg = deployment.model_cfg.model.get('test_cfg') or {}
    return (test_cfg.get('rcnn') or test_cfg).get('mask_thr_binary', 0.5)


def last_clip(deployment: Deployment, model: Any, accepted: Collection[str] = ()) -> str | None:
    """Return what PyTorch clips the boxes of NMS to, as a key of `CLIPS`, when it imitates the accepted causes."""
    if has_mmyolo_head(deployment.model_cfg):
        if deployment.decodes_on_host or 'boxes_not_clipped' not in accepted:
            return 'image'
        # mmdeploy's wrapper does this much, after a letterbox.
        return 'zero' if 'pad_param' in deployed_steps(deployment)[-1].get('meta_keys', ()) else None
    if deployment.decodes_on_host or {'clip_to_padded', 'boxes_not_clipped'} & set(accepted):
        return None
    coders = [module.bbox_coder for module in model.modules() if hasattr(module, 'bbox_coder')]
    return 'canvas' if coders and getattr(coders[-1], 'clip_border', False) else None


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
    if hasattr(priors, 'base_anchors'):
        settings['anchors'] = [np.round(base.double().numpy(), 4).tolist() for base in priors.base_anchors]
    min_size = cfg['min_bbox_size'] if cfg.get('min_bbox_size', -1) >= 0 else None
    if has_mmyolo_head(deployment.model_cfg):
        most = None if cfg.get('yolox_style') else cfg.get('max_per_img')
        settings.update(nms_pre=cfg.get('nms_pre', _MMYOLO_NMS_PRE), multi_label=bool(cfg.multi_label))
        return Program(feed, replace(reading, clip='image', max_count=most), _mmyolo_head(head, settings, min_size))
    if kind == 'YOLOXHead':
        layout = 'class logits for each level, then boxes, then objectness logits'
        return Program(feed, reading, RawHead(heads.decode_yolox, settings, False, None, layout))

    settings['nms_pre'] = cfg.get('nms_pre', -1)
    is_plain_delta = type(coder).__name__ == 'DeltaXYWHBBoxCoder' and not getattr(coder, 'add_ctr_clamp', False)
    if kind == 'RTMDetSepBNHead':
        decode, layout = heads.decode_rtmdet, 'class logits for each level, then distances to the four edges'
        settings['offset'] = priors.offset
    elif kind == 'YOLOV3Head':
        decode, layout = heads.decode_yolov3, _ANCHOR_MAPS
        settings['conf_thr'] = cfg.get('conf_thr', -1)
    elif kind in ('RetinaHead', 'SSDHead') and is_plain_delta and deployment.is_partitioned:
        decode, layout = heads.decode_anchors, "class logits for each level, then the anchors' deltas"
        means, stds = list(head.bbox_coder.means), list(head.bbox_coder.stds)
        settings.update(softmax=not head.use_sigmoid_cls, delta_mean=means, delta_std=stds)
    else:
        raise UnwritableError(f'the decoding of this {type(head).__name__}')
    raw = RawHead(decode, settings, getattr(coder, 'clip_border', False), min_size, layout)
    return Program(feed, replace(reading, max_count=cfg.get('max_per_img')), raw)


def _mmyolo_head(head: Any, settings: dict[str, Any], min_size: float | None) -> RawHead:
    """mmyolo's heads select alike, and differ in how they encode a box."""
    coder = type(head.bbox_coder).__name__
    if coder == 'YOLOv5BBoxCoder':
        return RawHead(heads.decode_yolov5, settings, False, min_size, _ANCHOR_MAPS)
    if coder != 'DistancePointBBoxCoder':
        raise UnwritableError(f"the decoding of mmyolo's {type(head).__name__}")
    layout = 'class logits for each level, then distances to the four edges, in strides'
    return RawHead(heads.decode_yolov8, {**settings, 'offset': head.prior_generator.offset}, False, min_size, layout)
