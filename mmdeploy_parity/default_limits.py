"""The default of each field of a tolerance, by precision. docs/tasks.md has the measurements behind them."""

from __future__ import annotations

from typing import Any

DEFAULT_LIMITS: dict[str, dict[str, Any]] = {
    'fp32': dict(),
    'fp16': dict(
        max_shift_px=None, min_iou=0.95, max_score_delta=0.01, min_mask_iou=0.95, min_share=0.98, max_relative_l2=2e-2
    ),
    'int8': dict(
        max_shift_px=None, min_iou=0.90, max_score_delta=0.05, min_mask_iou=0.90, min_share=0.90, max_relative_l2=1e-1
    ),
}
