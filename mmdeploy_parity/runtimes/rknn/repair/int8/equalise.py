"""Give the channels of the worst tensors a like range, so that one int8 scale serves them all.

A convolution divides each channel by a factor, and those that read it multiply by it. An activation x * gate(x) in
between becomes u * gate(factor * u), with a depthwise 1x1 convolution for the product. All of it stays in int8.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx

from mmdeploy_parity.graph.edit import EditableGraph, attribute
from mmdeploy_parity.runtimes.rknn.int8.analysis import Analysis
from mmdeploy_parity.runtimes.rknn.int8.layers import Activation, Layers
from mmdeploy_parity.runtimes.rknn.repair.int8.channels import FIXED, ChannelGroups

# A channel that is nearly silent in calibration may not be so later.
_SMALLEST_FACTOR = 1 / 128
# An activation needs little of the negative side, which gets a third of the levels.
NEGATIVE_SHARE = 0.5
# The share of the remaining error that an edit must remove. A gate costs two operators, and the rest is free.
_WORTH_A_GATE, _WORTH_AN_EDIT = 0.04, 0.01
# Rounding just before a detector's scores moves them all one way, which does more harm than noise of that size.
_BIAS_WEIGHT = 8
# Below this, hard swish is 0 and has no gradient, so the ranking cannot see what a cut would do.
_SHUT = -3.0
_MOST_GATES = 10
_TENSORS_TRIED = 48


class Gate(NamedTuple):
    """An activation that was rewritten.

    Attributes:
        floor: The lowest scaled input that it needs. Cut off any higher, a channel that is shut would open.
    """

    tensors: list[str]
    floor: float


@dataclass(frozen=True)
class Equalised:
    """An edited model. Its tensors keep their names.

    Attributes:
        tensors: Those that the factors were chosen for.
        gated: The input of each activation that was rewritten, with its gate.
    """

    model: onnx.ModelProto
    tensors: list[str]
    gated: dict[str, Gate]


def equalise(model: onnx.ModelProto, analysis: Analysis) -> Equalised:
    """Equalise the tensors for which that is expected to remove a good part of the error."""
    layers, ranking = analysis.layers, analysis.ranking
    groups = ChannelGroups(layers)
    factors, is_set = np.ones(groups.count), np.arange(groups.count) == FIXED
    sizes = _sizes(analysis, groups)
    of_scores = layers.branches_to(analysis.scores)
    errors = {name: row * (_BIAS_WEIGHT if name in of_scores else 1) for name, row in ranking.channels.items()}
    error = partial(_error, errors, sizes, groups)
    remaining, chosen = sum(map(np.sum, errors.values())) + sum(ranking.weights.values()), []
    for name in sorted(filter(errors.__contains__, sizes), key=lambda name: -errors[name].sum())[:_TENSORS_TRIED]:
        layer = set(layers.tensors_of(layers.layer(layers.graph.producer[name])))
        own = _shares(sizes, groups, layer & sizes.keys())
        free = groups.of(name)[~is_set[groups.of(name)]]
        # Other tensors may have the same channels, as in a residual block. To fill this one's range can widen theirs.
        offers = [_with_factors(factors, free, shares) for shares in (_shares(sizes, groups, sizes), own, own**0.5)]
        trial = min(offers, key=error)
        gain = error(factors) - error(trial)
        gates = len(_gated(layers, groups, trial))
        added = gates - len(_gated(layers, groups, factors))
        if gates <= _MOST_GATES and gain > remaining * max(added * _WORTH_A_GATE, _WORTH_AN_EDIT):
            factors, remaining, is_set[free] = trial, remaining - gain, True
            chosen.append(name)
    editor = _Editor(model, layers, groups, factors)
    gated = {}
    for name in _gated(layers, groups, factors):
        floor = (np.maximum(analysis.extremes[name][0], _SHUT) / factors[groups.of(name)]).min()
        gated[name] = Gate(editor.gate(name, layers.activations[name]), float(floor))
    return Equalised(editor.graph.to_model(), chosen, gated)


def _sizes(analysis: Analysis, groups: ChannelGroups) -> dict[str, np.ndarray]:
    """Return the range that each channel needs, as a share of its tensor's."""
    sizes = {}
    for name in filter(analysis.extremes.__contains__, groups.tensors):
        low, high = analysis.extremes[name]
        if activation := analysis.layers.activations.get(name):
            low = np.maximum(low, activation.floor) / NEGATIVE_SHARE
        peaks = np.maximum(-low, high)
        sizes[name] = peaks / (peaks.max() or 1)
    return sizes


