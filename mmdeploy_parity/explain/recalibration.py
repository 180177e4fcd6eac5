"""Faults in the calibration of a file that ONNX Runtime has quantised.

The file does not record its calibration data, only the ranges that came of it. So the float model is quantised again
in the same way, on half of the samples, and judged on the other half.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mmdeploy_parity.compare.comparator import Judgement
from mmdeploy_parity.explain.causes import general as causes
from mmdeploy_parity.explain.causes.base import Cause
from mmdeploy_parity.explain.explanation import Search
from mmdeploy_parity.explain.status import BEYOND_ROUNDING, Contrast, tested_finding
from mmdeploy_parity.graph.names import node_module
from mmdeploy_parity.graph.quantised import QuantisedGraph, Range
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.models.onnx import OnnxEngine, graph_inputs, load_graph
from mmdeploy_parity.store.spool import Mapped, Spool

MOST_CALIBRATION_SAMPLES = 64

# By this factor, two ranges differ more than two draws of samples would make them.
_OTHER_RANGE = 1.8
# Within this one, on average, they come from the same kind of data.
_SAME_RANGE = 1.15
_WEIGHT_ROUNDING = 0.03
_METHOD = 'Quantised the float model in the same way on half of the samples and judged the others, then the other way.'
_ADVICE = (
    'Calibrate on 20 to 200 varied samples, each exactly as you feed it to the model: with the same normalisation and '
    'colour order.'
)
_SATURATES = (
    "The graph agrees when each node runs as it is written, so the gap lies in ONNX Runtime's fused int8 kernels, "
    'which saturate on a CPU without VNNI. Set session.x64quantprecision to 1, or quantise with reduce_range=True.'
)
_NOT_CALIBRATION = (
    'The float model agrees, and calibrating it on these samples does not help. Try per_channel=True, or leave the '
    'most sensitive nodes in float with nodes_to_exclude.'
)
_OTHER_SETTINGS = 'other operators or settings of the quantiser'


class _Sign(NamedTuple):
    """What the file's ranges point to. ``imitate`` makes calibration data with that fault from a sample."""

    cause: Cause
    where: str
    evidence: str
    imitate: Callable[[Arrays], Arrays] | None = None


