"""Which channels of a graph can be scaled without changing its outputs, and which must be scaled together."""

from __future__ import annotations

import numpy as np
import onnx
from scipy.cluster.hierarchy import DisjointSet

from mmdeploy_parity.graph.edit import attribute
from mmdeploy_parity.runtimes.rknn.int8.layers import Layers

# A positive factor on a channel of the input is the same factor on that channel of the output.
_HOMOGENEOUS = (
    *('AveragePool', 'GlobalAveragePool', 'GlobalMaxPool', 'HardSwish', 'Identity', 'LeakyRelu', 'MaxPool', 'PRelu'),
    *('Relu', 'Resize', 'Upsample'),
)
FIXED = 0


class ChannelGroups:
    """Numbers each channel of each feature map. Channels with one number must be scaled by one factor.

    A convolution's weights take up any factor on either side, and an activation's gate can be given the unscaled
    values. Any other operator that a factor does not pass through fixes its channels, as the heads do.
    """

    def __init__(self, layers: Layers):
        self._graph = layers.graph
        self._sets = DisjointSet([FIXED])
        self._numbers: dict[str, np.ndarray] = {}
        gates = {key for found in layers.activations.values() for key in found.nodes[:-1]}
        for key in layers.body:
            if key not in gates:
                self._number(key, self._graph.nodes[key])
        for name in layers.heads:
            self._fix(name)
        fixed = self._sets[FIXED]
        roots = np.array([self._sets[number] for number in range(len(self._sets))])
        self._roots = np.where(roots == fixed, FIXED, roots)
        self.count = len(roots)
        self.tensors = list(self._numbers)

    def of(self, tensor: str) -> np.ndarray:
        """Return the number of each channel of a feature map."""
        return self._roots[self._raw(tensor)]

    def _raw(self, tensor: str) -> np.ndarray:
        return self._numbers.get(tensor, np.full(self._graph.shape(tensor)[1], FIXED))

    def _fix(self, tensor: str) -> None:
        for number in self._numbers.get(tensor, ()):
            self._sets.merge(number, FIXED)

    def _number(self, key: str, node: onnx.NodeProto) -> None:
        graph = self._graph
        is_of_maps = all(len(graph.shape(name)) == 4 for name in (*graph.reads(key), key))
        numbers = self._passed_on(key, node) if is_of_maps else None
        if numbers is None:
            for name in graph.reads(key):
                self._fix(name)
            return
        ends = np.cumsum([graph.shape(name)[1] for name in node.output])
        self._numbers.update(zip(node.output, np.split(numbers, ends)))

    def _passed_on(self, key: str, node: onnx.NodeProto) -> np.ndarray | None:
        """Return the numbers of the channels of all the outputs, or None if no factor passes through the node."""
        graph, kind, reads = self._graph, node.op_type, self._graph.reads(key)
        channels = graph.shape(key)[1]
        if kind in ('Conv', 'BatchNormalization') and reads == node.input[:1]:
            numbers = np.arange(len(self._sets), len(self._sets) + channels)
            for number in numbers:
                self._sets.add(number)
            return numbers
        if kind in ('Concat', 'Split') and attribute(node, 'axis', 0) % 4 == 1:
            parts = node.input if kind == 'Concat' else reads
            return np.concatenate(list(map(self._raw, parts)))
        if kind == 'Slice' and any(node.input[3:4]) and len(reads) == 1:
            return self._sliced(node)
        return self._channel_by_channel(node, reads, channels)

    def _channel_by_channel(self, node: onnx.NodeProto, reads: list[str], channels: int) -> np.ndarray | None:
        """Likewise for a node that computes each channel from the same channel of its inputs."""
        graph, kind = self._graph, node.op_type
        if kind == 'Mul':
            reads = [name for name in reads if name in self._numbers]
        if any(graph.shape(name)[1] != channels for name in reads):
            return None
        if kind in ('Add', 'Sub'):
            for first, second in zip(self._raw(reads[0]), self._raw(reads[-1])):
                self._sets.merge(first, second)
            return self._raw(reads[0])
        return self._raw(reads[0]) if len(reads) == 1 and self._is_homogeneous(node, reads[0]) else None

    def _sliced(self, node: onnx.NodeProto) -> np.ndarray:
        numbers = self._raw(node.input[0])
        starts, ends, axes, *steps = (self._graph.constants[name].tolist() for name in node.input[1:] if name)
        for start, end, axis, step in zip(starts, ends, axes, steps[0] if steps else [1] * len(axes)):
            numbers = numbers[start:end:step] if axis % 4 == 1 else numbers
        return numbers

    def _is_homogeneous(self, node: onnx.NodeProto, read: str) -> bool:
        if node.op_type == 'ReduceMean':
            return self._graph.shape(node.output[0])[:2] == self._graph.shape(read)[:2]
        if node.op_type == 'Pad':
            values = [self._graph.constants[name] for name in node.input[2:3] if name]
            return not (attribute(node, 'value') or np.any(values))
        if node.op_type == 'Div':
            return read == node.input[0]
        return node.op_type in (*_HOMOGENEOUS, 'Mul')
