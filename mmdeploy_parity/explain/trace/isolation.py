"""Tell a faulty operator from an innocent one that only stands where a gap starts.

A graft shows where a file departs, and not why: a branch that the trace froze, or state that a module keeps, departs
at some operator too. So the operator is run alone, on the same inputs, in PyTorch, in the file and in a fresh export.
"""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import torch

from mmdeploy_parity.errors import ParityError, log_error
from mmdeploy_parity.explain.causes.general import OperatorMismatch
from mmdeploy_parity.explain.trace.calls import OUTPUT, ModuleTensor, watching
from mmdeploy_parity.explain.trace.layers import Layer
from mmdeploy_parity.explain.trace.operations import Operation, Values, function_calls, module_operation
from mmdeploy_parity.explain.trace.tracer import Forward, Tracer, are_alike
from mmdeploy_parity.graph.stretches import GraphIndex, Stretch
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.models.module import Exporter, export_module, run_module
from mmdeploy_parity.models.onnx import OnnxEngine, is_training_norm, load_graph
from mmdeploy_parity.results.explanation import Finding

NO_FAULTY_OPERATOR = (
    'No operator there was shown to be wrong on the same inputs. Look for a branch or a number that the export froze, '
    'state kept between calls, an in-place write, or a change to the model since the export.'
)


@dataclass(frozen=True)
class FaultyOperator:
    """An operator of the file that, alone and on the same inputs, computes something else than PyTorch.

    Attributes:
        is_stale: Whether a fresh export computes it rightly, so that the file is at fault and the tools are not.
    """

    name: str
    is_stale: bool

    def describe_in(self, finding: Finding) -> Finding:
        finding.evidence += f' Run alone on the same inputs, {self.name} gives another result in the file.'
        if self.is_stale:
            finding.evidence += ' A fresh export computes it rightly.'
            finding.source = 'the file, which was exported from another version of the model, or edited since'
            finding.advice = 'Export the model as it is now.'
        else:
            finding.evidence += ' So does a fresh export at this opset.'
            finding.advice = f'Try a higher opset. {OperatorMismatch.advice}'
        return finding


def find_faulty_operator(
    model: torch.nn.Module, tracer: Tracer, layer: Layer, calls: Sequence[tuple[Forward, Arrays]]
) -> FaultyOperator | None:
    """Return the operator that accounts for a layer's departure, on the first of ``calls`` that shows it."""
    if _is_in_training_mode(layer.stretch):
        return None
    try:
        for forward, inputs in calls:
            run = _LayerRun(model, tracer, layer, forward, inputs)
            if run.departs:
                return run.faulty_operator()
    except (ParityError, KeyError) as error:  # What cannot run alone is not shown to be wrong alone.
        log_error(error)
    return None


