"""Pair a PyTorch model's module calls with the stretches of its ONNX graph, by what the exporter has noted."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, takewhile
from typing import Optional

import numpy as np
import onnx
import torch
from torch.nn.modules.batchnorm import _BatchNorm

from mmdeploy_parity.errors import RunnerError, log_error
from mmdeploy_parity.explain.trace.calls import Call, ModuleTensor
from mmdeploy_parity.graph.names import dynamo_module
from mmdeploy_parity.graph.stretches import GraphIndex, Stretch
from mmdeploy_parity.graph.walk import node_inputs
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.models.onnx import is_from_dynamo

# For each port that has a twin: that tensor, the module that computes it, and a folded norm.
_Pairs = dict[ModuleTensor, tuple[str, Optional[str], Optional[str]]]

_FOLDING_OPERATORS = ('Conv', 'ConvTranspose', 'Gemm')


@dataclass(frozen=True)
class Layer:
    """A tensor that both sides compute.

    Attributes:
        module: The module whose code computes it.
        port: Where PyTorch has it. None for an output of the model.
        stretch: The nodes that compute it from the layers before.
        folded_norm: The batch norm that the exporter folded into the module's weights.
    """

    module: str
    port: ModuleTensor | None
    stretch: Stretch
    folded_norm: str | None = None

    @property
    def description(self) -> str:
        return f'{self.module} (ONNX node {self.stretch.main_node})'


def pair_layers(model: torch.nn.Module, calls: Sequence[Call], graph: GraphIndex, inputs: Arrays) -> list[Layer]:
    """Return the layers in the order in which PyTorch reaches them, with the model's outputs last."""
    pairs = _pair_tensors(model, calls, graph)
    if is_from_dynamo(graph.model):
        pairs = _of_one_shape(pairs, calls, graph, inputs)
    layers: list[Layer] = []
    cuts = dict.fromkeys(graph.inputs, '')
    for port, (tensor, module, norm) in pairs.items():
        stretch = graph.stretch(tensor, cuts)
        layers.append(Layer(module or _owner(model, port.module, stretch, cuts), port, stretch, norm))
        cuts.setdefault(tensor, module or port.module)
    for output in graph.outputs:
        stretch = graph.stretch(output, cuts)
        layers.append(Layer(_owner(model, None, stretch, cuts), None, stretch))
    return layers


def _of_one_shape(pairs: _Pairs, calls: Sequence[Call], graph: GraphIndex, inputs: Arrays) -> _Pairs:
    """Drop the pairs that the exporter's optimiser has broken, as by merging a padding into the next convolution."""
    try:
        theirs = graph.shapes([tensor for tensor, _, _ in pairs.values()], inputs)
    except RunnerError as error:  # The layers will show where it fails.
        log_error(error)
        return pairs
    ours = {call.port(position): shape for call in calls for position, shape in call.shapes.items()}
    return {port: pair for port, pair in pairs.items() if theirs[pair[0]] == ours[port]}


def _owner(model: torch.nn.Module, reader: str | None, stretch: Stretch, cuts: dict[str, str]) -> str:
    """Name the module whose own code lies between other modules: the innermost that holds them all."""
    around = [cuts[source] for source in stretch.sources if cuts[source]]
    if reader:
        # Of a tensor that comes from another part of the model, only the reader's side is certain.
        around = [path for path in around if path.split('.')[0] == reader.split('.')[0]] + [reader]
    elif around:
        last = max(around, key=list(cuts.values()).index)
        around = [path for path in around if path.split('.')[0] == last.split('.')[0]]
    shared = takewhile(lambda names: len(set(names)) == 1, zip(*(path.split('.') for path in around)))
    parts = [names[0] for names in shared]
    while parts and not _runs_other_modules(model.get_submodule('.'.join(parts))):
        parts.pop()
    return '.'.join(parts) or '(the model itself)'


def _runs_other_modules(module: torch.nn.Module) -> bool:
    return any(True for _ in module.children()) and not isinstance(module, (torch.nn.ModuleList, torch.nn.ModuleDict))


def _pair_tensors(model: torch.nn.Module, calls: Sequence[Call], graph: GraphIndex) -> _Pairs:
    pairs: _Pairs = {}
    by_port = {call.port(): call for call in calls}
    nodes_of = _noted_nodes(calls, graph) if is_from_dynamo(graph.model) else _named_nodes(calls, graph)
    for call, nodes in zip(calls, nodes_of):
        writer, is_norm = call.inputs.get(0), isinstance(model.get_submodule(call.module), _BatchNorm)
        if not nodes:
            if writer in pairs and is_norm:
                tensor, module, _ = pairs.pop(writer)
                pairs[call.port()] = tensor, module, call.module
            continue
        # The dynamo exporter notes a layer into which it has folded a batch norm under that norm.
        is_folded = is_norm and writer in by_port and nodes[0].op_type in _FOLDING_OPERATORS
        _pair_call(pairs, by_port[writer] if writer and is_folded else call, call, nodes, graph)
    return pairs


