"""The second stage of R-CNNs and their cascades."""

from __future__ import annotations

from typing import Any

import torch
from mmdet.models.roi_heads import CascadeRoIHead, HybridTaskCascadeRoIHead
from mmdet.structures.bbox import get_box_tensor

from mmdeploy_parity.repair.faithful import selection
from mmdeploy_parity.repair.faithful.extent import clip
from mmdeploy_parity.repair.faithful.selection import Results, keep_if


def predict_rois(roi_head: Any, features: Any, proposals: torch.Tensor, extent: torch.Tensor, metas: list) -> tuple:
    """Turn (batch, n, 5) proposals into detections, with masks if the head predicts them."""
    is_hybrid = isinstance(roi_head, HybridTaskCascadeRoIHead)
    context = dict(semantic_feat=roi_head.semantic_head(features)[1]) if is_hybrid and roi_head.with_semantic else {}
    results = _predict_boxes(roi_head, features, proposals, extent, context)
    if not roi_head.with_mask:
        return results
    if not isinstance(roi_head, CascadeRoIHead):
        return roi_head.predict_mask(features, metas, results)
    rois = _as_rois(results[0][..., :4])
    if is_hybrid:
        stages = roi_head._mask_forward(-1, features, rois, training=False, **context)['mask_preds']
    else:
        stages = [roi_head._mask_forward(stage, features, rois)['mask_preds'] for stage in range(roi_head.num_stages)]
    mean = torch.stack(stages).sigmoid().mean(0)
    # The mask head takes logits. The clamp keeps them finite.
    mean = mean.clamp(1e-7, 1 - 1e-7)
    masks = roi_head.mask_head[-1].predict_by_feat(torch.log(mean / (1 - mean)), results, metas, roi_head.test_cfg)
    return (*results, masks.reshape(*results[1].shape, *masks.shape[-2:]))


def _as_rois(boxes: torch.Tensor) -> torch.Tensor:
    images = torch.arange(boxes.shape[0], device=boxes.device).to(boxes.dtype).view(-1, 1, 1)
    return torch.cat([images + torch.zeros_like(boxes[..., :1]), boxes], 2).reshape(-1, 5)


def _predict_boxes(
    roi_head: Any, features: Any, proposals: torch.Tensor, extent: torch.Tensor, context: dict
) -> Results:
    is_cascade = isinstance(roi_head, CascadeRoIHead)
    heads = list(roi_head.bbox_head) if is_cascade else [roi_head.bbox_head]
    batch, boxes, stage_logits = proposals.shape[0], proposals[..., :4], []
    for stage, head in enumerate(heads):
        outputs = roi_head._bbox_forward(*([stage] if is_cascade else []), features, _as_rois(boxes), **context)
        stage_logits.append(outputs['cls_score'])
        deltas = outputs['bbox_pred'].reshape(batch, boxes.shape[1], -1)
        if head is not heads[-1] and not head.reg_class_agnostic:
            merits = outputs['cls_score']
            merits = head.loss_cls.get_activation(merits) if head.custom_activation else merits
            top_class = merits[:, :-1].argmax(1).reshape(batch, -1, 1)
            deltas = deltas.gather(2, 4 * top_class + torch.arange(4, device=deltas.device))
        decoded = get_box_tensor(head.bbox_coder.decode(boxes, deltas))
        boxes = clip(decoded.reshape(batch, -1, 4), head.bbox_coder, extent)

    head, cfg = heads[-1], roi_head.test_cfg
    scores = _probabilities(head, sum(stage_logits) / len(heads)).reshape(batch, -1, head.num_classes)
    # The rows of zeros that pad the proposals are no proposals.
    scores = keep_if((scores > cfg.score_thr) & (proposals[..., 4:] > 0), scores)
    if head.reg_class_agnostic:
        return selection.nms_of_anchors(boxes, scores, cfg.nms, selection.result_cap(cfg))
    labels = torch.arange(head.num_classes, device=scores.device) + torch.zeros_like(scores, dtype=torch.long)
    return selection.nms_of_pairs(boxes, scores.flatten(1), labels.flatten(1), cfg.nms, selection.result_cap(cfg))


def _probabilities(head: Any, logits: torch.Tensor) -> torch.Tensor:
    probabilities = head.loss_cls.get_activation(logits) if head.custom_cls_channels else logits.softmax(1)
    return probabilities[:, : head.num_classes]