def _shares(sizes: Mapping[str, np.ndarray], groups: ChannelGroups, tensors: Iterable[str]) -> np.ndarray:
    """Return, for each group of channels, the largest share of the range that it needs in any of the tensors."""
    shares = np.zeros(groups.count)
    for name in tensors:
        np.maximum.at(shares, groups.of(name), sizes[name])
    return shares


def _with_factors(factors: np.ndarray, numbers: np.ndarray, shares: np.ndarray) -> np.ndarray:
    changed = factors.copy()
    changed[numbers] = np.maximum(shares[numbers], _SMALLEST_FACTOR)
    return changed


def _error(
    errors: Mapping[str, np.ndarray], sizes: Mapping[str, np.ndarray], groups: ChannelGroups, factors: np.ndarray
) -> float:
    """Estimate the error of the scaled tensors. A channel's step shrinks by its factor, and grows with the range."""
    total = 0.0
    for name in filter(errors.__contains__, sizes):
        own = factors[groups.of(name)]
        total += float(errors[name] @ own**2) * float((sizes[name] / own).max()) ** 2
    return total


def _gated(layers: Layers, groups: ChannelGroups, factors: np.ndarray) -> list[str]:
    return [name for name in groups.tensors if name in layers.activations and (factors[groups.of(name)] != 1).any()]


class _Editor:
    """Puts the factors into the constants of the nodes on either side."""

    def __init__(self, model: onnx.ModelProto, layers: Layers, groups: ChannelGroups, factors: np.ndarray):
        self.graph = EditableGraph(model)
        self._fixed, self._groups, self._factors = layers.graph, groups, factors
        gates = {key for found in layers.activations.values() for key in found.nodes[:-1]}
        edits = dict(Conv=self._convolution, BatchNormalization=self._batch_norm, Add=self._shift, Sub=self._shift)
        for node in self.graph.nodes:
            key = node.output[0]
            if key in groups.tensors and key not in gates and node.op_type in edits:
                edits[node.op_type](node)

    def gate(self, source: str, activation: Activation) -> list[str]:
        """Give an activation's gate the unscaled values, and return the gate's tensors."""
        graph, factors = self.graph, self._of(source)
        weights = graph.add_constant(factors.reshape(-1, 1, 1, 1))
        unscaled = graph.add('Conv', source, weights, group=len(factors), kernel_shape=[1, 1])
        first = graph.producer(activation.nodes[0])
        assert first is not None
        if first.op_type == 'HardSwish':
            graph.add('Mul', source, graph.add('HardSigmoid', unscaled, alpha=1 / 6), output=first.output[0])
        else:
            first.input[:] = [unscaled if name == source else name for name in first.input]
        return [unscaled, *activation.nodes[:-1]]

    def _of(self, tensor: str) -> np.ndarray:
        return self._factors[self._groups.of(tensor)]

    def _multiply(self, node: onnx.NodeProto, slot: int, factors: np.ndarray) -> None:
        if (factors != 1).any() and any(node.input[slot : slot + 1]):
            node.input[slot] = self.graph.add_constant(self._fixed.constants[node.input[slot]] * factors)

    def _convolution(self, node: onnx.NodeProto) -> None:
        before, after, groups = self._of(node.input[0]), self._of(node.output[0]), attribute(node, 'group', 1)
        read = np.repeat(before.reshape(groups, -1), len(after) // groups, axis=0)
        self._multiply(node, 1, (read / after[:, None])[..., None, None])
        self._multiply(node, 2, 1 / after)

    def _batch_norm(self, node: onnx.NodeProto) -> None:
        before, after = self._of(node.input[0]), self._of(node.output[0])
        self._multiply(node, 1, before / after)
        self._multiply(node, 2, 1 / after)
        self._multiply(node, 3, 1 / before)

    def _shift(self, node: onnx.NodeProto) -> None:
        for slot, name in enumerate(node.input):
            if name in self._fixed.constants:
                self._multiply(node, slot, 1 / self._of(node.output[0]).reshape(1, -1, 1, 1))
