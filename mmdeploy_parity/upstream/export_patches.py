"""Patches of torch and mmdeploy that a repaired export makes while the model is traced."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from mmdeploy.core import FUNCTION_REWRITER
from torch.nn import functional
from torch.nn.modules.utils import _pair

from mmdeploy_parity.upstream.patching import replaced


def adaptive_pooling_by(pool: Callable) -> AbstractContextManager:
    """Call ``pool(stock, input, output_size)``. A second rewriter of the function could not fall back on mmdeploy's."""
    return replaced(functional, 'adaptive_avg_pool2d', partial(pool, functional.adaptive_avg_pool2d))


def dynamic_unflatten() -> AbstractContextManager:
    """torch's own export of unflatten, which its attention calls, takes every other size for a constant."""

    def unflatten(tensor: torch.Tensor, dim: int, sizes: Sequence[int]) -> torch.Tensor:
        axis = dim % tensor.ndim
        return tensor.reshape(*tensor.shape[:axis], *sizes, *tensor.shape[axis + 1 :])

    return replaced(torch.Tensor, 'unflatten', unflatten)


def kernels_of_fixed_shape() -> AbstractContextManager:
    """ONNX must know the shape of a kernel, even of one that the model computes."""
    stock = functional.conv2d

    def conv2d(input: torch.Tensor, weight: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if not isinstance(weight, torch.nn.Parameter):
            weight = weight.reshape([int(size) for size in weight.shape])
        return stock(input, weight, *args, **kwargs)

    return replaced(functional, 'conv2d', conv2d)


def max_pooling_without_ceil_mode() -> AbstractContextManager:
    """torch exports ceil_mode as a padding that can be as wide as the kernel, which ONNX Runtime refuses."""
    stock = torch.nn.MaxPool2d.forward

    def forward(pool: Any, input: torch.Tensor) -> torch.Tensor:
        if not pool.ceil_mode or pool.return_indices or _pair(pool.dilation) != (1, 1):
            return stock(pool, input)
        settings = pool.kernel_size, pool.stride, pool.padding
        # Copies of the last cells complete the last window and change no maximum. It must start inside the input.
        rows, columns = (min(stride - 1, kernel - 1 - pad) for kernel, stride, pad in zip(*map(_pair, settings)))
        return functional.max_pool2d(functional.pad(input, (0, columns, 0, rows), mode='replicate'), *settings)

    return replaced(torch.nn.MaxPool2d, 'forward', forward)


def whole_rknn_resizes() -> AbstractContextManager:
    """For RKNN, mmdeploy turns a size into a factor, whose rounding can cost a pooled map a row on its way back."""
    by_factor = functional.interpolate
    by_size = FUNCTION_REWRITER.get_context('torch.nn.functional.interpolate').origin_func

    def interpolate(input: torch.Tensor, size: Any = None, *args: Any, **kwargs: Any) -> torch.Tensor:
        resized = by_factor(input, size, *args, **kwargs)
        if not isinstance(size, (tuple, list)) or list(map(int, size)) == list(map(int, resized.shape[2:])):
            return resized
        return by_size(input, list(map(int, size)), *args, **kwargs)

    return replaced(functional, 'interpolate', interpolate)


@contextmanager
def nms_results() -> Iterator[list]:
    """Collect what mmdeploy's NMS returns, of which the rewriters of RTMO and YOLOX-Pose keep the indices alone."""
    from mmdeploy.mmcv.ops import nms

    results, stock = [], nms._multiclass_nms

    def select(*args: Any, **kwargs: Any) -> Any:
        results.append(stock(*args, **kwargs))
        return results[-1]

    with replaced(nms, '_multiclass_nms', select):
        yield results
