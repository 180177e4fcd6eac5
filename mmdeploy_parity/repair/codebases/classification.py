"""``restore=dict(center_crop=(width, height), activation=True)``: the graph crops, and scores as the head does."""

from __future__ import annotations

from typing import Any

import torch
from mmdeploy.codebase.mmpretrain.models.classifiers.base import base_classifier__forward
from mmdeploy.core import FUNCTION_REWRITER

from mmdeploy_parity.repair.codebases.common import Always, divided, length, restored_functions, switches


@FUNCTION_REWRITER.register_rewriter('mmpretrain.models.classifiers.ImageClassifier.forward', extra_checkers=Always())
def image_classifier__forward(self: Any, inputs: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    context = FUNCTION_REWRITER.get_context()
    for axis, kept in zip((3, 2), switches(context).get('center_crop') or ()):
        margin = length(inputs, axis) - kept
        # Half the margin, with a half rounded to even.
        start = divided(margin + 1, 4) + divided(margin + 2, 4)
        inputs = inputs.index_select(axis, start + torch.arange(kept, device=inputs.device))
    with restored_functions(context):
        if switches(context).get('activation'):
            return torch.stack([found.pred_score for found in self.head.predict(self.extract_feat(inputs))])
        return base_classifier__forward(self, inputs)
