"""The post-processing of single-stage instance segmentation: RTMDet-Ins, CondInst and SOLO."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from mmdeploy.codebase.mmdet.models.dense_heads import rtmdet_ins_head
from mmdet.models.layers import matrix_nms
from torch.nn import functional

from mmdeploy_parity.explain.causes.export import head_kind
from mmdeploy_parity.repair.faithful import selection
from mmdeploy_parity.repair.faithful.dense import Levels, level_priors
from mmdeploy_parity.repair.faithful.extent import clip
from mmdeploy_parity.repair.faithful.selection import best_pairs, keep_if, rows, take
from mmdeploy_parity.upstream.mmdet_fixes import let_masks_export_on_cpu

_SOLO_MASK_STRIDE = 4


def predict_rtmdet_ins(head: Any, outputs: Sequence[Any], extent: torch.Tensor) -> tuple:
    """Return detections, and their masks' probabilities at the input's size."""
    cls_scores, bbox_preds, kernel_preds, mask_feat = outputs
    # mmdet measures a larger minimum in the original image's pixels, which the graph does not know.
    min_size = min(head.test_cfg.get('min_bbox_size', -1), 0)
    found, labels, priors, kernels = _detect(head, cls_scores, bbox_preds, (), kernel_preds, extent, min_size)
    let_masks_export_on_cpu()
    logits = rtmdet_ins_head._mask_predict_by_feat_single(head, mask_feat, kernels, priors)
    logits = functional.interpolate(logits, scale_factor=head.prior_generator.strides[0][0], mode='bilinear')
    return found, labels, logits.sigmoid()


def predict_condinst(head: Any, outputs: Sequence[Levels], extent: torch.Tensor) -> dict[str, torch.Tensor]:
    """Return the detections in the form that mmdeploy's rewriter of the mask head reads."""
    cls_scores, bbox_preds, centerness, param_preds = outputs
    min_size = head.test_cfg.get('min_bbox_size', -1)
    found, labels, priors, kernels = _detect(head, cls_scores, bbox_preds, centerness, param_preds, extent, min_size)
    return dict(dets=found, labels=labels, param_preds=kernels, points=priors[..., :2], strides=priors[..., 2])


def _detect(
    head: Any,
    cls_scores: Levels,
    bbox_preds: Levels,
    score_factors: Levels,
    kernel_preds: Levels,
    extent: torch.Tensor,
    min_size: float,
) -> tuple[torch.Tensor, ...]:
    """Return the detections and their labels, each with its point and stride, and the kernel that draws its mask."""
    cfg, chosen = head.test_cfg, []
    for level, all_priors in enumerate(level_priors(head, cls_scores, with_stride=True)):
        logits = rows(cls_scores[level], head.cls_out_channels)
        scores = logits.sigmoid() if head.use_sigmoid_cls else logits.softmax(2)[..., :-1]
        scores, anchors, labels = best_pairs(scores, cfg.get('score_thr', 0), cfg.get('nms_pre', -1))
        if score_factors:
            scores = scores * take(rows(score_factors[level], 1), anchors).squeeze(2).sigmoid()
        kernels = take(rows(kernel_preds[level], int(kernel_preds[level].shape[1])), anchors)
        chosen.append((all_priors[anchors], take(rows(bbox_preds[level], 4), anchors), kernels, scores, labels))
    priors, distances, kernels, scores, labels = (torch.cat(column, 1) for column in zip(*chosen))
    boxes = clip(head.bbox_coder.decode(priors[..., :2], distances), head.bbox_coder, extent)
    scores = selection.drop_small(boxes, scores, min_size)
    found, kept = selection.survivors(boxes, scores, labels, cfg.nms, selection.result_cap(cfg))
    return found, labels.gather(1, kept), take(priors, kept), take(kernels, kept)


def predict_solo(head: Any, outputs: Sequence[Any], input_shape: Any, *, enlarges: bool) -> tuple:
    """Return the instances of one image, which is all that mmdeploy's export of SOLO serves.

    Args:
        enlarges: Whether the masks get the input's size. If not, each has the whole input as its box, to be pasted in.
    """
    cfg = head.test_cfg
    maps, masks = _solov2_cells(head, *outputs) if head_kind(head) == 'SOLOV2Head' else _solo_cells(*outputs)
    levels = [rows(level, head.cls_out_channels)[0] for level in maps]
    least_areas = torch.cat([torch.ones_like(level[:, 0]) * stride for level, stride in zip(levels, head.strides)])
    shapes = (masks > cfg.mask_thr).to(masks.dtype)
    areas = shapes.sum((1, 2))
    quality = keep_if(areas > least_areas, (masks * shapes).sum((1, 2)) / areas.clamp(min=1))
    scores = torch.cat(levels)
    scores = keep_if(scores > cfg.score_thr, scores) * quality.unsqueeze(1)
    scores, cells, labels = (values[0] for values in best_pairs(scores.unsqueeze(0), 0, cfg.nms_pre))
    # A dropped candidate gets no pixels, so that it overlaps nothing.
    shapes = keep_if((scores > 0).view(-1, 1, 1), shapes[cells])
    scores, labels, _, kept = matrix_nms.mask_matrix_nms(
        shapes,
        labels,
        scores,
        filter_thr=cfg.filter_thr,
        nms_pre=selection.NO_CAP,
        max_num=cfg.max_per_img if cfg.max_per_img > 0 else selection.NO_CAP,
        kernel=cfg.kernel,
        sigma=cfg.sigma,
        mask_area=shapes.sum((1, 2)),
    )
    masks, zeros = masks[cells[kept]].unsqueeze(0), torch.zeros_like(scores)
    height, width = (0, 0) if enlarges else input_shape
    if enlarges:
        stride = getattr(head, 'mask_stride', _SOLO_MASK_STRIDE)
        masks = functional.interpolate(masks, scale_factor=stride, mode='bilinear')
    found = torch.stack([zeros, zeros, zeros + width, zeros + height, scores], 1)
    return found.unsqueeze(0), labels.unsqueeze(0), masks


def _solo_cells(mask_preds: Levels, cls_scores: Levels) -> tuple[Levels, torch.Tensor]:
    """Return the score maps, and a mask for each of their cells."""
    return cls_scores, torch.cat(list(mask_preds), 1).squeeze(0)


def _solov2_cells(
    head: Any, kernel_preds: Levels, cls_logits: Levels, mask_feats: torch.Tensor
) -> tuple[Levels, torch.Tensor]:
    peaks = []
    for level in cls_logits:
        scores = level.sigmoid()
        neighbours = functional.max_pool2d(scores, 2, stride=1, padding=1)[:, :, :-1, :-1]
        peaks.append(keep_if(neighbours == scores, scores))
    kernels = torch.cat([rows(level, head.kernel_out_channels)[0] for level in kernel_preds])
    side = head.dynamic_conv_size
    kernels = kernels.reshape(sum(grid**2 for grid in head.num_grids), head.kernel_out_channels // side**2, side, side)
    return peaks, functional.conv2d(mask_feats, kernels).squeeze(0).sigmoid()
