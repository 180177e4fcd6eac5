"""An ONNX graph in a form that is easy to edit."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from mmdeploy_parity.graph.walk import node_inputs


def attribute(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(found) for found in node.attribute if found.name == name), default)


def label(node: onnx.NodeProto) -> str:
    """Name a node for the user."""
    return node.name or node.output[0]


class EditableGraph:
    """A copy of a model. Nodes may be added in any order: `to_model` sorts them and drops what nothing needs."""

    def __init__(self, model: onnx.ModelProto):
        self._model = onnx.ModelProto()
        self._model.CopyFrom(model)
        graph = self._model.graph
        self.opset = max(entry.version for entry in model.opset_import if entry.domain in ('', 'ai.onnx'))
        self.nodes = list(graph.node)
        self.outputs = list(graph.output)
        shapes = (value.type.tensor_type.shape.dim for value in graph.input)
        self.dynamic_axes = {axis for shape in shapes for axis, size in enumerate(shape) if size.dim_value <= 0}
        self._initializers = {tensor.name: tensor for tensor in graph.initializer}
        self._producers = {name: node for node in self.nodes for name in node.output if name}
        self._names = {*self._producers, *self._initializers, *(value.name for value in graph.input)}
        self._names.update(node.name for node in self.nodes)

    def producer(self, name: str, *kinds: str) -> onnx.NodeProto | None:
        """Return the node that writes a tensor. With ``kinds``, only if it is one of these standard operators."""
        node = self._producers.get(name)
        if node is not None and kinds and (node.op_type not in kinds or node.domain not in ('', 'ai.onnx')):
            return None
        return node

    def constant(self, name: str) -> np.ndarray | None:
        if name in self._initializers:
            return numpy_helper.to_array(self._initializers[name])
        node = self.producer(name, 'Constant', 'Identity', 'Cast')
        if node is None:
            return None
        if node.op_type == 'Constant':
            value = helper.get_attribute_value(node.attribute[0])
            if isinstance(value, onnx.TensorProto):
                return numpy_helper.to_array(value)
            return np.asarray(value, np.float32 if 'float' in node.attribute[0].name else None)
        value = self.constant(node.input[0])
        if value is not None and node.op_type == 'Cast':
            return value.astype(helper.tensor_dtype_to_np_dtype(attribute(node, 'to')))
        return value

    def scalar(self, name: str) -> float | None:
        value = self.constant(name)
        return float(value.item()) if value is not None and value.size == 1 else None

    def variables(self, node: onnx.NodeProto) -> list[str]:
        """Return the inputs of a node that are not constants."""
        return [name for name in node.input if name and self.constant(name) is None]

    def reduced_axes(self, node: onnx.NodeProto, rank: int) -> list[int] | None:
        """Return the axes that a reduction or a pool mixes, or None if they are computed at run time."""
        if not node.op_type.startswith('Reduce'):
            return list(range(2, rank))
        axes = attribute(node, 'axes', range(rank))
        if len(node.input) > 1 and node.input[1]:
            axes = self.constant(node.input[1])
        return None if axes is None else sorted(int(axis) % rank for axis in axes)

    def fresh(self, stem: str) -> str:
        name, number = stem, 0
        while name in self._names:
            number += 1
            name = f'{stem}_{number}'
        self._names.add(name)
        return name

    def add_constant(self, value: Any, dtype: type = np.float32) -> str:
        name = self.fresh(f'repair_constant_{len(self._initializers)}')
        self._initializers[name] = numpy_helper.from_array(np.asarray(value, dtype), name)
        return name

    def add(self, kind: str, *inputs: str | float, output: str | None = None, **attributes: Any) -> str:
        """Add a node and return its output. A number becomes a constant; an existing ``output`` is taken over."""
        names = [value if isinstance(value, str) else self.add_constant(value) for value in inputs]
        name = self.fresh(f'repair_{kind}_{len(self.nodes)}')
        node = helper.make_node(kind, names, [output or self.fresh(f'{name}_output')], name, **attributes)
        return self._register(node)

    def add_like(self, node: onnx.NodeProto, inputs: Sequence[str], outputs: Sequence[str] | None = None) -> str:
        """Add a copy of a node that reads other tensors, and return its first output."""
        copy = onnx.NodeProto()
        copy.CopyFrom(node)
        copy.name = self.fresh(f'{node.name or node.op_type}_repaired')
        copy.input[:] = inputs
        copy.output[:] = outputs or [name and self.fresh(f'{name}_repaired') for name in node.output]
        return self._register(copy)

    def add_reduction(self, kind: str, name: str, axes: Sequence[int]) -> str:
        """Add a reduction that keeps the rank."""
        if self.opset >= (13 if kind == 'ReduceSum' else 18):
            return self.add(kind, name, self.add_constant(axes, np.int64))
        return self.add(kind, name, axes=list(axes))

    def add_clip(self, name: str, low: float, high: float) -> str:
        if self.opset >= 11:
            return self.add('Clip', name, low, high)
        return self.add('Clip', name, min=float(low), max=float(high))

    def _register(self, node: onnx.NodeProto) -> str:
        self.nodes.append(node)
        self._producers.update(dict.fromkeys(filter(None, node.output), node))
        return node.output[0]

    def _needed_nodes(self) -> list[onnx.NodeProto]:
        """Return the nodes behind the outputs, each after those it reads. Graphs are too deep for recursion."""
        ordered, seen = [], set()
        stack = [(self._producers.get(output.name), False) for output in reversed(self.outputs)]
        while stack:
            node, ready = stack.pop()
            if node is None:
                continue
            if ready:
                ordered.append(node)
            elif id(node) not in seen:
                seen.add(id(node))
                stack.append((node, True))
                stack.extend((self._producers.get(name), False) for name in reversed(node_inputs(node)))
        return ordered

    def to_model(self) -> onnx.ModelProto:
        nodes = self._needed_nodes()
        needed = {name for node in nodes for name in node_inputs(node)} | {output.name for output in self.outputs}
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        graph = model.graph
        for field in ('node', 'input', 'output', 'initializer', 'value_info'):
            graph.ClearField(field)
        graph.node.extend(nodes)
        for node, copy in zip(nodes, graph.node):
            # A node may be needed for one of its outputs after another was taken over.
            copy.output[:] = [
                name if not name or self._producers[name] is node else self.fresh(name) for name in node.output
            ]
        graph.output.extend(self.outputs)
        graph.initializer.extend(tensor for name, tensor in self._initializers.items() if name in needed)
        # Old exporters list the weights among the inputs, and IR version 3 demands it.
        unused = self._initializers.keys() - needed
        graph.input.extend(value for value in self._model.graph.input if value.name not in unused)
        model.ir_version = max(model.ir_version, 4)
        return model
