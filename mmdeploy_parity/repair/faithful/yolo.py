"""The post-processing that all of mmyolo's box heads share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from mmdeploy_parity.repair.faithful import selection
from mmdeploy_parity.repair.faithful.selection import Results, best_pairs, rows, take

Levels = Sequence[torch.Tensor]
_DEFAULT_NMS_PRE = 100_000


def predict_yolo(head: Any, outputs: Sequence[Levels], frame: torch.Tensor | None) -> Results:
    """Turn a head's raw outputs into detections.

    Args:
        frame: The corners of each image within the input, (batch, 1, 4). With None, boxes are not clipped.
    """
    cfg = head.test_cfg
    boxes, scores = _decode(head, *outputs)
    threshold, count = cfg.get('score_thr', -1), cfg.get('nms_pre', _DEFAULT_NMS_PRE)
    if cfg.multi_label:
        scores, anchors, labels = best_pairs(scores, threshold, count)
    else:
        best, classes = scores.max(2, keepdim=True)
        scores, anchors, _ = best_pairs(best, threshold, count)
        labels = take(classes, anchors).squeeze(2)
    boxes = take(boxes, anchors)
    scores = selection.drop_small(boxes, scores, min(cfg.get('min_bbox_size', -1), 0))
    cap = selection.result_cap(cfg, reads_max_per_img=not cfg.get('yolox_style', False))
    found, labels = selection.nms_of_pairs(boxes, scores, labels, cfg.nms, cap)
    if frame is None:
        return found, labels
    near, far = frame[..., :2].repeat(1, 1, 2), frame[..., 2:].repeat(1, 1, 2)
    corners = torch.min(torch.max(found[..., :4], near), far)
    scores = found[..., 4:]
    return torch.cat([selection.keep_if(scores > 0, corners), scores], 2), labels


def _decode(head: Any, cls_scores: Levels, bbox_preds: Levels, objectnesses: Levels = ()) -> Results:
    """Return every anchor's box, and its score for each class."""

    def joined(levels: Levels, width: int) -> torch.Tensor:
        return torch.cat([rows(level, width) for level in levels], 1)

    first = cls_scores[0]
    sizes = [level.shape[2:] for level in cls_scores]
    priors = head.prior_generator.grid_priors(sizes, dtype=first.dtype, device=first.device)
    strides = [torch.ones_like(level[:, 0]) * stride for level, stride in zip(priors, head.featmap_strides)]
    boxes = head.bbox_coder.decode(torch.cat(priors).unsqueeze(0), joined(bbox_preds, 4), torch.cat(strides))
    scores = joined(cls_scores, head.num_classes).sigmoid()
    return boxes, scores * joined(objectnesses, 1).sigmoid() if objectnesses else scores
