"""``restore=dict(flip_indices=[...], keypoint_indices=[...])``: the graph follows the model's ``test_cfg``."""

from __future__ import annotations

import copy
from typing import Any

import torch
from mmdeploy.core import FUNCTION_REWRITER
from mmengine.structures import BaseDataElement

from mmdeploy_parity.repair.codebases.common import switches


@FUNCTION_REWRITER.register_rewriter('mmpose.models.pose_estimators.base.BasePoseEstimator._forward')
def pose_estimator___forward(self: Any, inputs: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    context = FUNCTION_REWRITER.get_context()
    flip_indices, kept = (switches(context).get(name) for name in ('flip_indices', 'keypoint_indices'))
    outputs = _with_mirror_image(self, inputs, flip_indices) if flip_indices else context.origin_func(self, inputs)
    if not kept:
        return outputs
    return outputs[:, list(kept)] if isinstance(outputs, torch.Tensor) else tuple(one[:, list(kept)] for one in outputs)


def _with_mirror_image(model: Any, inputs: torch.Tensor, flip_indices: list[int]) -> Any:
    """Run the head's own flip test, and stop where it would decode."""
    head = copy.copy(model.head)
    head.decode = lambda outputs: outputs
    features = [model.extract_feat(inputs), model.extract_feat(inputs.flip(-1))]
    metadata = BaseDataElement(metainfo=dict(flip_indices=list(flip_indices)))
    return head.predict(features, [metadata], test_cfg=dict(model.test_cfg, flip_test=True, output_heatmaps=False))
