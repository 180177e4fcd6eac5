"""Fold a Focus layer, which moves pixels into channels, into the convolution that follows it.

The toolkit runs the slices on the CPU, and then adds up a partial convolution for each in int8.
"""

from __future__ import annotations

import math

import numpy as np
import onnx

from mmdeploy_parity.graph.edit import EditableGraph, attribute, label
from mmdeploy_parity.graph.parts import FixedGraph
from mmdeploy_parity.models.onnx import OnnxEngine

_MOVING = ('Concat', 'Reshape', 'Slice', 'SpaceToDepth', 'Transpose')
# fp32 counts exactly up to here.
_MOST_VALUES = 2**24


def fold_focus(model: onnx.ModelProto, graph: FixedGraph) -> tuple[onnx.ModelProto, list[str]]:
    """Return the model with each such layer folded, and a sentence on each."""
    editable, folded = EditableGraph(model), []
    for key, node in graph.nodes.items():
        if not _is_plain_convolution(graph, node):
            continue
        source = _source(graph, node.input[0])
        origins = _origins(graph, source, node.input[0]) if source else None
        if source is None or origins is None:
            continue
        weights = graph.constants[node.input[1]]
        count, _, height, width = weights.shape
        wider = np.zeros((count, graph.shape(source)[1], 2 * height, 2 * width), np.float32)
        for position, (channel, row, column) in enumerate(origins):
            wider[:, channel, row::2, column::2] += weights[:, position]
        strides = [2 * stride for stride in attribute(node, 'strides', [1, 1])]
        pads = [2 * pad for pad in attribute(node, 'pads', [0] * 4)]
        inputs = [source, editable.add_constant(wider), *node.input[2:]]
        editable.add('Conv', *inputs, output=key, kernel_shape=wider.shape[2:], strides=strides, pads=pads)
        folded.append(f'Folded the Focus layer before {label(node)} into that convolution.')
    return editable.to_model(), folded


def _is_plain_convolution(graph: FixedGraph, node: onnx.NodeProto) -> bool:
    if node.op_type != 'Conv' or node.input[1] not in graph.constants or len(graph.shape(node.input[0])) != 4:
        return False
    forms = attribute(node, 'group', 1), attribute(node, 'dilations', [1, 1]), attribute(node, 'auto_pad', b'NOTSET')
    return forms == (1, [1, 1], b'NOTSET')


def _source(graph: FixedGraph, tensor: str) -> str | None:
    """Return the one tensor of twice the height and width whose values are merely moved into this one."""
    batch, channels, height, width = graph.shape(tensor)
    wanted = (batch, channels / 4, 2 * height, 2 * width)
    sources, pending = set(), [tensor]
    while pending:
        name = pending.pop()
        if graph.shape(name) != wanted and name in graph.nodes and graph.nodes[name].op_type in _MOVING:
            pending += graph.reads(name)
        else:
            sources.add(name)
    source = sources.pop()
    return source if not sources and graph.shape(source) == wanted else None


def _origins(graph: FixedGraph, source: str, tensor: str) -> list[tuple[int, ...]] | None:
    """Return the channel, first row and first column that each channel is taken from, by moving numbered values."""
    shape = graph.shape(source)
    if math.prod(shape) > _MOST_VALUES:
        return None
    numbers = np.arange(math.prod(shape), dtype=np.float32).reshape(shape)
    (moved,) = OnnxEngine(graph.part([source], [tensor]))([numbers])
    origins = [tuple(map(int, np.unravel_index(int(first), shape)[1:])) for first in moved[0, :, 0, 0]]
    for position, (channel, row, column) in enumerate(origins):
        if not np.array_equal(moved[:, position], numbers[:, channel, row::2, column::2]):
            return None
    return origins
