"""Rewriters that export a detector's post-processing as mmdet computes it, in standard ONNX operators.

Importing this module registers them, and they do nothing until a deploy config switches them on::

    custom_imports = dict(imports=['mmdeploy_parity.repair.faithful'])
    codebase_config = dict(faithful=True)

They replace the callers of the functions that mmdeploy rewrites, so that its rewriters stay in place for every other
export in the process, and for the heads that these do not serve.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from mmdeploy.codebase.mmdet import get_post_processing_params
from mmdeploy.core import FUNCTION_REWRITER, mark

from mmdeploy_parity.explain.causes.export import MMYOLO_HEAD, head_kind, is_restorable
from mmdeploy_parity.repair.faithful import instances
from mmdeploy_parity.repair.faithful.deform import deform_conv
from mmdeploy_parity.repair.faithful.dense import predict_dense
from mmdeploy_parity.repair.faithful.extent import image_extent, letterbox_frame
from mmdeploy_parity.repair.faithful.roi import predict_rois
from mmdeploy_parity.repair.faithful.yolo import predict_yolo

_BACKEND = 'onnxruntime'
_EXTENT = 'mmdeploy_parity_extent'
_PREDICTORS: dict[str | None, Callable[..., Any]] = {
    'CondInstBboxHead': instances.predict_condinst,
    'RTMDetInsHead': instances.predict_rtmdet_ins,
    MMYOLO_HEAD: predict_yolo,
}


def _setting(context: Any, name: str) -> Any:
    return context.cfg.get('codebase_config', {}).get(name)


def _note_extent(context: Any, detector: Any, batch_inputs: torch.Tensor) -> None:
    """Leave the images' sizes with the heads, which never see the input."""
    if not _setting(context, 'faithful'):
        return
    extent: torch.Tensor | None = image_extent(detector.data_preprocessor, batch_inputs)
    if head_kind(getattr(detector, 'bbox_head', None)) == MMYOLO_HEAD:
        colour = _setting(context, 'letterbox_colour')
        extent = letterbox_frame(detector.data_preprocessor, batch_inputs, colour) if colour else None
    for head in (getattr(detector, name, None) for name in ('bbox_head', 'rpn_head', 'roi_head')):
        if head is not None and is_restorable(head):
            vars(head)[_EXTENT] = extent


@FUNCTION_REWRITER.register_rewriter(
    'mmdet.models.detectors.single_stage_instance_seg.SingleStageInstanceSegmentor.extract_feat', _BACKEND
)
def instance_segmentor__extract_feat(self: Any, batch_inputs: torch.Tensor) -> Any:
    context = FUNCTION_REWRITER.get_context()
    _note_extent(context, self, batch_inputs)
    return context.origin_func(self, batch_inputs)


@FUNCTION_REWRITER.register_rewriter('mmdet.models.detectors.single_stage.SingleStageDetector.extract_feat', _BACKEND)
def single_stage__extract_feat(self: Any, batch_inputs: torch.Tensor) -> Any:
    context = FUNCTION_REWRITER.get_context()
    _note_extent(context, self, batch_inputs)
    return context.origin_func(self, batch_inputs)


@FUNCTION_REWRITER.register_rewriter('mmdet.models.detectors.two_stage.TwoStageDetector.extract_feat', _BACKEND)
def two_stage__extract_feat(self: Any, batch_inputs: torch.Tensor) -> Any:
    context = FUNCTION_REWRITER.get_context()
    _note_extent(context, self, batch_inputs)
    # This takes the place of a rewriter of mmdeploy's, which only sets this mark for partitions.
    return mark('extract_feat', inputs='img', outputs='feat')(context.origin_func)(self, batch_inputs)


@FUNCTION_REWRITER.register_rewriter('mmdet.models.dense_heads.base_dense_head.BaseDenseHead.predict', _BACKEND)
def dense_head__predict(self: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    if _EXTENT not in vars(self):
        return FUNCTION_REWRITER.get_context().origin_func(self, x, *args, **kwargs)
    return _PREDICTORS.get(head_kind(self), predict_dense)(self, self(x), vars(self).pop(_EXTENT))


@FUNCTION_REWRITER.register_rewriter('mmdet.models.dense_heads.base_mask_head.BaseMaskHead.predict', _BACKEND)
def mask_head__predict(self: Any, x: Any, batch_data_samples: list, *args: Any, **kwargs: Any) -> Any:
    context = FUNCTION_REWRITER.get_context()
    if not (_setting(context, 'faithful') and is_restorable(self)):
        return context.origin_func(self, x, batch_data_samples, *args, **kwargs)
    enlarges = get_post_processing_params(context.cfg).get('export_postprocess_mask', False)
    return instances.predict_solo(self, self(x), batch_data_samples[0].img_shape, enlarges=enlarges)


@FUNCTION_REWRITER.register_rewriter('mmcv.ops.deform_conv.deform_conv2d', _BACKEND)
def deform_conv2d(*arguments: Any) -> torch.Tensor:
    context = FUNCTION_REWRITER.get_context()
    if not _setting(context, 'standard_deform_conv'):
        return context.origin_func(*arguments)
    # The last two are a bias, which mmcv refuses, and a size of its own batches.
    return deform_conv(*arguments[:8])


@FUNCTION_REWRITER.register_rewriter('mmdet.models.roi_heads.base_roi_head.BaseRoIHead.predict', _BACKEND)
def roi_head__predict(self: Any, *args: Any, **kwargs: Any) -> Any:
    return _predict_rois(FUNCTION_REWRITER.get_context(), self, *args, **kwargs)


@FUNCTION_REWRITER.register_rewriter('mmdet.models.roi_heads.HybridTaskCascadeRoIHead.predict', _BACKEND)
def hybrid_roi_head__predict(self: Any, *args: Any, **kwargs: Any) -> Any:
    return _predict_rois(FUNCTION_REWRITER.get_context(), self, *args, **kwargs)


def _predict_rois(
    context: Any, head: Any, x: Any, rpn_results_list: Any, batch_data_samples: list, **kwargs: Any
) -> Any:
    extent = vars(head).pop(_EXTENT, None)
    if extent is None:
        return context.origin_func(head, x, rpn_results_list, batch_data_samples, **kwargs)
    return predict_rois(head, x, rpn_results_list[0], extent, [sample.metainfo for sample in batch_data_samples])
