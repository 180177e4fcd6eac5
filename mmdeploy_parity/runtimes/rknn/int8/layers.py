"""A graph as the toolkit quantises it: which nodes form one layer, and which tensors are rounded."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

from mmdeploy_parity.graph.edit import attribute
from mmdeploy_parity.graph.parts import FixedGraph
from mmdeploy_parity.graph.walk import needed_nodes

WEIGHTED = ('Conv', 'ConvTranspose', 'Gemm', 'MatMul')
LAYOUT = ('Flatten', 'Identity', 'Reshape', 'Squeeze', 'Transpose', 'Unsqueeze')
# These keep their input's range.
_INHERITING = (*LAYOUT, 'AveragePool', 'DepthToSpace', 'MaxPool', 'Pad', 'Resize', 'Slice', 'SpaceToDepth', 'Split')
_AFFINE = ('Add', 'BatchNormalization', 'Div', 'Mul', 'Sub')
_RECTIFIERS = ('Clip', 'LeakyRelu', 'PRelu', 'Relu')
_POINTWISE = ('Add', 'Clip', 'Div', 'Erf', 'HardSigmoid', 'Mul', 'Relu', 'Sigmoid', 'Softplus', 'Tanh')


class Activation(NamedTuple):
    """A function of the form x * gate(x), such as SiLU, hard swish, Mish or GELU.

    Attributes:
        nodes: In order. The first reads x for the gate, and the last is the product. HardSwish is both at once.
        floor: The value of x below which the result is as good as 0.
    """

    nodes: list[str]
    floor: float


class Layers:
    """The fusions are those that toolkit 2.5.0 shows in its simulator. A mistake here only makes a search worse.

    Attributes:
        activations: By the tensor that each reads.
        rounded: The tensors of the body that get an int8 range of their own, in order.
        body: The nodes up to the last layers with weights.
        tail: The other nodes, which decode and join.
        heads: The tensors that leave the body.
    """

    def __init__(self, graph: FixedGraph):
        self.graph = graph
        self.activations = dict(filter(None, map(self._activation_ending_at, graph.nodes)))
        self._inner = {key for found in self.activations.values() for key in found.nodes[:-1]}
        self._layer = {key: {key} for key in graph.nodes}
        for name in graph.producer:
            if self._joins_readers(name):
                self._join([graph.producer[name], *graph.consumers[name]])
        self.body = self._find_body()
        self.tail = [key for key in graph.nodes if key not in self.body]
        self.heads = graph.boundary(self.body)[1]
        made = [name for name, key in graph.producer.items() if key in self.body]
        self.rounded = [name for name in (*graph.inputs, *made) if self._is_rounded(name)]

    def kind(self, tensor: str) -> str:
        """Return the operator that makes a tensor, or nothing for an input."""
        key = self.graph.producer.get(tensor)
        return self.graph.nodes[key].op_type if key else ''

    def has_weights(self, key: str) -> bool:
        node = self.graph.nodes[key]
        return node.op_type in WEIGHTED and node.input[1] in self.graph.constants

    def multiplications(self, key: str) -> int:
        """Return a node's multiply-accumulates."""
        graph, node = self.graph, self.graph.nodes[key]
        if node.op_type not in WEIGHTED:
            return 0
        first, second = (graph.shape(name) for name in node.input[:2])
        if node.op_type == 'Conv':
            return math.prod(graph.shape(key)) * math.prod(second[1:])
        if node.op_type == 'ConvTranspose':
            return math.prod(first) * math.prod(second[1:])
        return math.prod(graph.shape(key)) * first[-1]

    def share_of_arithmetic(self, tensors: Collection[str]) -> float:
        """Return the share of all multiply-accumulates that makes these tensors."""
        keys = {self.graph.producer[name] for name in tensors if name in self.graph.producer}
        total = sum(map(self.multiplications, self.graph.nodes))
        return sum(map(self.multiplications, keys)) / max(total, 1)

    def heirs(self, tensor: str) -> list[str]:
        """Return the tensors that only move a tensor's values, and so have its range."""
        found: list[str] = []
        for key in self.graph.consumers.get(tensor, ()):
            node = self.graph.nodes[key]
            if node.op_type in _INHERITING and node.input[0] == tensor:
                found += [heir for name in node.output for heir in (name, *self.heirs(name))]
        return found

    def before_rectifier(self, tensor: str) -> list[str]:
        """Return the input of a fused ReLU, to which the toolkit gives the range of its output."""
        if self.kind(tensor) not in ('Relu', 'Clip'):
            return []
        return [name for name in self.graph.reads(tensor) if name in self.graph.producer and self._is_fused(name)]

    def layer(self, key: str) -> set[str]:
        """Return the nodes that must have the same precision as this one, or the toolkit takes them apart."""
        return self._layer[key]

    def around(self, tensor: str) -> set[str]:
        """Return the nodes that must be in fp16 for a tensor not to be rounded: its layer and those that read it."""
        graph = self.graph
        keys = [key for name in (tensor, *self.heirs(tensor)) for key in graph.consumers.get(name, ())]
        keys += [graph.producer[tensor]] if tensor in graph.producer else []
        return set().union(*map(self.layer, keys))

    def branches_to(self, heads: Collection[str]) -> set[str]:
        """Return the tensors that lead to some of the heads, and to none of the others."""
        others = [name for name in self.heads if name not in heads]
        if not (heads and others):
            return set()
        shared = {name for node in needed_nodes(list(self.graph.nodes.values()), others, ()) for name in node.output}
        return set(self.tensors_of(self.body)) - shared

    def tensors_of(self, keys: Collection[str]) -> list[str]:
        """Return the float tensors that some nodes make, in order, as ``fp16_tensors`` takes them."""
        graph = self.graph
        return [name for name, key in graph.producer.items() if key in keys and graph.is_float(name)]

    def _activation_ending_at(self, key: str) -> tuple[str, Activation] | None:
        graph, node = self.graph, self.graph.nodes[key]
        if node.op_type == 'HardSwish':
            return node.input[0], Activation([key], -3.0)
        if node.op_type != 'Mul' or len(graph.reads(key)) != 2:
            return None
        for source, name in (node.input, node.input[::-1]):
            chain: list[str] = []
            while name != source and self._is_link(name):
                chain.insert(0, name)
                (name,) = graph.reads(name)
            if chain and name == source:
                is_hard = not {'Clip', 'HardSigmoid'}.isdisjoint(map(self.kind, chain))
                return source, Activation([*chain, key], -3.0 if is_hard else -7.0)
        return None

    def _is_link(self, name: str) -> bool:
        return self.kind(name) in _POINTWISE and len(self.graph.reads(name)) == 1 and bool(self._sole_reader(name))

    def _sole_reader(self, name: str) -> str | None:
        readers = self.graph.consumers.get(name, ())
        return readers[0] if len(readers) == 1 and name not in self.graph.outputs else None

    def _is_rescaling(self, key: str) -> bool:
        return self.kind(key) in _AFFINE and len(self.graph.reads(key)) == 1

    def _weighted_source(self, name: str) -> str | None:
        """Return the node with weights that makes a tensor, once constant scales and shifts are folded into it."""
        while self._is_rescaling(name) and self._sole_reader(self.graph.reads(name)[0]):
            (name,) = self.graph.reads(name)
        return name if name in self.graph.nodes and self.has_weights(name) else None

    def is_only_activated(self, name: str) -> bool:
        found = self.activations.get(name)
        return bool(found and set(self.graph.consumers[name]) <= set(found.nodes) and name not in self.graph.outputs)

    def _is_fused(self, name: str) -> bool:
        source, reader = self._weighted_source(name), self._sole_reader(name)
        if name in self._inner:
            return True
        if reader and self.kind(reader) in _RECTIFIERS:
            return bool(source) or self.kind(name) == 'Add'
        if reader and self._is_rescaling(reader):
            # Hard swish is often spelt x * clip(x + 3) / 6.
            return bool(source) or (self.kind(name) == 'Mul' and 'Clip' in map(self.kind, self.graph.reads(name)))
        if source is None or attribute(self.graph.nodes[source], 'group', 1) > 1:
            return False
        return self.is_only_activated(name) or bool(reader and self.kind(reader) == 'Add')

    def _joins_readers(self, name: str) -> bool:
        return self._is_fused(name) or self.is_only_activated(name) or self._is_in_focus(name)

    def _is_in_focus(self, name: str) -> bool:
        """The toolkit makes a partial convolution of each joined slice, and names it after the slice."""
        reader = self._sole_reader(name)
        if reader and self.kind(name) == 'Slice':
            return self._is_in_focus(reader) and self.kind(reader) == 'Concat'
        is_of_slices = self.kind(name) == 'Concat' and set(map(self.kind, self.graph.reads(name))) == {'Slice'}
        return is_of_slices and self.kind(reader or '') == 'Conv'

    def _join(self, keys: Iterable[str]) -> None:
        joined = set().union(*map(self.layer, keys))
        self._layer.update(dict.fromkeys(joined, joined))

    def _is_rounded(self, name: str) -> bool:
        if not self.graph.is_float(name) or self.kind(name) in _INHERITING:
            return False
        return name in self.graph.inputs or not self._is_fused(name)

    def _find_body(self) -> dict[str, None]:
        graph = self.graph
        learned = [key for key in graph.nodes if self.has_weights(key) and not self._reads_softmax(key)]
        ends = set().union(*map(self.layer, learned))
        nodes = needed_nodes(list(graph.nodes.values()), ends, graph.inputs)
        return dict.fromkeys(next(filter(None, node.output)) for node in nodes)

    def _reads_softmax(self, key: str) -> bool:
        """Such a layer takes the mean of a distribution, as YOLO does for a box's edge. That is decoding."""
        name = self.graph.nodes[key].input[0]
        while self.kind(name) in LAYOUT:
            name = self.graph.nodes[name].input[0]
        return self.kind(name) == 'Softmax'