class _LayerRun:
    """One layer on one sample: PyTorch's result, and every tensor that the file computes from PyTorch's inputs."""

    def __init__(self, model: torch.nn.Module, tracer: Tracer, layer: Layer, forward: Forward, inputs: Arrays):
        self._model, self._graph, self._layer = model, tracer.graph, layer
        self._run = lambda: forward(inputs)
        self._names = {other.port: other.stretch.target for other in tracer.layers if other.port}
        self._given = dict(zip(tracer.graph.inputs, inputs))
        self._arguments: dict[int, np.ndarray] = {}
        self._expected: np.ndarray | None = None
        with watching(model, self._keep):
            outputs = self._run()
        if layer.port is None:
            self._expected = outputs[tracer.graph.outputs.index(layer.stretch.target)]
        sources = {name: self._given[name] for name in layer.stretch.sources}
        self._values: Values = {**sources, **layer.stretch.run_each(sources)}

    @property
    def departs(self) -> bool:
        return self._expected is not None and not are_alike(self._expected, self._values[self._layer.stretch.target])

    def faulty_operator(self) -> FaultyOperator | None:
        whole = module_operation(self._model, self._layer, list(self._arguments.values()), self._values)
        if whole:
            return self._examine(whole, may_follow_values=False)
        calls = function_calls(self._model, self._layer, self._run, self._values)
        examined = (self._examine(one, may_follow_values=calls.follow_a_value_read) for one in calls.operations)
        return next(filter(None, examined), None)

    def _keep(self, port: ModuleTensor, tensor: torch.Tensor) -> None:
        if self._expected is not None:
            return
        if self._names.get(port) in self._layer.stretch.sources:
            self._given.setdefault(self._names[port], _copied(tensor))
        if port.module == self._layer.module and port.position != OUTPUT:
            self._arguments[port.position] = _copied(tensor)
        if port == self._layer.port:
            self._expected = _copied(tensor)

    def _examine(self, operation: Operation, *, may_follow_values: bool) -> FaultyOperator | None:
        with torch.no_grad():
            results = _results_of(operation)
        if not results or any(are_alike(results[0], value) for value in self._values.values()):
            return None
        part = next((one for one in self._parts_after(operation.sources) if self._is_mended_by(one, results[0])), None)
        if part is None:
            return None
        fresh = _export_alone(operation, len(results), Exporter.of(self._graph.model))
        in_fresh = OnnxEngine(fresh)(operation.inputs)[0]
        if not are_alike(results[0], in_fresh):
            return FaultyOperator(operation.name, False) if are_alike(self._values[part.target], in_fresh) else None
        ours, theirs = _operators(part.working_nodes), _operators(GraphIndex(fresh).working_nodes)
        if ours == theirs:  # The same operators with the same attributes, so only their constant inputs can differ.
            return None
        has_same_types = [kind for kind, _ in ours] == [kind for kind, _ in theirs]
        is_same_call = operation.is_stock_module or (has_same_types and not may_follow_values)
        return FaultyOperator(operation.name, True) if is_same_call else None

    def _parts_after(self, sources: Sequence[str]) -> Iterator[Stretch]:
        """Yield the parts of the layer that compute a tensor from the values of ``sources`` alone, smallest first."""
        reached = set(sources)
        for node in self._layer.stretch.working_nodes:
            if self._graph.data.intersection(node.input) <= reached:
                reached.update(node.output)
                yield self._graph.stretch(node.output[0], {*sources, *self._layer.stretch.sources})

    def _is_mended_by(self, part: Stretch, result: np.ndarray) -> bool:
        """Whether the layer is right once PyTorch's result takes the place of the part's."""
        assert self._expected is not None
        stretch = self._layer.stretch
        if part.target != stretch.target and result.shape != self._values[part.target].shape:
            return False
        rest = self._graph.stretch(stretch.target, {*stretch.sources, part.target})
        return are_alike(self._expected, rest.run({**self._values, part.target: result}))


def _copied(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().cpu().numpy().copy()


def _results_of(operation: Operation) -> Arrays:
    try:
        return run_module(operation.module, operation.inputs)
    except Exception as error:  # Such as a function that gives no tensor, or a module that needs further arguments.
        log_error(error)
        return []


def _export_alone(operation: Operation, outputs: int, exporter: Exporter) -> onnx.ModelProto:
    names = [f'input_{position}' for position in range(len(operation.inputs))]
    with tempfile.TemporaryDirectory(prefix='mmdeploy_parity_') as scratch:
        file = Path(scratch, 'alone.onnx')
        export_module(operation.module, operation.inputs, names, outputs, file, exporter=exporter)
        return load_graph(file)


def _operators(nodes: Sequence[onnx.NodeProto]) -> list[tuple[str, list[bytes]]]:
    working = [node for node in nodes if node.op_type != 'Identity']
    return [(node.op_type, sorted(item.SerializeToString() for item in node.attribute)) for node in working]


def _is_in_training_mode(stretch: Stretch) -> bool:
    """An export in evaluation mode has no Dropout, and no batch norm that hands on its statistics."""
    return any(node.op_type == 'Dropout' or is_training_norm(node) for node in stretch.working_nodes)
