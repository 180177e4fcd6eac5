"""Constants that stand for "tiny" or "huge", moved to where fp16 can hold them.

These edits are not identities. They stay only where the fp32 outputs show that the constant's size is immaterial.
"""

from __future__ import annotations

import numpy as np
import onnx

from mmdeploy_parity.graph.edit import EditableGraph, label
from mmdeploy_parity.graph.ranges import LARGEST
from mmdeploy_parity.repair.fp16.limits import SMALLEST, Extents

GUARDING = ('Add', 'Max', 'Clip')
_KEEPING_ZERO = ('Sqrt', 'Pow', 'Mul', 'Expand', 'Reshape', 'Unsqueeze', 'Squeeze', 'Identity', 'Cast')
_MASK = -(2.0**15)


def find_guard(graph: EditableGraph, node: onnx.NodeProto) -> tuple[int, float] | None:
    """Return the position and value of the positive number that a node adds or takes as its floor."""
    if node.op_type in GUARDING:
        for position, name in enumerate(node.input[:2]):
            value = graph.scalar(name)
            if value is not None and value > 0:
                return position, value
    return None


def must_not_be_zero(graph: EditableGraph, name: str) -> bool:
    """Tell whether a zero in this tensor would reach a divisor or a logarithm."""
    suspects = {name}
    for node in graph.nodes:
        if suspects.isdisjoint(node.input):
            continue
        if node.op_type in ('Div', 'Reciprocal', 'Log') and node.input[-1] in suspects:
            return True
        if node.op_type == 'Pow' and (graph.scalar(node.input[1]) or 0) < 0:
            return True
        if node.op_type in _KEEPING_ZERO:
            suspects.update(node.output)
    return False


def raise_guard(graph: EditableGraph, node: onnx.NodeProto, extents: Extents) -> str | None:
    """Raise a guard against zero that itself rounds to zero."""
    guard = find_guard(graph, node)
    if guard is None or guard[1] > SMALLEST / 2 or not must_not_be_zero(graph, node.output[0]):
        return None
    position, value = guard
    node.input[position] = graph.add_constant(np.full_like(graph.constant(node.input[position]), SMALLEST))
    return f'{label(node)}: the guard {value:.3g}, which is 0 in fp16, is raised to {SMALLEST:.3g}.'


def soften_mask(graph: EditableGraph, node: onnx.NodeProto, extents: Extents) -> str | None:
    """Replace the -1e9 of an attention mask, which is infinite in fp16 and gives NaN when multiplied by 0."""
    if node.op_type not in ('Add', 'Mul', 'Where'):
        return None
    for position, name in enumerate(node.input):
        value = graph.constant(name)
        if value is not None and value.dtype == np.float32 and (np.isfinite(value) & (value < -LARGEST)).any():
            node.input[position] = graph.add_constant(np.maximum(value, _MASK))
            return f'{label(node)}: the mask value {value.min():.3g} is replaced by {_MASK:g}.'
    return None
