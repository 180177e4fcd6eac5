"""The default of each field of a tolerance. docs/score.md has the measurements behind them."""

from __future__ import annotations

from typing import Any

Limits = dict[str, dict[str, Any]]

# By precision, for a detector and for raw tensors.
DEFAULT_LIMITS: Limits = {
    'fp32': dict(max_borderline=0.1, max_pooled_l2=1e-4, max_signal_error=0.1),
    'fp16': dict(
        max_shift_px=None,
        min_iou=0.95,
        max_score_delta=0.01,
        min_mask_iou=0.95,
        min_share=0.98,
        max_relative_l2=0.02,
        max_borderline=0.1,
        max_loss=0.02,
        max_box_bias=0.01,
        max_score_bias=0.01,
        min_mean_iou=0.97,
        max_pooled_l2=0.02,
        max_signal_error=0.1,
        undecided_factor=2.5,
    ),
    'int8': dict(
        max_shift_px=None,
        min_iou=0.9,
        max_score_delta=0.05,
        min_mask_iou=0.9,
        min_share=0.9,
        max_relative_l2=0.1,
        max_borderline=0.1,
        max_loss=0.1,
        max_box_bias=0.03,
        max_score_bias=0.05,
        min_mean_iou=0.8,
        max_pooled_l2=0.05,
        max_signal_error=0.1,
        undecided_factor=8,
    ),
}

# What the other tasks put in their place. Each measures its drift in its own way.
TASK_LIMITS: dict[str, Limits] = {
    'classification': dict(fp32=dict(max_loss=0, max_drift=0.001), fp16=dict(max_drift=0.02), int8=dict(max_drift=0.2)),
    'segmentation': dict(fp32=dict(max_loss=0.002)),
    'keypoints': dict(fp32=dict(max_loss=0, max_drift=1e-4), fp16=dict(max_drift=0.005), int8=dict(max_drift=0.03)),
    'text': dict(fp32=dict(max_loss=0)),
    'embedding': dict(fp32=dict(max_loss=0, max_drift=1e-6), fp16=dict(max_drift=0.002), int8=dict(max_drift=0.05)),
}
TASK_LIMITS.update(multi_label=TASK_LIMITS['classification'], poses=TASK_LIMITS['keypoints'])

# A label map is judged whole, and its classes have far more pixels than one object's mask.
STRICT_LIMITS: Limits = {'segmentation': dict(min_mask_iou=0.999)}
