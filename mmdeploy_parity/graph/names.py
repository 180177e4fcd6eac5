"""From an ONNX node back to the PyTorch module that it was traced from."""

from __future__ import annotations

import re
from collections.abc import Collection

from mmdeploy_parity.graph.parts import FixedGraph

# The exporter numbers the later calls of one module: conv, conv_1, conv_2.
_CALL_NUMBER = re.compile(r'_\d+$')


def module_path(node_name: str, modules: Collection[str] = ()) -> str:
    """Read a name such as ``/layer1/layer1.0/conv1/Conv`` as ``layer1.0.conv1``.

    Args:
        modules: The paths that are known to exist, which tell a second call from a name that ends in a number.
    """
    parts: list[str] = []
    for scope in node_name.split('/')[1:-1] if node_name.startswith('/') else []:
        # A numbered child repeats its container's name.
        if parts and scope.startswith(f'{parts[-1]}.'):
            parts.pop()
        first_call = _CALL_NUMBER.sub('', scope)
        is_repeat = '.'.join([*parts, first_call]) in modules and '.'.join([*parts, scope]) not in modules
        parts.append(first_call if is_repeat or first_call.rpartition('.')[2].isdigit() else scope)
    return '.'.join(parts)


class Names:
    """Says where in the model a tensor is."""

    def __init__(self, graph: FixedGraph, modules: Collection[str] = ()):
        self._graph = graph
        self._modules = set(modules)

    def module(self, tensor: str) -> str:
        node = self._graph.nodes[self._graph.producer[tensor]]
        # Old exporters number their nodes, but still name the weights.
        weights = [name.removesuffix('.weight') for name in node.input if name.endswith('.weight')]
        return module_path(node.name, self._modules) or ''.join(weights[:1])

    def node(self, tensor: str) -> str:
        node = self._graph.nodes[self._graph.producer[tensor]]
        return node.name or f'{node.op_type} {tensor}'

    def place(self, tensor: str) -> str:
        """Return the module, the operator and the tensor, without saying any of them twice."""
        if tensor not in self._graph.producer:
            return tensor
        node, module = self._graph.nodes[self._graph.producer[tensor]], self.module(tensor)
        maker = node.name if node.op_type in node.name else f'{node.op_type} {node.name}'.strip()
        exact = tensor if tensor.startswith(maker) else f'{maker}, which makes {tensor}'
        return f'{module} ({exact})' if module else exact
