"""An ONNX graph at fixed input shapes, which can be cut anywhere and run in parts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property

import numpy as np
import onnx
from onnx import helper, numpy_helper

from mmdeploy_parity.graph.walk import needed_nodes, node_inputs
from mmdeploy_parity.models.onnx import OnnxEngine, graph_inputs, opset_of

Values = dict[str, np.ndarray]


class FixedGraph:
    """A model in which all that does not depend on the inputs' values has become a constant.

    A node is known by its first output's name, since exporters need not name nodes.

    Args:
        sample: Inputs that fix the shapes.
    """

    def __init__(self, model: onnx.ModelProto, sample: Sequence[np.ndarray]):
        self._model = model
        self.opset = opset_of(model)
        self.inputs = [value.name for value in graph_inputs(model)]
        self.outputs = [value.name for value in model.graph.output]
        self.nodes: dict[str, onnx.NodeProto] = {}
        self.producer: dict[str, str] = {}
        self.consumers: dict[str, list[str]] = defaultdict(list)
        self.constants: Values = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
        self._types = dict(zip(self.inputs, map(_type_of, sample)))
        nodes = needed_nodes(model.graph.node, self.outputs, ())
        for node in nodes:
            reads = node_inputs(node)
            if node.op_type not in ('Shape', 'Size') and any(map(self.varies, reads)):
                key = next(filter(None, node.output))
                self.nodes[key] = node
                self.producer.update(dict.fromkeys(filter(None, node.output), key))
                for name in reads:
                    self.consumers[name].append(key)
        computed = list(dict.fromkeys([*self.producer, *self.consumers, *self.outputs]))
        computed = [name for name in computed if name not in self.constants and name not in self.inputs]
        engine = OnnxEngine(self.assemble(nodes, self.inputs, computed), optimise=False)
        for name, array in zip(computed, engine(sample)):
            if name not in self.producer:
                self.constants[name] = array
            elif isinstance(array, np.ndarray):  # A sequence of tensors cannot be cut at.
                self._types[name] = _type_of(array)

    def varies(self, tensor: str) -> bool:
        return tensor in self.producer or tensor in self.inputs

    def is_float(self, tensor: str) -> bool:
        if tensor in self.constants:
            return self.constants[tensor].dtype == np.float32
        return tensor in self._types and self._types[tensor][0] == onnx.TensorProto.FLOAT

    def shape(self, tensor: str) -> tuple[int, ...]:
        return self.constants[tensor].shape if tensor in self.constants else self._types[tensor][1]

    def conform(self, tensor: str, array: np.ndarray) -> np.ndarray:
        """Give values the type and the shape that a tensor has in this graph."""
        kind, shape = self._types[tensor]
        return array.astype(helper.tensor_dtype_to_np_dtype(kind), copy=False).reshape(shape)

    def reads(self, key: str) -> list[str]:
        """Return the tensors of a node's inputs that are not constant."""
        return [name for name in node_inputs(self.nodes[key]) if self.varies(name)]

    def boundary(self, keys: Collection[str]) -> tuple[list[str], list[str]]:
        """Return the tensors that enter a set of nodes, and those that leave it."""
        ordered = [key for key in self.nodes if key in keys]
        entering = [name for key in ordered for name in self.reads(key) if self.producer.get(name) not in keys]
        leaving = [
            name
            for key in ordered
            for name in self.nodes[key].output
            if name in self.outputs or any(consumer not in keys for consumer in self.consumers.get(name, ()))
        ]
        return list(dict.fromkeys(entering)), leaving

    def part(self, inputs: Sequence[str], outputs: Sequence[str]) -> onnx.ModelProto:
        """Return the model that computes ``outputs`` from ``inputs``."""
        return self.assemble(needed_nodes(list(self.nodes.values()), outputs, inputs), inputs, outputs)

    def assemble(
        self,
        nodes: Sequence[onnx.NodeProto],
        inputs: Sequence[str],
        outputs: Sequence[str],
        *,
        constants: Mapping[str, np.ndarray] | None = None,
        like: Mapping[str, str] | None = None,
    ) -> onnx.ModelProto:
        """Make a model of any nodes, with the constants that they read.

        Args:
            constants: Further constants, or other values for the graph's own.
            like: For a new input or output, the tensor whose type and shape it has.
        """

        def describe(name: str) -> onnx.ValueInfoProto:
            known = self._types.get((like or {}).get(name, name))
            return helper.make_tensor_value_info(name, *known) if known else onnx.ValueInfoProto(name=name)

        values = {**self.constants, **(constants or {})}
        made = {name for node in nodes for name in node.output}
        read = dict.fromkeys([*(name for node in nodes for name in node_inputs(node)), *outputs])
        weights = [numpy_helper.from_array(values[name], name) for name in read if name in values and name not in made]
        graph = helper.make_graph(nodes, 'part', list(map(describe, inputs)), list(map(describe, outputs)), weights)
        source = self._model
        return helper.make_model(
            graph, opset_imports=source.opset_import, ir_version=max(source.ir_version, 4), functions=source.functions
        )

    def values(self, sample: Sequence[np.ndarray]) -> Values:
        """Return every tensor of an fp32 run, the constants included."""
        computed = zip(self._exposed.output_names, self._exposed(sample))
        return {**self.constants, **dict(zip(self.inputs, sample)), **dict(computed)}

    @cached_property
    def _exposed(self) -> OnnxEngine:
        return OnnxEngine(
            self.part(self.inputs, [name for name in self.producer if name in self._types]), optimise=False
        )


def _type_of(array: np.ndarray) -> tuple[int, tuple[int, ...]]:
    return helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
