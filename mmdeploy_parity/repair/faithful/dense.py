"""The post-processing of dense heads and of the RPN."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.models import PAAHead
from mmdet.structures.bbox import get_box_tensor

from mmdeploy_parity.explain.causes.export import head_kind
from mmdeploy_parity.repair.faithful import selection
from mmdeploy_parity.repair.faithful.extent import clip
from mmdeploy_parity.repair.faithful.selection import Results, best_pairs, keep_if, rows, take

Levels = Sequence[torch.Tensor]
# Boxes (batch, n, 4), each with one score and one label.
Candidates = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def predict_dense(head: Any, outputs: Sequence[Levels], extent: torch.Tensor) -> Results:
    """Turn a head's raw outputs into detections."""
    kind, cfg = head_kind(head), head.test_cfg
    if kind == 'RPNHead':
        return _proposals(head, *outputs, extent=extent)
    if kind == 'YOLOXHead':
        boxes, scores, labels = _yolox_candidates(head, *outputs)
        cap = selection.result_cap(cfg, reads_max_per_img=False)
        return selection.nms_of_pairs(boxes, scores, labels, cfg.nms, cap)
    if kind == 'YOLOV3Head':
        boxes, scores, labels = _yolov3_candidates(head, *outputs)
    elif kind in ('FoveaHead', 'RepPointsHead'):
        boxes, scores, labels = _point_candidates(head, *outputs)
        # FoveaBox stops at the last pixel's near edge.
        boxes = clip(boxes, None, extent - 1 if kind == 'FoveaHead' else extent)
    else:
        boxes, scores, labels = _anchor_candidates(head, *outputs)
        boxes = clip(boxes, head.bbox_coder, extent)
    # mmdet measures a larger minimum in the original image's pixels, which the graph does not know.
    scores = selection.drop_small(boxes, scores, min(cfg.get('min_bbox_size', -1), 0))
    return selection.nms_of_pairs(boxes, scores, labels, cfg.nms, selection.result_cap(cfg))


def level_priors(head: Any, levels: Levels, **options: Any) -> list[torch.Tensor]:
    sizes = [level.shape[2:] for level in levels]
    priors = head.prior_generator.grid_priors(sizes, dtype=levels[0].dtype, device=levels[0].device, **options)
    return [get_box_tensor(level) for level in priors]


def _class_scores(head: Any, logits: torch.Tensor) -> torch.Tensor:
    # Of mmdet's dense heads, only those with the base class's post-processing ask their loss.
    if head_kind(head) in ('BaseDenseHead', 'RTMDetHead') and getattr(head.loss_cls, 'custom_cls_channels', False):
        scores = head.loss_cls.get_activation(logits.flatten(0, 1))
        return scores.reshape(logits.shape[0], -1, int(scores.shape[1]))
    is_sigmoid = head.use_sigmoid_cls or head_kind(head) in ('FoveaHead', 'GFLHead')
    return logits.sigmoid() if is_sigmoid else logits.softmax(2)[..., :-1]


def _point_candidates(head: Any, cls_scores: Levels, bbox_preds: Levels) -> Candidates:
    cfg, chosen = head.test_cfg, []
    for level, points in enumerate(level_priors(head, cls_scores)):
        scores = _class_scores(head, rows(cls_scores[level], head.cls_out_channels))
        scores, anchors, labels = best_pairs(scores, cfg.score_thr, cfg.get('nms_pre', -1))
        predicted = take(rows(bbox_preds[level], 4), anchors)
        if head_kind(head) == 'FoveaHead':
            offsets = predicted.exp() * predicted.new_tensor([-1, -1, 1, 1]) * head.base_edge_list[level]
        else:
            offsets = predicted * head.point_strides[level]
        chosen.append((points[anchors][..., :2].repeat(1, 1, 2) + offsets, scores, labels))
    boxes, scores, labels = (torch.cat(column, 1) for column in zip(*chosen))
    return boxes, scores, labels


