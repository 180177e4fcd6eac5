"""From an ONNX node back to the PyTorch module that it was traced from."""

from __future__ import annotations

import re
from collections.abc import Collection

import onnx

from mmdeploy_parity.graph.parts import FixedGraph
from mmdeploy_parity.models.onnx import DYNAMO_SCOPES, node_metadata

# The exporter numbers the later calls of one module: conv, conv_1, conv_2.
_CALL_NUMBER = re.compile(r'_\d+$')
# The dynamo exporter writes a Python list of paths. Some of its versions number a later call: conv@1.
_QUOTED_PATH = re.compile(r"'([^'@]*)(?:@\d+)?'")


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


def dynamo_module(node: onnx.NodeProto) -> str | None:
    """Return the path of the module that the dynamo exporter has noted. None for another exporter's node."""
    # The modules come from the outermost inward, and the operation is last.
    paths = _QUOTED_PATH.findall(node_metadata(node).get(DYNAMO_SCOPES, ''))
    return paths[-2] if paths[1:] else None


def node_module(node: onnx.NodeProto, modules: Collection[str] = ()) -> str:
    """Return the path of the module that a node comes from, whichever exporter made it."""
    path = dynamo_module(node)
    if path is None:
        return module_path(node.name, modules)
    # A convolution into which a batch norm was folded is noted under the norm, and keeps its own weight's name.
    weights = [name.removesuffix('.weight') for name in node.input[1:2] if name.endswith('.weight')]
    is_folded = node.op_type != 'BatchNormalization' and 'batch_norm' in node_metadata(node)[DYNAMO_SCOPES]
    return weights[0] if weights and is_folded else path


class Names:
    """Says where in the model a tensor is."""

    def __init__(self, graph: FixedGraph, modules: Collection[str] = ()):
        self._graph = graph
        self._modules = set(modules)

    def module(self, tensor: str) -> str:
        node = self._graph.nodes[self._graph.producer[tensor]]
        # Old exporters number their nodes, but still name the weights.
        weights = [name.removesuffix('.weight') for name in node.input if name.endswith('.weight')]
        return node_module(node, self._modules) or ''.join(weights[:1])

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
