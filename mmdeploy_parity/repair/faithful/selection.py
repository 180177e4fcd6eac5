"""mmdet's ways of choosing among candidates, for a whole batch. A candidate is dropped by giving it the score 0."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from mmdeploy.mmcv.ops import ONNXNMSop

NO_CAP = 1 << 30
# Rows of (x1, y1, x2, y2, score) by falling score and padded with zeros, and their labels: mmdeploy's outputs.
Results = tuple[torch.Tensor, torch.Tensor]


def rows(level: torch.Tensor, width: int) -> torch.Tensor:
    """Turn a (batch, anchors * width, H, W) map into (batch, anchors * H * W, width)."""
    return level.permute(0, 2, 3, 1).reshape(level.shape[0], -1, width)


def take(values: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """Pick the rows (batch, k) from (batch, n, width)."""
    return values.gather(1, indices.unsqueeze(2).expand(-1, -1, int(values.shape[2])))


def keep_if(condition: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    return scores * condition.to(scores.dtype)


def best_pairs(scores: torch.Tensor, threshold: float, count: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Keep the ``count`` best (anchor, class) pairs of (batch, anchors, classes) that score over ``threshold``.

    Returns:
        The pairs' scores, anchors and labels, each (batch, count).
    """
    classes, count = int(scores.shape[2]), count if count > 0 else NO_CAP
    # Only the best anchors can hold the best pairs, and ranking them first spares ranking every pair.
    anchors = scores.amax(2).topk(count, dim=1, sorted=False)[1]
    best, pairs = take(scores, anchors).flatten(1).topk(count, dim=1, sorted=False)
    positions = torch.div(pairs, classes, rounding_mode='trunc')
    return keep_if(best > threshold, best), anchors.gather(1, positions), pairs - positions * classes


def drop_small(boxes: torch.Tensor, scores: torch.Tensor, size: float) -> torch.Tensor:
    if size < 0:
        return scores
    return keep_if((boxes[..., 2:] - boxes[..., :2]).amin(2) > size, scores)


def suppress(boxes: torch.Tensor, scores: torch.Tensor, nms: Mapping[str, Any], cap: int) -> torch.Tensor:
    """Run NMS on (batch, n, 4) and (batch, n, groups), and return rows of (image, group, candidate)."""
    if nms.get('offset'):
        boxes = boxes + boxes.new_tensor([0, 0, 1, 1])
    limits = torch.tensor([nms['iou_threshold']]), torch.tensor([float(nms.get('score_threshold', 0))])
    return ONNXNMSop.apply(boxes, scores.transpose(1, 2), cap if cap > 0 else NO_CAP, *limits)


def collect(images: torch.Tensor, found: torch.Tensor, labels: torch.Tensor, batch: int, cap: int) -> Results:
    """Sort the survivors of a whole batch, (n, 5) with their images and labels, into a row for each image."""
    # One row of zeros pads the result, which is thus never empty.
    found = torch.cat([found, found.new_zeros(1, 5)])
    labels, images = (torch.cat([values, values.new_zeros(1)]) for values in (labels, images))
    own = images.unsqueeze(0) == torch.arange(batch, device=images.device).unsqueeze(1)
    scores, order = keep_if(own, found[:, 4].unsqueeze(0)).topk(cap if cap > 0 else NO_CAP, dim=1)
    real = scores > 0
    return keep_if(real.unsqueeze(2), found[order]), keep_if(real, labels[order])


def result_cap(cfg: Mapping[str, Any], *, reads_max_per_img: bool = True) -> int:
    caps = [cfg['nms'].get('max_num', -1), cfg.get('max_per_img', -1) if reads_max_per_img else -1]
    return min((cap for cap in caps if cap > 0), default=-1)


def nms_of_anchors(boxes: torch.Tensor, scores: torch.Tensor, nms: Mapping[str, Any], cap: int) -> Results:
    """Select among (batch, n, 4) boxes, each with a score for every class."""
    if nms.get('class_agnostic'):  # An anchor's best class suppresses its others.
        best, labels = scores.max(2)
        return nms_of_pairs(boxes, best, labels, nms, cap)
    images, labels, indices = suppress(boxes, scores, nms, cap).unbind(1)
    found = torch.cat([boxes[images, indices], scores[images, indices, labels].unsqueeze(1)], 1)
    return collect(images, found, labels, boxes.shape[0], cap)


def nms_of_pairs(
    boxes: torch.Tensor, scores: torch.Tensor, labels: torch.Tensor, nms: Mapping[str, Any], cap: int
) -> Results:
    """Select among (batch, n, 4) boxes, each with one score and one label."""
    found, kept = survivors(boxes, scores, labels, nms, cap)
    return found, keep_if(found[..., 4] > 0, labels.gather(1, kept))


def survivors(
    boxes: torch.Tensor, scores: torch.Tensor, labels: torch.Tensor, nms: Mapping[str, Any], cap: int
) -> Results:
    """Do as `nms_of_pairs`, but return each survivor's place among the candidates, and not its label."""
    apart = boxes
    if not nms.get('class_agnostic'):  # Boxes of different classes are moved apart, as in mmcv.
        apart = boxes + labels.unsqueeze(2).to(boxes.dtype) * (boxes.max() + 1)
    images, _, indices = suppress(apart, scores.unsqueeze(2), nms, cap).unbind(1)
    found = torch.cat([boxes, scores.unsqueeze(2)], 2)[images, indices]
    return collect(images, found, indices, boxes.shape[0], cap)
