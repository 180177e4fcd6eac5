"""Which tensors a node reads, and which nodes a tensor needs."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

import onnx


def node_inputs(node: onnx.NodeProto) -> list[str]:
    """Return the tensors that a node reads, with those that its branches or its loop body take from outside."""
    names = [name for name in node.input if name]
    for body in (attribute.g for attribute in node.attribute if attribute.HasField('g')):
        own = {value.name for value in (*body.input, *body.initializer)}
        own.update(name for inner in body.node for name in inner.output)
        names += [name for inner in body.node for name in node_inputs(inner) if name not in own]
        names += [value.name for value in body.output if value.name not in own]
    return names


def needed_nodes(nodes: Sequence[onnx.NodeProto], outputs: Iterable[str], given: Collection[str]) -> list:
    """Return, in order, the nodes that compute ``outputs`` from the ``given`` tensors."""
    wanted, needed = set(outputs), []
    for node in reversed(nodes):
        if any(name in wanted and name not in given for name in node.output):
            needed.append(node)
            wanted.update(node_inputs(node))
    return needed[::-1]
