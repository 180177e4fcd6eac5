"""Take the common part out of a long sum that is then subtracted from a constant, as in ``1 - sum(terms) / n``."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import onnx

from mmdeploy_parity.graph.edit import EditableGraph, attribute, label
from mmdeploy_parity.repair.fp16.limits import Extents

_RESHAPING = ('Identity', 'Reshape', 'Flatten', 'Squeeze', 'Unsqueeze')
_REDUCTIONS: dict[str, Callable] = {'ReduceSum': np.sum, 'ReduceMean': np.mean}
_ARITHMETIC: dict[str, Callable] = {'Add': np.add, 'Sub': np.subtract, 'Mul': np.multiply, 'Div': np.divide}
# A result this many times smaller than its operands has lost two bits.
_CANCELS = 4.0


class _Sum:
    def __init__(self, graph: EditableGraph, extents: Extents):
        self._graph, self._extents = graph, extents
        self._centred: dict[str, tuple[str, np.ndarray]] = {}

    def _linear_node(self, name: str) -> onnx.NodeProto | None:
        """Return the node that computes a tensor, if a constant offset of its inputs gives one of its output."""
        node = self._graph.producer(name, *_RESHAPING, *_REDUCTIONS, *_ARITHMETIC)
        return node if node is not None and name in self._extents and self._is_linear(node, name) else None

    def _is_linear(self, node: onnx.NodeProto, name: str) -> bool:
        graph, variables = self._graph, self._graph.variables(node)
        if not variables:
            return False
        if node.op_type in _REDUCTIONS:
            axes = graph.reduced_axes(node, len(self._extents[variables[0]].shape))
            # The common part of a sum depends on its length, which must therefore be fixed.
            return bool(axes and (not graph.dynamic_axes or (graph.dynamic_axes == {0} and 0 not in axes)))
        if node.op_type in _RESHAPING:
            return not graph.dynamic_axes or math.prod(self._extents[name].shape[1:]) == 1
        if node.op_type == 'Mul':
            return len(variables) == 1
        return node.op_type != 'Div' or variables == node.input[:1]

    def reduces(self, name: str) -> bool:
        """Tell whether a tensor is a linear function of a sum along some axis."""
        pending, seen = [name], set()
        while pending:
            node = self._linear_node(pending.pop())
            if node is not None and node.output[0] not in seen:
                if node.op_type == 'ReduceSum':
                    return True
                seen.add(node.output[0])
                pending += self._graph.variables(node)
        return False

    def centre(self, name: str) -> tuple[str, np.ndarray]:
        """Return a tensor near zero, and the constant that it lacks to equal ``name``."""
        if name not in self._centred:
            self._centred[name] = self._centre(name)
        return self._centred[name]

    def _centre(self, name: str) -> tuple[str, np.ndarray]:
        graph, node = self._graph, self._linear_node(name)
        if node is None:
            middle = float(np.float16(self._extents[name].mean))
            return graph.add('Sub', name, middle), np.array(middle)
        if node.op_type in _RESHAPING:
            source, offset = self.centre(node.input[0])
            if offset.size > 1:
                offset = np.broadcast_to(offset, self._extents[node.input[0]].shape).reshape(self._extents[name].shape)
            return graph.add_like(node, [source, *node.input[1:]]), offset if offset.size > 1 else offset.reshape(())
        if node.op_type in _REDUCTIONS:
            source, offset = self.centre(node.input[0])
            shape = self._extents[node.input[0]].shape
            axes = tuple(graph.reduced_axes(node, len(shape)) or ())
            spread = offset * np.ones([size if axis in axes else 1 for axis, size in enumerate(shape)])
            offset = _REDUCTIONS[node.op_type](spread, axis=axes, keepdims=bool(attribute(node, 'keepdims', 1)))
            return graph.add_like(node, [source, *node.input[1:]]), offset
        return self._centre_arithmetic(node)

    def _centre_arithmetic(self, node: onnx.NodeProto) -> tuple[str, np.ndarray]:
        graph = self._graph
        constants = [graph.constant(source) for source in node.input]
        operands = [
            self.centre(source) if value is None else (source, value.astype(float))
            for source, value in zip(node.input, constants)
        ]
        inputs = [source for source, _ in operands]
        if node.op_type in ('Add', 'Sub'):  # A constant term moves into the offset.
            inputs = [old if value is None else graph.add_constant(0 * value) for old, value in zip(inputs, constants)]
        return graph.add_like(node, inputs), _ARITHMETIC[node.op_type](*(offset for _, offset in operands))


def centre_sum(graph: EditableGraph, node: onnx.NodeProto, extents: Extents) -> str | None:
    """Subtract each term's typical value before the terms are added, and settle the total in the constant."""
    variables = graph.variables(node) if node.op_type in ('Add', 'Sub') else []
    if len(variables) != 1 or _CANCELS * extents[node.output[0]].peak > extents[variables[0]].peak:
        return None
    total = _Sum(graph, extents)
    if not total.reduces(variables[0]):
        return None
    centred, offset = total.centre(node.output[0])
    graph.add('Add', centred, graph.add_constant(offset), output=node.output[0])
    return f'{label(node)}: the terms of the sum are centred, so that the result is no difference of large numbers.'
