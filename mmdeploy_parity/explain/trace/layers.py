"""Pair a PyTorch model's module calls with the stretches of its ONNX graph, by the names the exporter gave."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

import numpy as np
import onnx
import torch
from torch.nn.modules.batchnorm import _BatchNorm

from mmdeploy_parity.explain.trace.calls import Call, ModuleTensor
from mmdeploy_parity.graph.stretches import GraphIndex, Stretch
from mmdeploy_parity.graph.walk import node_inputs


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


def pair_layers(model: torch.nn.Module, calls: Sequence[Call], graph: GraphIndex) -> list[Layer]:
    """Return the layers in the order in which PyTorch reaches them, with the model's outputs last."""
    pairs = _pair_tensors(model, calls, graph)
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


def _pair_tensors(
    model: torch.nn.Module, calls: Sequence[Call], graph: GraphIndex
) -> dict[ModuleTensor, tuple[str, str | None, str | None]]:
    """Return, for each port that has a twin, that tensor, the module that computes it, and a folded norm."""
    pairs: dict[ModuleTensor, tuple[str, str | None, str | None]] = {}
    totals, seen = Counter(call.scope for call in calls), Counter[str]()
    for call in calls:
        # The exporter drops a call whose result is unused, and then the numbers no longer line up.
        complete = _numbered(call.scope, totals[call.scope] - 1) in graph.scopes
        nodes = graph.scopes.get(_numbered(call.scope, seen[call.scope])) if complete else None
        seen[call.scope] += 1
        if not nodes:
            writer = call.inputs.get(0)
            if writer in pairs and isinstance(model.get_submodule(call.module), _BatchNorm):
                tensor, module, _ = pairs.pop(writer)
                pairs[call.port()] = tensor, module, call.module
            continue
        known = {index: pairs[writer][0] for index, writer in call.inputs.items() if writer in pairs}
        if argument := _only_new_argument(call, nodes, known, graph):
            pairs[call.port(argument[0])] = argument[1], None, None
        pairs[call.port()] = nodes[-1].output[0], call.module, None
    return pairs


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


def holds_other_weights(model: torch.nn.Module, layer: Layer) -> bool:
    """Whether the graph has a tensor in the place of one of the layer's weights, with other values."""
    if layer.port is None or layer.port.position >= 0:
        return False
    module = model.get_submodule(layer.module)
    expected = [tensor for tensor in module.state_dict().values() if tensor.is_floating_point()]
    if layer.folded_norm:
        norm = model.get_submodule(layer.folded_norm)
        statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        expected = list(torch.nn.utils.fuse_conv_bn_weights(module.weight, module.bias, *statistics))
    # Sorted, because the exporter may transpose a weight.
    ours = [np.sort(tensor.detach().cpu().numpy(), axis=None) for tensor in expected]
    for theirs in layer.stretch.weights():
        candidates = [weight for weight in ours if weight.size == theirs.size]
        if candidates and not any(np.allclose(np.sort(theirs, axis=None), w, 1e-4, 1e-6) for w in candidates):
            return True
    return False
