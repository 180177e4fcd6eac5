"""The graph follows the head's own ``predict``, as far as the switches under ``restore`` say.

Those of a top-down estimator are ``flip_indices``, ``keypoint_indices`` and ``activation``. Those of RTMO and
YOLOX-Pose are ``clipping`` and ``empty_rows``.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from mmdeploy.core import FUNCTION_REWRITER
from mmengine.structures import BaseDataElement

from mmdeploy_parity.repair.codebases.common import restored_functions, switches
from mmdeploy_parity.upstream.export_patches import nms_results


@FUNCTION_REWRITER.register_rewriter('mmpose.models.pose_estimators.base.BasePoseEstimator._forward')
def pose_estimator___forward(self: Any, inputs: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    context = FUNCTION_REWRITER.get_context()
    restore = switches(context)
    with restored_functions(context):
        if restore.get('clipping') or restore.get('empty_rows'):
            return _people(lambda: context.origin_func(self, inputs), inputs, restore)
        if restore.get('flip_indices') or restore.get('activation'):
            outputs = _undecoded(self, inputs, restore.get('flip_indices'))
        else:
            outputs = context.origin_func(self, inputs)
    kept = restore.get('keypoint_indices')
    if not kept:
        return outputs
    return outputs[:, list(kept)] if isinstance(outputs, torch.Tensor) else tuple(one[:, list(kept)] for one in outputs)


def _undecoded(model: Any, inputs: torch.Tensor, flip_indices: list[int] | None) -> Any:
    """Run the head's own prediction, with its flip test if there are indices, and stop where it would decode."""
    head = copy.copy(model.head)
    head.decode = lambda outputs: outputs
    if type(head).forward.__name__ == 'mspn_head__forward':
        # mmdeploy's forward of MSPN and CPM gives the last stage alone, where predict expects a list of stages.
        head.forward = lambda features: [model.head.forward(features)]
    features = model.extract_feat(inputs)
    if flip_indices:
        features = [features, model.extract_feat(inputs.flip(-1))]
    size = int(inputs.shape[3]), int(inputs.shape[2])
    metadata = BaseDataElement(metainfo=dict(flip_indices=list(flip_indices or ()), input_size=size))
    test_cfg = dict(model.test_cfg, flip_test=bool(flip_indices), output_heatmaps=False)
    outputs = head.predict(features, [metadata], test_cfg=test_cfg)
    # A head that regresses points adds an axis for the objects, and so does mmdeploy's wrapper.
    return outputs[:, 0] if type(head.decoder).__name__.endswith('RegressionLabel') else outputs


def _people(export: Callable[[], Any], inputs: torch.Tensor, restore: Mapping[str, Any]) -> Any:
    """Return the boxes with their scores, and the keypoints."""
    with nms_results() as selections:
        dets, keypoints = export()
    boxes = dets[..., :4]
    if restore.get('clipping'):
        corner = boxes.new_tensor([int(inputs.shape[3]), int(inputs.shape[2])] * 2)
        boxes = torch.min(boxes.clamp(min=0), corner)
    # NMS gives the rows that fill its result a score of 0, which the head's rewriter loses.
    scored = selections[0][0] if restore.get('empty_rows') else dets
    return torch.cat([boxes, scored[..., 4:]], 2), keypoints
