"""Run the body of a graph in PyTorch, in fp32 or rounded as int8 would round it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import cached_property

import numpy as np
import onnx
import torch
from torch import Tensor

from mmdeploy_parity.compare.tensors import relative_l2
from mmdeploy_parity.graph.edit import attribute
from mmdeploy_parity.models.engine import Arrays, Engine
from mmdeploy_parity.models.onnx import OnnxEngine
from mmdeploy_parity.runtimes.rknn.int8.errors import EmulationError, as_emulation_error
from mmdeploy_parity.runtimes.rknn.int8.layers import Layers
from mmdeploy_parity.runtimes.rknn.int8.operators import OPERATORS, Call
from mmdeploy_parity.runtimes.rknn.toolkit.build import Range

_STEPS = 255
_SMALLEST_STEP = 1e-12
# In fp32, only the order of sums sets the emulation apart from ONNX Runtime.
_SAME = 1e-3


def rounded(values: Tensor, span: Range) -> Tensor:
    """Round to the 256 levels of a range, which is first widened to hold 0."""
    low, high = min(span[0], 0.0), max(span[1], 0.0)
    step = max((high - low) / _STEPS, _SMALLEST_STEP)
    zero = round(-low / step)
    return (values * (1 / step)).round_().clamp_(-zero, _STEPS - zero).mul_(step)


def _rounded_weights(weights: Tensor, axis: int) -> Tensor:
    """Each output channel has a range of its own."""
    rows = weights.movedim(axis, 0).reshape(weights.shape[axis], -1)
    low, high = rows.amin(1).clamp(max=0), rows.amax(1).clamp(min=0)
    step = ((high - low) / _STEPS).clamp(min=_SMALLEST_STEP)
    return torch.fake_quantize_per_channel_affine(weights, step, (-low / step).round().int(), axis, 0, _STEPS)


def _output_axis(node: onnx.NodeProto, rank: int) -> int:
    if node.op_type == 'Conv' or attribute(node, 'transB'):
        return 0
    return 1 if node.op_type == 'ConvTranspose' else rank - 1


class Emulation:
    """Raises `EmulationError` unless it gives ONNX Runtime's results for the sample.

    Attributes:
        weights: By node. ``int8_weights`` has them rounded.
    """

    def __init__(self, layers: Layers, sample: Arrays):
        self.layers, self._graph = layers, layers.graph
        graph = layers.graph
        nodes = {key: graph.nodes[key] for key in layers.body}
        if not nodes:
            raise EmulationError('it has no layer with weights')
        if unknown := sorted({node.op_type for node in nodes.values()} - OPERATORS.keys()):
            raise EmulationError(f'it has the operator {unknown[0]}')
        with as_emulation_error():
            self._calls = {key: self._call(node) for key, node in nodes.items()}
            read = {name for node in nodes.values() for name in node.input} & graph.constants.keys()
            self._constants = {name: torch.tensor(graph.constants[name]) for name in read}
            self.weights = {
                key: self._constants[nodes[key].input[1]].clone() for key in filter(layers.has_weights, nodes)
            }
            self.int8_weights = {
                key: _rounded_weights(weights, _output_axis(nodes[key], weights.ndim))
                for key, weights in self.weights.items()
            }
            found = self.run(sample)
        expected = OnnxEngine(graph.part(graph.inputs, layers.heads))(sample)
        for name, array in zip(layers.heads, expected):
            if array.shape != found[name].shape or not relative_l2(array, found[name].numpy()) < _SAME:
                raise EmulationError(f'its {name} is not that of ONNX Runtime')

    def _call(self, node: onnx.NodeProto) -> Call:
        attributes = {found.name: onnx.helper.get_attribute_value(found) for found in node.attribute}
        return Call(attributes, [self._graph.shape(name) for name in node.output if name], self._graph.opset)

    def run(
        self,
        inputs: Arrays,
        ranges: Mapping[str, Range] | None = None,
        weights: Mapping[str, Tensor] | None = None,
        *,
        with_gradients: bool = False,
    ) -> dict[str, Tensor]:
        """Return every tensor of the body. Those in ``ranges`` are rounded, and ``weights`` replace the nodes' own."""
        ranges, weights, values = ranges or {}, weights or {}, dict(self._constants)

        def keep(name: str, value: Tensor) -> None:
            values[name] = rounded(value, ranges[name]) if name in ranges else value

        with torch.set_grad_enabled(with_gradients):
            for name, array in zip(self._graph.inputs, inputs):
                keep(name, torch.tensor(array, requires_grad=with_gradients and array.dtype.kind == 'f'))
            for key, call in self._calls.items():
                node = self._graph.nodes[key]
                arguments = [values[name] if name else None for name in node.input]
                if key in weights:
                    arguments[1] = weights[key]
                results = OPERATORS[node.op_type](call, *arguments)
                for name, value in zip(node.output, [results] if isinstance(results, Tensor) else results):
                    keep(name, value)
        return values

    def engine(self, ranges: Mapping[str, Range], fp16_nodes: Collection[str] = ()) -> Engine:
        """Return the whole model with its body in int8, but for some nodes. fp16 and the tail count as exact."""
        graph, fp16 = self._graph, set(fp16_nodes)
        in_int8 = {name: span for name, span in ranges.items() if not self.layers.around(name) <= fp16}
        weights = {key: value for key, value in self.int8_weights.items() if key not in fp16}

        def run(inputs: Arrays) -> list[np.ndarray]:
            values = self.run(inputs, in_int8, weights)
            arrays = {name: values[name].numpy() for name in (*graph.inputs, *self.layers.heads)}
            if self.layers.tail:
                entering, leaving = graph.boundary(self.layers.tail)
                arrays.update(zip(leaving, self._tail([arrays[name] for name in entering])))
            return [arrays[name] if name in arrays else graph.constants[name] for name in graph.outputs]

        return run

    @cached_property
    def _tail(self) -> OnnxEngine:
        return OnnxEngine(self._graph.part(*self._graph.boundary(self.layers.tail)))