def _pair_call(pairs: _Pairs, call: Call, last: Call, nodes: Sequence[onnx.NodeProto], graph: GraphIndex) -> None:
    """Add the twins of a call's argument and of its result. ``last`` is that call, or the norm folded into it."""
    known = {index: pairs[writer][0] for index, writer in call.inputs.items() if writer in pairs}
    if argument := _only_new_argument(call, nodes, known, graph):
        pairs[call.port(argument[0])] = argument[1], None, None
    pairs[last.port()] = nodes[-1].output[0], call.module, None if last is call else last.module


def _named_nodes(calls: Sequence[Call], graph: GraphIndex) -> Iterator[Sequence[onnx.NodeProto]]:
    """Yield the nodes of each call. The tracing exporter names them after it, and numbers the repeats."""
    totals, seen = Counter(call.scope for call in calls), Counter[str]()
    for call in calls:
        # The exporter drops a call whose result is unused, and then the numbers no longer line up.
        complete = _numbered(call.scope, totals[call.scope] - 1) in graph.scopes
        yield graph.scopes.get(_numbered(call.scope, seen[call.scope]), []) if complete else []
        seen[call.scope] += 1


def _noted_nodes(calls: Sequence[Call], graph: GraphIndex) -> Iterator[Sequence[onnx.NodeProto]]:
    """Likewise for the dynamo exporter, which notes a node's module, and not which call of that it belongs to."""
    runs: dict[str | None, list[list[onnx.NodeProto]]] = defaultdict(list)
    for path, nodes in groupby(graph.working_nodes, dynamo_module):
        runs[path].append(list(nodes))
    split = {path: iter(_split(runs[path], count)) for path, count in Counter(call.module for call in calls).items()}
    return (next(split[call.module], []) for call in calls)


def _split(runs: list[list[onnx.NodeProto]], count: int) -> list[list[onnx.NodeProto]]:
    """Share a module's runs of nodes among its calls. Calls in a row make one run, of the same operators again."""
    if len(runs) == count:
        return runs
    nodes = [node for run in runs for node in run]
    length, kinds = len(nodes) // count, [node.op_type for node in nodes]
    is_repeated = kinds == kinds[:length] * count
    return [nodes[call * length : (call + 1) * length] for call in range(count)] if is_repeated else []


def _only_new_argument(
    call: Call, nodes: Sequence[onnx.NodeProto], known: Mapping[int, str], graph: GraphIndex
) -> tuple[int, str] | None:
    """Pair a call's argument with a tensor that its nodes read, if just one of each is not among the ``known``."""
    made_here = {name for node in nodes for name in node.output}
    read = {name for node in nodes for name in node_inputs(node) if name in graph.data} - made_here
    arguments = [index for index in call.inputs if known.get(index) not in read]
    tensors = read - set(known.values())
    return (arguments[0], tensors.pop()) if len(arguments) == len(tensors) == 1 else None


def _numbered(scope: str, repeat: int) -> str:
    return f'{scope}_{repeat}' if repeat else scope


def holds_other_weights(model: torch.nn.Module, layer: Layer, state: Collection[str] = ()) -> bool:
    """Whether the graph has a tensor in the place of one of the layer's weights, with other values.

    Args:
        state: The paths of the buffers that a call changes, which are no weights.
    """
    if layer.port is None or layer.port.position >= 0:
        return False
    # Sorted, because the exporter may transpose a weight.
    ours = [np.sort(tensor.detach().cpu().numpy(), axis=None) for tensor in _weights(model, layer, state)]
    theirs = [np.sort(array, axis=None) for array in layer.stretch.weights()]
    return bool(_unmatched_sizes(ours, theirs) & _unmatched_sizes(theirs, ours))


def _weights(model: torch.nn.Module, layer: Layer, state: Collection[str]) -> list[torch.Tensor]:
    module = model.get_submodule(layer.module)
    if layer.folded_norm:
        norm = model.get_submodule(layer.folded_norm)
        statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        weight = module.weight.transpose(0, 1) if getattr(module, 'transposed', False) else module.weight
        return list(torch.nn.utils.fuse_conv_bn_weights(weight, module.bias, *statistics))
    tensors = module.state_dict(prefix=f'{layer.module}.').items()
    return [tensor for name, tensor in tensors if tensor.is_floating_point() and name not in state]


def _unmatched_sizes(arrays: Sequence[np.ndarray], others: Sequence[np.ndarray]) -> set[int]:
    def has_twin(array: np.ndarray) -> bool:
        return any(other.size == array.size and np.allclose(array, other, 1e-4, 1e-6) for other in others)

    return {array.size for array in arrays if not has_twin(array)}