class Recalibration:
    """Explains the gap between a float model and its quantised file.

    Args:
        inputs: What both take, for each sample.
        judge: Compares outputs for each sample with the float model's.
    """

    def __init__(
        self,
        file: Path,
        float_file: Path,
        inputs: Sequence[Arrays],
        judge: Callable[[Sequence[Arrays]], Judgement],
        search: Search,
    ):
        self._graph = QuantisedGraph(load_graph(file))
        self._float_file, self._inputs, self._judge, self._search = float_file, inputs, judge, search

    def run(self) -> Sequence[Arrays] | None:
        """Return the outputs without the fault, if one is found and accepted."""
        explanation = self._search.explanation
        self._search.progress.plan('the calibration')
        shipped = self._judge(Mapped(OnnxEngine(self._graph.model), self._inputs))
        if shipped.passes:
            explanation.notes.append(_SATURATES)
        elif self._graph.ranges and len(self._inputs) < 2:
            explanation.notes.append('Its calibration can be tested with two samples or more.')
        elif self._graph.ranges:
            return self._test_calibration(shipped)
        return None

    def _test_calibration(self, shipped: Judgement) -> Sequence[Arrays] | None:
        explanation, outputs = self._search.explanation, self._crosswise(lambda inputs: inputs)
        contrast = Contrast(_METHOD, shipped, self._judge(outputs), BEYOND_ROUNDING)
        if not self._has_same_weights():
            explanation.notes.append("The file's weights are not those of this model. Export and quantise it again.")
            return None
        if not contrast.shows_effect:
            explanation.notes.append(_NOT_CALIBRATION)
            return None
        sign = self._input_range() or self._colour_order() or self._inner_range()
        is_reproduced = self._has_same_nodes or (sign.imitate and self._judge(self._crosswise(sign.imitate)).fails)
        rivals, accept = [] if is_reproduced else [_OTHER_SETTINGS], self._search.accept
        finding = tested_finding(sign.cause, sign.where, contrast, evidence=sign.evidence, rivals=rivals, accept=accept)
        finding.advice = _ADVICE
        finding.source = 'the data that was given to quantize_static'
        explanation.findings.append(finding)
        explanation.unexplained = finding.status == 'suspected' or not contrast.without_cause.passes
        return outputs if finding.status == 'accepted' else None

    def _quantised(self, calibration: Sequence[Arrays]) -> QuantisedGraph:
        file = self._search.scratch / 'quantised.onnx'
        with self._search.progress.step('Quantising again'):
            self._graph.quantiser.quantise(self._float_file, file, calibration)
        return QuantisedGraph(load_graph(file))

    def _calibration(self, edit: Callable[[Arrays], Arrays], start: int = 0, step: int = 1) -> Sequence[Arrays]:
        positions = range(start, len(self._inputs), step)[:MOST_CALIBRATION_SAMPLES]
        return Mapped(lambda position: edit(self._inputs[position]), positions)

    def _crosswise(self, edit: Callable[[Arrays], Arrays]) -> Sequence[Arrays]:
        """Return each sample's outputs from a model that was calibrated on the other half."""
        engines = [OnnxEngine(self._quantised(self._calibration(edit, start, 2)).model) for start in (1, 0)]
        return Spool(engines[position % 2](inputs) for position, inputs in enumerate(self._inputs))

    @cached_property
    def _right(self) -> QuantisedGraph:
        return self._quantised(self._calibration(lambda inputs: inputs))

    @cached_property
    def _has_same_nodes(self) -> bool:
        """Whether the file and the new one differ in nothing but their numbers."""
        ours, theirs = (Counter(node.op_type for node in side.model.graph.node) for side in (self._right, self._graph))
        return ours == theirs

    def _has_same_weights(self) -> bool:
        """Sorted, because an optimiser may transpose a weight. One that the new file keeps in float is passed over."""
        ours = [_values(*weight) for weight in self._right.weights]
        for theirs in (_values(*weight) for weight in self._graph.weights):
            errors = [np.linalg.norm(theirs - one) / np.linalg.norm(one) for one in ours if one.size == theirs.size]
            if min(errors, default=0) > _WEIGHT_ROUNDING:
                return False
        return True

    def _input_range(self) -> _Sign | None:
        names = [value.name for value in graph_inputs(self._graph.model)]
        needed = {found.node.input[0]: found for found in self._right.ranges}
        for found in self._graph.ranges:
            name = found.node.input[0]
            if name in names and name in needed and _mismatch(found, needed[name]) > _OTHER_RANGE:
                imitate = partial(_rescaled, names.index(name), needed[name], found)
                return _Sign(causes.CalibrationRangeMismatch(), name, _describe(name, found, needed[name]), imitate)
        return None

    def _colour_order(self) -> _Sign | None:
        if not (self._has_same_nodes and any(map(_is_colour, self._inputs[0]))):
            return None
        reversed_colours = self._quantised(self._calibration(_reversed_colours))
        errors = [np.mean(np.log(self._mismatches(other))) for other in (reversed_colours, self._right)]
        if errors[0] >= min(errors[1] / 3, np.log(_SAME_RANGE)):
            return None
        evidence = "The file's ranges are those that the samples give with their colour channels reversed."
        return _Sign(causes.CalibrationChannelOrder(), graph_inputs(self._graph.model)[0].name, evidence)

    def _inner_range(self) -> _Sign:
        """Name the tensor whose range fits worst. Too few samples leave it too narrow."""
        pairs = zip(self._graph.ranges, self._right.ranges[: None if self._has_same_nodes else 1])
        found, needed = max(pairs, key=lambda pair: _mismatch(*pair))
        tensor = found.node.input[0] if found.node.op_type == 'QuantizeLinear' else found.node.output[0]
        maker = next((node for node in self._graph.model.graph.node if tensor in node.output), None)
        is_narrow = found.high - found.low < needed.high - needed.low
        is_first = found is self._graph.ranges[0] and _mismatch(found, needed) > _OTHER_RANGE
        cause = causes.CalibrationTooSmall() if is_narrow and not is_first else causes.CalibrationRangeMismatch()
        return _Sign(cause, (maker and node_module(maker)) or tensor, _describe(tensor, found, needed))

    def _mismatches(self, other: QuantisedGraph) -> list[float]:
        return list(map(_mismatch, self._graph.ranges, other.ranges))


def _mismatch(first: Range, second: Range) -> float:
    """Return the factor, 1 at best, by which two ranges miss each other."""
    shared = min(first.high, second.high) - max(first.low, second.low)
    return (max(first.high, second.high) - min(first.low, second.low)) / max(shared, 1e-12)


def _describe(tensor: str, found: Range, needed: Range) -> str:
    has, needs = (f'{side.low:.4g} to {side.high:.4g}' for side in (found, needed))
    return f'{tensor} is calibrated on {has}, and needs {needs}.'


def _values(weight: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Return a weight's sorted steps, which all quantisations of it share, at the size of its mean scale."""
    steps = np.sort(weight, axis=None).astype(np.float32)
    return (steps - steps.mean()) * scales.mean()


def _rescaled(slot: int, source: Range, target: Range, inputs: Arrays) -> Arrays:
    moved = (inputs[slot] - source.low) * ((target.high - target.low) / (source.high - source.low)) + target.low
    return [*inputs[:slot], moved.astype(inputs[slot].dtype), *inputs[slot + 1 :]]


def _is_colour(array: np.ndarray) -> bool:
    return array.ndim == 4 and array.shape[1] == 3


def _reversed_colours(inputs: Arrays) -> Arrays:
    return [array[:, ::-1].copy() if _is_colour(array) else array for array in inputs]
