"""``restore=dict(center_crop=(width, height))``: the graph crops the centre as mmcv does."""

from __future__ import annotations

from typing import Any

import torch
from mmdeploy.core import FUNCTION_REWRITER

from mmdeploy_parity.repair.codebases.common import divided, length, switches


@FUNCTION_REWRITER.register_rewriter('mmpretrain.models.classifiers.ImageClassifier.extract_feat')
def image_classifier__extract_feat(self: Any, inputs: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    context = FUNCTION_REWRITER.get_context()
    for axis, kept in zip((3, 2), switches(context).get('center_crop') or ()):
        margin = length(inputs, axis) - kept
        # Half the margin, with a half rounded to even.
        start = divided(margin + 1, 4) + divided(margin + 2, 4)
        inputs = inputs.index_select(axis, start + torch.arange(kept, device=inputs.device))
    return context.origin_func(self, inputs, *args, **kwargs)
