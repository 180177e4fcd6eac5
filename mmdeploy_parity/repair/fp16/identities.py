"""Formulas that fp16 cannot evaluate, each replaced by an equal one that it can.

Each function takes one node. If the node ends such a formula, it edits the graph and says what it did.
"""

from __future__ import annotations

from collections.abc import Iterable

import onnx

from mmdeploy_parity.graph.edit import EditableGraph, attribute, label
from mmdeploy_parity.repair.fp16.limits import FAINT, ROOMY, Extents

_MEANS = ('ReduceMean', 'GlobalAveragePool')


def factors(graph: EditableGraph, name: str) -> list[str] | None:
    """Return the two tensors whose product this one is. A square has the same one twice."""
    node = graph.producer(name, 'Mul', 'Pow')
    if node is None:
        return None
    if node.op_type == 'Pow':
        return [node.input[0]] * 2 if graph.scalar(node.input[1]) == 2 else None
    return list(node.input) if len(graph.variables(node)) == 2 else None


def centre_moment(graph: EditableGraph, node: onnx.NodeProto, extents: Extents) -> str | None:
    """Turn ``mean(a * b) - mean(a) * mean(b)`` into ``mean((a - mean(a)) * (b - mean(b)))``."""
    mean = graph.producer(node.input[0], *_MEANS) if node.op_type == 'Sub' else None
    if mean is None or mean.input[0] not in extents:
        return None
    values, means = factors(graph, mean.input[0]), factors(graph, node.input[1])
    if values is None or means is None:
        return None
    shape = extents[mean.input[0]].shape
    axes = graph.reduced_axes(mean, len(shape))
    averaged = _averaged(graph, means, axes, len(shape))
    if axes is None or averaged is None or set(averaged) != set(values):
        return None
    if any(extents[name].shape != shape for name in values):
        return None
    centred = {name: _less_its_mean(graph, name, other, axes) for name, other in averaged.items()}
    graph.add_like(mean, [graph.add('Mul', *(centred[name] for name in values)), *mean.input[1:]], node.output)
    return f'{label(node)}: the means are subtracted before the product, not after it, where the terms cancel.'


def _averaged(
    graph: EditableGraph, means: Iterable[str], axes: list[int] | None, rank: int
) -> dict[str, onnx.NodeProto] | None:
    """Return the nodes that compute ``means``, by the tensor that each reads. None unless all average over ``axes``."""
    averaged = {}
    for name in means:
        node = graph.producer(name, *_MEANS)
        if node is None or graph.reduced_axes(node, rank) != axes:
            return None
        averaged[node.input[0]] = node
    return averaged


def _less_its_mean(graph: EditableGraph, name: str, mean: onnx.NodeProto, axes: list[int]) -> str:
    """Add the nodes that subtract a tensor's mean from it, and return their result."""
    kept = mean.output[0] if attribute(mean, 'keepdims', 1) else graph.add_reduction('ReduceMean', name, axes)
    twins = (old.output[0] for old in graph.nodes if old.op_type == 'Sub' and old.input == [name, kept])
    twin, rough = next(twins, None), graph.add('Sub', name, kept)
    # The mean's rounding error is all that a flat image leaves, so it goes too, also from a variance beside this.
    return graph.add('Sub', rough, graph.add_reduction('ReduceMean', rough, axes), output=twin)


def shift_exponentials(graph: EditableGraph, node: onnx.NodeProto, extents: Extents) -> str | None:
    """Subtract the maximum from ``x`` in ``exp(x) / sum(exp(x))`` and in ``log(sum(exp(x)))``."""
    total = graph.producer(node.input[-1], 'ReduceSum') if node.op_type in ('Div', 'Log') else None
    exp = graph.producer(total.input[0], 'Exp') if total else None
    if total is None or exp is None or FAINT < extents[total.output[0]].peak < ROOMY:
        return None
    logits = exp.input[0]
    axes = graph.reduced_axes(total, len(extents[logits].shape))
    if axes is None:
        return None
    if node.op_type == 'Div':
        top = graph.producer(node.input[0], 'Exp')
        if top is None or top.input[0] != logits or not attribute(total, 'keepdims', 1):
            return None
    largest = graph.add_reduction('ReduceMax', logits, axes)
    shifted = graph.add('Exp', graph.add('Sub', logits, largest))
    summed = graph.add_like(total, [shifted, *total.input[1:]])
    if node.op_type == 'Div':
        graph.add_like(node, [shifted, summed], node.output)
    else:
        # The sum over axes of length 1 only gives the maximum the shape of the result.
        offset = graph.add_like(total, [largest, *total.input[1:]])
        graph.add('Add', graph.add('Log', summed), offset, output=node.output[0])
    return f'{label(node)}: the largest value is subtracted before the exponential.'


def fold_softplus(graph: EditableGraph, node: onnx.NodeProto, extents: Extents) -> str | None:
    """Turn ``log(1 + exp(x))`` into ``relu(x) + log(1 + exp(-|x|))``."""
    total = graph.producer(node.input[0], 'Add') if node.op_type == 'Log' else None
    if total is None or 1 not in map(graph.scalar, total.input) or extents[total.output[0]].peak < ROOMY:
        return None
    exp = graph.producer(next(iter(graph.variables(total)), ''), 'Exp')
    if exp is None:
        return None
    small = graph.add('Exp', graph.add('Mul', graph.add('Abs', exp.input[0]), -1.0))
    tail = graph.add('Log', graph.add('Add', small, 1.0))
    graph.add('Add', graph.add('Relu', exp.input[0]), tail, output=node.output[0])
    return f'{label(node)}: log(1 + exp(x)) is computed from exp(-|x|), which cannot overflow.'
