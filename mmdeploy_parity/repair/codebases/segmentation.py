"""``restore=dict(slide=True, padding=True)`` for the graph, and ``model_type='resize_scores'`` for the wrapper."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from mmdeploy.codebase.mmseg.deploy import segmentation_model
from mmdeploy.codebase.mmseg.models.segmentors.cascade_encoder_decoder import cascade_encoder_decoder__predict
from mmdeploy.codebase.mmseg.models.segmentors.encoder_decoder import encoder_decoder__predict
from mmdeploy.core import FUNCTION_REWRITER
from mmseg.models import BaseSegmentor
from mmseg.structures import SegDataSample

from mmdeploy_parity.repair.codebases import RESIZES_SCORES, sizes  # noqa: F401 - sizes registers its rewriters
from mmdeploy_parity.repair.codebases.common import Always, at_most, divided, length, restored_functions, switches
from mmdeploy_parity.repair.codebases.letterbox import mark_letterbox
from mmdeploy_parity.repair.codebases.windows import slide


@vars(segmentation_model)['__BACKEND_MODEL'].register_module(RESIZES_SCORES)
class ScoreResizingModel(segmentation_model.End2EndModel):
    """mmdeploy's wrapper with mmseg's own post-processing. The file must give scores."""

    def pack_result(self, batch_outputs: torch.Tensor, data_samples: list) -> list:
        restore = switches(SimpleNamespace(cfg=self.deploy_cfg))
        align_corners = restore.get('align_corners', False)
        if restore.get('letterbox'):
            mark_letterbox(batch_outputs, data_samples)
        return BaseSegmentor.postprocess_result(
            SimpleNamespace(align_corners=align_corners), batch_outputs, data_samples
        )


@FUNCTION_REWRITER.register_rewriter('mmseg.models.segmentors.EncoderDecoder.predict', extra_checkers=Always())
def restoring__predict(self: Any, inputs: torch.Tensor, data_samples: list, **kwargs: Any) -> torch.Tensor:
    return _predict(FUNCTION_REWRITER.get_context(), encoder_decoder__predict, self, inputs, data_samples)


@FUNCTION_REWRITER.register_rewriter('mmseg.models.segmentors.CascadeEncoderDecoder.predict', extra_checkers=Always())
def restoring_cascade__predict(self: Any, inputs: torch.Tensor, data_samples: list, **kwargs: Any) -> torch.Tensor:
    return _predict(FUNCTION_REWRITER.get_context(), cascade_encoder_decoder__predict, self, inputs, data_samples)


def _predict(context: Any, stock: Callable, model: Any, inputs: torch.Tensor, data_samples: list) -> torch.Tensor:
    def whole(images: torch.Tensor) -> torch.Tensor:
        sample = SegDataSample()  # Its constructor would copy the traced sizes, which torch refuses.
        sample.set_field(images.shape[2:], 'img_shape', field_type='metainfo')
        return stock(model, images, [sample])

    slides, pads = (switches(context).get(name) for name in ('slide', 'padding'))
    network = partial(slide, whole, model.test_cfg.crop_size, model.test_cfg.stride) if slides else whole
    with restored_functions(context):
        if pads:
            scores = network(_padded(inputs, model.data_preprocessor))[:, :, : inputs.shape[2], : inputs.shape[3]]
        else:
            scores = network(inputs) if slides else stock(model, inputs, data_samples)
    if model.out_channels == 1 and context.cfg.get('codebase_config', {}).get('model_type') == RESIZES_SCORES:
        # mmdeploy would threshold a single channel. Beside the threshold's own score, the argmax does that later.
        threshold = model.decode_head.threshold
        scores = torch.cat([torch.zeros_like(scores), scores - math.log(threshold / (1 - threshold))], 1)
    return scores


def _padded(inputs: torch.Tensor, preprocessor: Any) -> torch.Tensor:
    """Pad as the data preprocessor does. An input that it has padded stays as it is."""
    size, divisor = (preprocessor.test_cfg.get(name) for name in ('size', 'size_divisor'))
    for axis in (2, 3):
        edge = length(inputs, axis)
        if size:
            padded = edge + size[axis - 4] - at_most(edge, size[axis - 4])
        else:
            padded = divided(edge + divisor - 1, divisor) * divisor
        positions = torch.arange(padded, device=inputs.device)
        inside = (positions < edge).to(inputs.dtype).reshape((-1, 1) if axis == 2 else (-1,))
        inputs = inputs.index_select(axis, at_most(positions, edge - 1)) * inside + preprocessor.pad_val * (1 - inside)
    return inputs
