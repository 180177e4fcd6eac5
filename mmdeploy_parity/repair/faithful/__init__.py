"""Rewriters that export a detector's post-processing as mmdet computes it, in standard ONNX operators.

Importing this module registers them, and they do nothing until a deploy config switches them on::

    custom_imports = dict(imports=['mmdeploy_parity.repair.faithful'])
    codebase_config = dict(faithful=True)

They replace the callers of the functions that mmdeploy rewrites, so that its rewriters stay in place for every other
export in the process, and for the heads that these do not serve.
"""

from __future__ import annotations

from typing import Any

import torch
from mmdeploy.core import FUNCTION_REWRITER, mark

from mmdeploy_parity.explain.causes.export import is_restorable
from mmdeploy_parity.repair.faithful.dense import predict_dense
from mmdeploy_parity.repair.faithful.extent import image_extent
from mmdeploy_parity.repair.faithful.roi import predict_rois

_BACKEND = 'onnxruntime'
_EXTENT = 'mmdeploy_parity_extent'


def _is_on(context: Any) -> bool:
    return bool(context.cfg.get('codebase_config', {}).get('faithful'))


def _note_extent(context: Any, detector: Any, batch_inputs: torch.Tensor) -> None:
    """Leave the images' sizes with the heads, which never see the input."""
    if _is_on(context):
        extent = image_extent(detector.data_preprocessor, batch_inputs)
        for head in (getattr(detector, name, None) for name in ('bbox_head', 'rpn_head', 'roi_head')):
            if head is not None and is_restorable(head):
                vars(head)[_EXTENT] = extent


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
    extent = vars(self).pop(_EXTENT, None)
    if extent is None:
        return FUNCTION_REWRITER.get_context().origin_func(self, x, *args, **kwargs)
    return predict_dense(self, self(x), extent)


@FUNCTION_REWRITER.register_rewriter('mmdet.models.roi_heads.base_roi_head.BaseRoIHead.predict', _BACKEND)
def roi_head__predict(self: Any, x: Any, rpn_results_list: Any, batch_data_samples: list, **kwargs: Any) -> Any:
    extent = vars(self).pop(_EXTENT, None)
    if extent is None:
        return FUNCTION_REWRITER.get_context().origin_func(self, x, rpn_results_list, batch_data_samples, **kwargs)
    return predict_rois(self, x, rpn_results_list[0], extent, [sample.metainfo for sample in batch_data_samples])