def _anchor_candidates(head: Any, cls_scores: Levels, bbox_preds: Levels, score_factors: Levels = ()) -> Candidates:
    cfg, is_gfl = head.test_cfg, head_kind(head) == 'GFLHead'
    chosen = []
    for level, all_priors in enumerate(level_priors(head, cls_scores)):
        scores = _class_scores(head, rows(cls_scores[level], head.cls_out_channels))
        scores, anchors, labels = best_pairs(scores, cfg.get('score_thr', 0), cfg.get('nms_pre', -1))
        if score_factors:
            scores = scores * take(rows(score_factors[level], 1), anchors).squeeze(2).sigmoid()
        if isinstance(head, PAAHead):  # Of its own post-processing, this much is in the stock export too.
            scores = scores.sqrt()
        width = 4 * (head.reg_max + 1) if is_gfl else head.bbox_coder.encode_size
        priors, deltas = all_priors[anchors], take(rows(bbox_preds[level], width), anchors)
        if is_gfl:
            bins = deltas.reshape(deltas.shape[0], -1, 4, head.reg_max + 1).softmax(3)
            deltas = (bins * head.integral.project).sum(3) * head.prior_generator.strides[level][0]
            priors = head.anchor_center(priors)
        chosen.append((priors, deltas, scores, labels))
    priors, deltas, scores, labels = (torch.cat(column, 1) for column in zip(*chosen))
    return get_box_tensor(head.bbox_coder.decode(priors, deltas)), scores, labels


def _yolox_candidates(head: Any, cls_scores: Levels, bbox_preds: Levels, objectnesses: Levels) -> Candidates:
    def joined(levels: Levels, width: int) -> torch.Tensor:
        return torch.cat([rows(level, width) for level in levels], 1)

    boxes = head._bbox_decode(torch.cat(level_priors(head, cls_scores, with_stride=True)), joined(bbox_preds, 4))
    logits, labels = joined(cls_scores, head.cls_out_channels).max(2)
    scores = logits.sigmoid() * joined(objectnesses, 1).squeeze(2).sigmoid()
    return boxes, keep_if(scores >= head.test_cfg.score_thr, scores), labels


def _yolov3_candidates(head: Any, pred_maps: Levels) -> Candidates:
    cfg = head.test_cfg
    levels = [rows(level, head.num_attrib) for level in pred_maps]
    decoded = [
        head.bbox_coder.decode(priors.unsqueeze(0), torch.cat([level[..., :2].sigmoid(), level[..., 2:4]], 2), stride)
        for level, priors, stride in zip(levels, level_priors(head, pred_maps), head.featmap_strides)
    ]
    boxes, probabilities = torch.cat(decoded, 1), torch.cat(levels, 1)[..., 4:].sigmoid()
    objectness = probabilities[..., :1]
    scores = keep_if(objectness >= cfg.get('conf_thr', -1), probabilities[..., 1:])
    scores, anchors, labels = best_pairs(scores, cfg.get('score_thr', 0), cfg.get('nms_pre', -1))
    return take(boxes, anchors), scores * take(objectness, anchors).squeeze(2), labels


def _proposals(head: Any, cls_scores: Levels, bbox_preds: Levels, *, extent: torch.Tensor) -> Results:
    cfg = head.test_cfg
    chosen = []
    for level, priors in enumerate(level_priors(head, cls_scores)):
        logits = rows(cls_scores[level], head.cls_out_channels)
        # ONNX Runtime's own Sigmoid is too coarse near 0 to rank the weakest proposals.
        scores = 1 / (1 + torch.exp(-logits[..., 0])) if head.use_sigmoid_cls else logits.softmax(2)[..., 0]
        scores, anchors = scores.topk(cfg.nms_pre if cfg.get('nms_pre', -1) > 0 else selection.NO_CAP, dim=1)
        deltas = take(rows(bbox_preds[level], head.bbox_coder.encode_size), anchors)
        chosen.append((priors[anchors], deltas, scores, torch.full_like(anchors, level)))
    priors, deltas, scores, levels = (torch.cat(column, 1) for column in zip(*chosen))
    boxes = clip(get_box_tensor(head.bbox_coder.decode(priors, deltas)), head.bbox_coder, extent)
    scores = selection.drop_small(boxes, scores, cfg.get('min_bbox_size', -1))
    # Each level is a class of its own to NMS.
    by_level = keep_if(levels.unsqueeze(2) == torch.arange(len(chosen), device=levels.device), scores.unsqueeze(2))
    proposals, labels = selection.nms_of_anchors(boxes, by_level, cfg.nms, selection.result_cap(cfg))
    return proposals, torch.zeros_like(labels)
