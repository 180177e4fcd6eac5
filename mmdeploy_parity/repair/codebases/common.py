"""What every codebase's rewriters share: their switches, sizes that stay dynamic, and exact adaptive pooling."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from mmdeploy.core.rewriters.rewriter_utils import Checker
from mmdeploy.utils import Backend, get_backend, is_dynamic_shape

from mmdeploy_parity.upstream import export_patches


class Always(Checker):
    """A rewriter with a condition comes before mmdeploy's own, which has none."""

    def check(self, env: dict) -> bool:
        return True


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


@contextmanager
def restored_functions(context: Any) -> Iterator[None]:
    """Replace what the switches ``pooling``, ``sizes``, ``kernels`` and ``ceil_mode`` are for."""
    restore = switches(context)
    with ExitStack() as stack:
        if restore.get('pooling'):
            stack.enter_context(export_patches.adaptive_pooling_by(partial(_pooled, is_dynamic_shape(context.cfg))))
        if restore and get_backend(context.cfg) == Backend.RKNN:
            stack.enter_context(export_patches.whole_rknn_resizes())
        if restore.get('sizes'):
            stack.enter_context(export_patches.dynamic_unflatten())
        if restore.get('kernels'):
            stack.enter_context(export_patches.kernels_of_fixed_shape())
        if restore.get('ceil_mode'):
            stack.enter_context(export_patches.max_pooling_without_ceil_mode())
        yield


def _pooled(is_dynamic: bool, stock: Callable, input: torch.Tensor, output_size: Any) -> torch.Tensor:
    rows, columns = output_size if isinstance(output_size, (tuple, list)) else (output_size,) * 2
    if rows == columns == 1:
        return stock(input, output_size)
    if is_dynamic:
        return _averaging(input, length(input, 2), rows) @ input @ _averaging(input, length(input, 3), columns).t()
    height, width = map(int, input.shape[2:])
    return _averaging(input, height, int(rows)) @ input @ _averaging(input, width, int(columns)).t()


def _averaging(features: torch.Tensor, cells: Any, bins: Any) -> torch.Tensor:
    """Return a row of weights for each bin. A bin holds every cell that it touches."""
    starts = torch.arange(cells, device=features.device)[None] * bins
    bin_starts = torch.arange(bins, device=features.device)[:, None] * cells
    touches = ((starts + bins > bin_starts) & (starts < bin_starts + cells)).to(features.dtype)
    return touches / touches.sum(1, keepdim=True)
