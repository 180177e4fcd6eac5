"""What every codebase's rewriters share: their switches, sizes that stay dynamic, and exact adaptive pooling."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from mmdeploy.core import FUNCTION_REWRITER


def switches(context: Any) -> Mapping[str, Any]:
    return context.cfg.get('codebase_config', {}).get('restore') or {}


def length(tensor: torch.Tensor, axis: int) -> torch.Tensor:
    """Return a size as a tensor. It is one already while the model is traced, and then stays dynamic."""
    size = tensor.shape[axis]
    return (size if isinstance(size, torch.Tensor) else torch.tensor(size)).to(tensor.device)


def divided(dividend: torch.Tensor, divisor: Any) -> torch.Tensor:
    """Divide whole numbers that are not negative."""
    return torch.div(dividend, divisor, rounding_mode='trunc')


def at_most(values: torch.Tensor, limit: Any) -> torch.Tensor:
    """ONNX has no Min or Clip for whole numbers before opset 12."""
    return values - (values - limit) * (values > limit).long()


@FUNCTION_REWRITER.register_rewriter('torch.nn.AdaptiveAvgPool2d.forward')
def adaptive_avg_pool__forward(self: Any, features: torch.Tensor) -> torch.Tensor:
    context = FUNCTION_REWRITER.get_context()
    rows, columns = (self.output_size,) * 2 if isinstance(self.output_size, int) else self.output_size
    if not switches(context).get('pooling') or rows == columns == 1:
        return context.origin_func(self, features)
    return _averaging(features, 2, rows) @ features @ _averaging(features, 3, columns).t()


def _averaging(features: torch.Tensor, axis: int, bins: int) -> torch.Tensor:
    """Return a row of weights for each bin. A bin holds every cell that it touches."""
    cells = length(features, axis)
    starts = torch.arange(cells, device=features.device)[None] * bins
    bin_starts = torch.arange(bins, device=features.device)[:, None] * cells
    touches = ((starts + bins > bin_starts) & (starts < bin_starts + cells)).to(features.dtype)
    return touches / touches.sum(1, keepdim=True)
