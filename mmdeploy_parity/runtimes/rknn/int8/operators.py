"""The ONNX operators that the emulation can run, in PyTorch so that they have gradients."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class Call:
    """What is known about a node beside its inputs: its attributes, and the shapes that its outputs have."""

    attributes: dict[str, Any]
    shapes: Sequence[tuple[int, ...]]
    opset: int

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)


def _padded(call: Call, x: Tensor, kernel: Sequence[int], value: float) -> Tensor:
    """Pad as the node asks, and at the end as far as its output needs, which covers ``ceil_mode``."""
    rank = len(kernel)
    strides, dilations = call.get('strides', [1] * rank), call.get('dilations', [1] * rank)
    pads = []
    for axis in reversed(range(rank)):
        reach = (call.shapes[0][2 + axis] - 1) * strides[axis] + (kernel[axis] - 1) * dilations[axis] + 1
        missing = max(reach - x.shape[2 + axis], 0)
        automatic = {b'SAME_UPPER': missing // 2, b'SAME_LOWER': missing - missing // 2}
        before = automatic.get(call.get('auto_pad'), call.get('pads', [0] * rank)[axis])
        pads += [before, max(missing - before, 0)]
    return functional.pad(x, pads, value=value) if any(pads) else x


def _conv(call: Call, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rank = x.ndim - 2
    pads = call.get('pads', [])
    if not pads or pads[:rank] != pads[rank:]:
        x, pads = _padded(call, x, weight.shape[2:], 0), [0] * rank
    convolve = getattr(functional, f'conv{rank}d')
    return convolve(
        x, weight, bias, call.get('strides', 1), pads[:rank], call.get('dilations', 1), call.get('group', 1)
    )


def _conv_transpose(call: Call, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    pads, extra = call.get('pads', [0, 0])[:2], call.get('output_padding', 0)
    return functional.conv_transpose2d(x, weight, bias, call.get('strides', 1), pads, extra, call.get('group', 1))


def _gemm(call: Call, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = (x.T if call.get('transA') else x) @ (weight.T if call.get('transB') else weight)
    return call.get('alpha', 1) * product + (0 if bias is None else call.get('beta', 1) * bias)


def _max_pool(call: Call, x: Tensor) -> Tensor:
    kernel = call.get('kernel_shape')
    pool = getattr(functional, f'max_pool{len(kernel)}d')
    return pool(_padded(call, x, kernel, -math.inf), kernel, call.get('strides', 1), 0, call.get('dilations', 1))


def _average_pool(call: Call, x: Tensor) -> Tensor:
    kernel = call.get('kernel_shape')
    pool = getattr(functional, f'avg_pool{len(kernel)}d')
    means = pool(_padded(call, x, kernel, 0), kernel, call.get('strides', 1))
    if call.get('count_include_pad'):
        return means
    return means / pool(_padded(call, torch.ones_like(x), kernel, 0), kernel, call.get('strides', 1))


def _resize(call: Call, x: Tensor, *_: Tensor) -> Tensor:
    size, mode = call.shapes[0][2:], call.get('mode', b'nearest')
    if mode == b'nearest':
        return functional.interpolate(x, size)
    aligned = call.get('coordinate_transformation_mode') == b'align_corners'
    return functional.interpolate(x, size, mode='bicubic' if mode == b'cubic' else 'bilinear', align_corners=aligned)


def _pad(call: Call, x: Tensor, pads: Tensor | None = None, value: Tensor | None = None) -> Tensor:
    widths = call.get('pads') if pads is None else pads.tolist()
    pairs = [width for axis in reversed(range(x.ndim)) for width in widths[axis :: x.ndim]]
    mode = call.get('mode', b'constant')
    if mode == b'constant':
        return functional.pad(x, pairs, value=call.get('value', 0) if value is None else float(value))
    return functional.pad(x, pairs[:-4], 'reflect' if mode == b'reflect' else 'replicate')


def _slice(call: Call, x: Tensor, *given: Tensor | None) -> Tensor:
    lists = {key: value.tolist() for key, value in zip(('starts', 'ends', 'axes', 'steps'), given) if value is not None}
    lists = {**call.attributes, **lists}
    count, index = len(lists['starts']), [slice(None)] * x.ndim
    axes, steps = lists.get('axes', range(count)), lists.get('steps', [1] * count)
    for start, end, axis, step in zip(lists['starts'], lists['ends'], axes, steps):
        index[axis] = slice(*slice(start, end, step).indices(x.shape[axis]))
    return x[tuple(index)]


def _split(call: Call, x: Tensor, *_: Tensor) -> Sequence[Tensor]:
    axis = call.get('axis', 0)
    return x.split([shape[axis] for shape in call.shapes], axis)


def _gather(call: Call, x: Tensor, indices: Tensor) -> Tensor:
    axis = call.get('axis', 0)
    return x.index_select(axis, indices.flatten() % x.shape[axis]).reshape(call.shapes[0])


def _reduction(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(call: Call, x: Tensor, axes: Tensor | None = None) -> Tensor:
        reduced = call.get('axes', list(range(x.ndim))) if axes is None else axes.tolist()
        return reduce(x, dim=reduced).reshape(call.shapes[0])

    return run


def _softmax(call: Call, x: Tensor) -> Tensor:
    if call.opset >= 13:
        return x.softmax(call.get('axis', -1))
    return x.flatten(call.get('axis', 1)).softmax(-1).reshape(x.shape)


def _clip(call: Call, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    lowest = call.get('min', -math.inf) if low is None else float(low)
    return x.clamp(lowest, call.get('max', math.inf) if high is None else float(high))


def _batch_norm(call: Call, x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    return functional.batch_norm(x, mean, variance, scale, bias, eps=call.get('epsilon', 1e-5))


def _instance_norm(call: Call, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return functional.instance_norm(x, weight=scale, bias=bias, eps=call.get('epsilon', 1e-5))


def _layer_norm(call: Call, x: Tensor, scale: Tensor, bias: Tensor | None = None) -> Tensor:
    return functional.layer_norm(x, x.shape[call.get('axis', -1) :], scale, bias, call.get('epsilon', 1e-5))


def _plain(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda _, *inputs: function(*inputs)


_WITHOUT_ATTRIBUTES: dict[str, Callable[..., Tensor]] = {
    'Abs': torch.abs,
    'Add': operator.add,
    'Div': operator.truediv,
    'Erf': torch.erf,
    'Exp': torch.exp,
    'HardSwish': functional.hardswish,
    'Log': torch.log,
    'MatMul': operator.matmul,
    'Max': torch.maximum,
    'Min': torch.minimum,
    'Mish': functional.mish,
    'Mul': operator.mul,
    'Neg': operator.neg,
    'Pow': operator.pow,
    'Reciprocal': torch.reciprocal,
    'Relu': torch.relu,
    'Sigmoid': torch.sigmoid,
    'Softplus': functional.softplus,
    'Sqrt': torch.sqrt,
    'Sub': operator.sub,
    'Tanh': torch.tanh,
}
_RESHAPING = ('Dropout', 'Flatten', 'Identity', 'Reshape', 'Squeeze', 'Unsqueeze')

# Each takes a `Call` and the node's inputs, with None for one that is left out.
OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: _plain(function) for name, function in _WITHOUT_ATTRIBUTES.items()},
    **dict.fromkeys(_RESHAPING, lambda call, x, *_: x.reshape(call.shapes[0])),
    'AveragePool': _average_pool,
    'BatchNormalization': _batch_norm,
    'Clip': _clip,
    'Concat': lambda call, *parts: torch.cat(parts, call.get('axis')),
    'Conv': _conv,
    'ConvTranspose': _conv_transpose,
    'Elu': lambda call, x: functional.elu(x, call.get('alpha', 1.0)),
    'Expand': lambda call, x, _: x.expand(call.shapes[0]),
    'Gather': _gather,
    'Gemm': _gemm,
    'GlobalAveragePool': lambda call, x: x.flatten(2).mean(2).reshape(call.shapes[0]),
    'GlobalMaxPool': lambda call, x: x.flatten(2).amax(2).reshape(call.shapes[0]),
    'HardSigmoid': lambda call, x: (call.get('alpha', 0.2) * x + call.get('beta', 0.5)).clamp(0, 1),
    'InstanceNormalization': _instance_norm,
    'LayerNormalization': _layer_norm,
    'LeakyRelu': lambda call, x: functional.leaky_relu(x, call.get('alpha', 0.01)),
    'MaxPool': _max_pool,
    'Pad': _pad,
    'PRelu': lambda _, x, slope: torch.where(x > 0, x, slope * x),
    'ReduceL2': _reduction(torch.linalg.vector_norm),
    'ReduceMax': _reduction(torch.amax),
    'ReduceMean': _reduction(torch.mean),
    'ReduceSum': _reduction(torch.sum),
    'Resize': _resize,
    'Slice': _slice,
    'Softmax': _softmax,
    'Split': _split,
    'Transpose': lambda call, x: x.permute(call.get('perm', list(reversed(range(x.ndim))))),
    'Upsample': _resize,
}
