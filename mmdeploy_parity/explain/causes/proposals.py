"""Causes in a two-stage detector's proposals and in the head that refines them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from mmdeploy_parity.explain.causes.base import Cause, NoRepair, Repair
from mmdeploy_parity.explain.causes.detector import (
    MMDET_REWRITERS,
    DetectorCause,
    RestoredCause,
    exact_roi_align,
    faithful_repair,
    intercept,
)
from mmdeploy_parity.explain.causes.export import ExportedDetector, Head
from mmdeploy_parity.explain.causes.seams import Instances, after_nms, before_nms
from mmdeploy_parity.models.reference import Imitation


class _ProposalCause(RestoredCause):
    source = f'{MMDET_REWRITERS}/dense_heads/rpn_head.py'
    advice = 'Run with --fix, which exports the proposals as mmdet makes them.'

    def find_head(self, export: ExportedDetector) -> Head | None:
        return export.head('RPNHead')


class RpnNmsAcrossLevels(_ProposalCause):
    id = 'rpn_nms_across_levels'
    summary = 'Proposals of all pyramid levels share one NMS'
    description = (
        'The export runs one NMS over the proposals of all pyramid levels, where mmdet suppresses within each level. '
        'The second stage gets fewer proposals, and refines other ones into slightly different boxes.'
    )

    def patch(self, head: Head, export: ExportedDetector) -> AbstractContextManager:
        def merge_levels(proposals: Instances) -> Instances:
            proposals.level_ids = torch.zeros_like(proposals.level_ids)
            return proposals

        return before_nms(head, merge_levels)


class RpnScoreThr(_ProposalCause):
    id = 'rpn_score_thr'
    summary = 'Low-scoring proposals are dropped'
    description = (
        "The export drops the proposals that score under the deploy config's score_threshold. mmdet keeps them, and "
        'its second stage turns some into confident detections.'
    )
    advice = 'Run with --fix, or set score_threshold=0 under codebase_config.post_processing.'

    def find_head(self, export: ExportedDetector) -> Head | None:
        head = super().find_head(export)
        return head if head and self._threshold(head, export) > 0 else None

    def patch(self, head: Head, export: ExportedDetector) -> AbstractContextManager:
        return before_nms(head, lambda proposals: proposals[proposals.scores > self._threshold(head, export)])

    def warn(self, head: Head, export: ExportedDetector) -> str | None:
        return f'the export drops proposals under {self._threshold(head, export):g}, which mmdet keeps'

    @staticmethod
    def _threshold(head: Head, export: ExportedDetector) -> float:
        return head.test_cfg.get('score_thr', export.post_processing.get('score_threshold', 0))


class RpnDummyProposal(_ProposalCause):
    id = 'rpn_dummy_proposal'
    summary = 'A row of zeros is taken for a proposal'
    description = (
        'The exported NMS appends a row of zeros to its result. The second stage takes that row for a proposal, and '
        'can turn it into a box in the top left corner.'
    )
    source = 'mmdeploy/mmcv/ops/nms.py'

    def patch(self, head: Head, export: ExportedDetector) -> AbstractContextManager:
        def append_zeros(proposals: Instances) -> Instances:
            if len(proposals) >= head.test_cfg.get('max_per_img', export.post_processing.get('keep_top_k', 0)):
                return proposals
            padded = {key: torch.cat([rows, rows.new_zeros(1, *rows.shape[1:])]) for key, rows in proposals.items()}
            return type(proposals)(**padded)

        return after_nms(head, append_zeros)


class ArgmaxClassBox(RestoredCause):
    id = 'argmax_class_box'
    summary = 'Every class gets the box of the top class'
    description = (
        'mmdet regresses a box for each class of a proposal. The export gives every class the box of the top class.'
    )
    source = f'{MMDET_REWRITERS}/roi_heads/bbox_head.py'
    advice = 'Run with --fix, which keeps a box for each class.'

    def find_head(self, export: ExportedDetector) -> Head | None:
        head = export.head('BBoxHead')
        return head if head and not head.module.reg_class_agnostic and head.module.num_classes > 1 else None

    def patch(self, head: Head, export: ExportedDetector) -> AbstractContextManager:
        classes = head.module.num_classes

        def around(predict: Callable, cls_score: torch.Tensor, bbox_pred: torch.Tensor, **others: Any) -> Instances:
            if len(cls_score):
                top_class = cls_score[:, :classes].argmax(1)
                deltas = bbox_pred.view(len(bbox_pred), classes, -1)[torch.arange(len(bbox_pred)), top_class]
                bbox_pred = deltas.repeat(1, classes)
            return predict(cls_score=cls_score, bbox_pred=bbox_pred, **others)

        return intercept(head.module, '_predict_by_feat_single', around)


class RoiAlignMinSize(DetectorCause):
    id = 'roi_align_min_size'
    summary = 'RoiAlign enlarges thin proposals'
    description = (
        "Below opset 16, ONNX's RoiAlign enlarges a region to at least one cell of the feature map, so thin "
        'proposals get other features than in mmcv.'
    )
    source = 'mmdeploy/mmcv/ops/roi_align.py'
    advice = 'Run with --fix, or set opset_version=16.'
    step = 'exporter or runtime'

    def locate(self, export: ExportedDetector) -> str | None:
        config = export.deployment.ir_config
        if config.get('type', 'onnx') != 'onnx' or config.get('opset_version', 11) >= 16:
            return None
        return next((path.partition('.roi_layers')[0] for path in _aligned_layers(export.model)), None)

    def repair(self, export: ExportedDetector) -> Repair:
        return Repair(exact_roi_align(export))

    def imitate(self, export: ExportedDetector) -> Imitation:
        def enlarge(cell: float, align: Callable, rois: torch.Tensor, **others: Any) -> torch.Tensor:
            far_corner = torch.maximum(rois[:, 3:], rois[:, 1:3] + cell)
            return align(rois=torch.cat([rois[:, :3], far_corner], 1), **others)

        @contextmanager
        def patch(model: Any) -> Iterator[None]:
            with ExitStack() as stack:
                for layer in _aligned_layers(model).values():
                    stack.enter_context(intercept(layer, 'forward', partial(enlarge, 1 / layer.spatial_scale)))
                yield

        return Imitation(self.id, patch=patch)


def _aligned_layers(model: Any) -> dict[str, Any]:
    from mmcv.ops import RoIAlign

    return {path: module for path, module in model.named_modules() if isinstance(module, RoIAlign) and module.aligned}


class SigmoidTail(Cause):
    id = 'sigmoid_tail'
    summary = 'An inexact Sigmoid reorders weak proposals'
    description = (
        "ONNX Runtime's Sigmoid is inexact near 0, so a two-stage detector's weakest proposals come in another order, "
        'and NMS keeps other ones.'
    )
    source = "ONNX Runtime's Sigmoid operator"
    advice = 'Run with --fix, which computes the scores exactly.'

    def repair(self, export: ExportedDetector) -> Repair | NoRepair:
        return faithful_repair(export, export.head('RPNHead'))
