"""An ONNX graph that can be cut into stretches, each of which runs alone."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from mmdeploy_parity.errors import RunnerError, describe
from mmdeploy_parity.graph.walk import node_inputs
from mmdeploy_parity.models.onnx import OnnxEngine, open_session

# After these, the order of a tensor's rows depends on the data, and rounding can change it.
_SELECTING_OPERATORS = frozenset({'NonMaxSuppression', 'NonZero', 'TopK'})
_PLUMBING_OPERATORS = frozenset({'Add', 'Cast', 'Concat', 'Identity', 'Reshape', 'Squeeze', 'Transpose', 'Unsqueeze'})


class GraphIndex:
    """An index over a model's nodes.

    Attributes:
        data: The tensors whose values, not just whose shapes, depend on the model's inputs.
        reordered: The tensors downstream of NMS or top-k.
        scopes: The nodes that compute data, by the exporter's name for the module call that made them.
    """

    def __init__(self, model: onnx.ModelProto):
        self.model = model
        self.weights = {tensor.name: tensor for tensor in model.graph.initializer}
        self.inputs = [value.name for value in model.graph.input if value.name not in self.weights]
        self.outputs = [value.name for value in model.graph.output]
        self.nodes = list(model.graph.node)
        self.producers = {name: index for index, node in enumerate(self.nodes) for name in node.output}
        self.data = set(self.inputs)
        self.reordered: set[str] = set()
        self.scopes: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in self.nodes:
            inputs = set(node_inputs(node))
            if inputs & self.data and node.op_type not in ('Shape', 'Size'):
                self.data.update(node.output)
                self.scopes[node.name.rpartition('/')[0]].append(node)
            if inputs & self.reordered or node.op_type in _SELECTING_OPERATORS:
                self.reordered.update(node.output)

    @property
    def working_nodes(self) -> list[onnx.NodeProto]:
        """The nodes that compute data, and not shapes or constants."""
        return [node for node in self.nodes if node.output[0] in self.data]

    def shapes(self, tensors: Collection[str], inputs: Sequence[np.ndarray]) -> dict[str, tuple[int, ...]]:
        """Run the whole graph, and return the shapes of some tensors."""
        asked = {name: f'{name}/its_shape' for name in tensors}
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        for name, shape in asked.items():
            model.graph.node.append(helper.make_node('Shape', [name], [shape]))
            model.graph.output.append(helper.make_empty_tensor_value_info(shape))
        found = OnnxEngine(model, list(asked.values()), optimise=False)(inputs)
        return {name: tuple(shape.tolist()) for name, shape in zip(asked, found)}

    def stretch(self, target: str, cuts: Collection[str]) -> Stretch:
        """Return the nodes that compute ``target`` from the nearest tensors among ``cuts``."""
        indices, sources, waiting = set(), set(), [target]
        while waiting:
            name = waiting.pop()
            if name in cuts:
                sources.add(name)
            elif name in self.producers and self.producers[name] not in indices:
                indices.add(self.producers[name])
                waiting += node_inputs(self.nodes[self.producers[name]])
        return Stretch(self, [self.nodes[index] for index in sorted(indices)], sorted(sources), target)


class Stretch:
    """Some nodes of a graph, as a function from the tensors ``sources`` to the tensor ``target``."""

    def __init__(self, graph: GraphIndex, nodes: list[onnx.NodeProto], sources: list[str], target: str):
        self._graph = graph
        self._nodes = nodes
        self._session: Any = None
        self.sources = sources
        self.target = target

    @property
    def selects(self) -> bool:
        """Whether the stretch itself orders its rows by the data."""
        return any(node.op_type in _SELECTING_OPERATORS for node in self._nodes)

    @property
    def working_nodes(self) -> list[onnx.NodeProto]:
        return [node for node in self._nodes if node.output[0] in self._graph.data]

    @property
    def main_node(self) -> str:
        """The name of the first node that does more than join or move values."""
        working = self.working_nodes
        main = [node for node in working if node.op_type not in _PLUMBING_OPERATORS] or working
        return self.target if not main or self.selects else main[0].name or main[0].output[0]

    def weights(self) -> list[np.ndarray]:
        return [numpy_helper.to_array(tensor) for tensor in self._initializers()]

    def _initializers(self) -> list[onnx.TensorProto]:
        names = {name for node in self._nodes for name in node_inputs(node)}
        return [self._graph.weights[name] for name in sorted(names & self._graph.weights.keys())]

    def run(self, values: Mapping[str, np.ndarray]) -> np.ndarray:
        feed = {name: values[name] for name in self.sources}
        if not self._nodes:
            return feed[self.target]
        if self._session is None:
            self._session = open_session(self._as_model(feed, [self.target]), optimise=False)
        return self._infer(self._session, feed)[0]

    def run_each(self, values: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return the result of every node that computes data, in their order."""
        feed = {name: values[name] for name in self.sources}
        names = list(dict.fromkeys([*(node.output[0] for node in self.working_nodes), self.target]))
        if not self._nodes:
            return feed
        results = self._infer(open_session(self._as_model(feed, names), optimise=False), feed)
        return {name: array for name, array in zip(names, results) if isinstance(array, np.ndarray)}

    def _infer(self, session: Any, feed: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        try:
            return session.run(None, feed)
        except Exception as error:
            raise RunnerError(f'ONNX Runtime failed on the way to {self.target}: {describe(error)}') from error

    def release(self) -> None:
        """Close the session, which holds a copy of the weights and a thread for each core. `run` opens another."""
        self._session = None

    def _as_model(self, feed: Mapping[str, np.ndarray], targets: Sequence[str]) -> onnx.ModelProto:
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), None)
            for name, array in feed.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in targets]
        graph = helper.make_graph(self._nodes, 'stretch', inputs, outputs, self._initializers())
        whole = self._graph.model
        return helper.make_model(graph, opset_imports=whole.opset_import, ir_version=whole.ir_version)
