"""Why an ONNX file's tensors differ from PyTorch's. Needs torch, but no OpenMMLab package."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx
import torch

from mmdeploy_parity.compare.comparator import Judgement
from mmdeploy_parity.explain.causes.base import Cause
from mmdeploy_parity.explain.causes.general import OperatorMismatch
from mmdeploy_parity.explain.causes.graph import CheckpointMismatch, ModuleMissing, TracedShapeConstant
from mmdeploy_parity.explain.explanation import Explanation, Search
from mmdeploy_parity.explain.status import Contrast, tested_finding
from mmdeploy_parity.explain.trace.calls import ModuleTensor, watching
from mmdeploy_parity.explain.trace.isolation import NO_FAULTY_OPERATOR, FaultyOperator, find_faulty_operator
from mmdeploy_parity.explain.trace.layers import Layer, holds_other_weights
from mmdeploy_parity.explain.trace.missing import missing_modules, skipping
from mmdeploy_parity.explain.trace.tracer import Forward, Tracer
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.models.onnx import graph_inputs
from mmdeploy_parity.report.text import plural
from mmdeploy_parity.results.explanation import Finding, LadderStep
from mmdeploy_parity.store.spool import Spool

Calls = Sequence[tuple[Forward, Arrays]]

_SAMPLES_TO_TRACE = 8
_LAYERS_TO_ISOLATE = 6
_FROZEN_SIZE = 'a size that the trace has frozen, which a sample of the size that you exported at would rule out'


class Suspicion(NamedTuple):
    """A cause that is not yet proven."""

    cause: type[Cause]
    where: str
    evidence: str


@dataclass(frozen=True)
class TracedModel:
    """A PyTorch model and its export, with the call and the inputs of each sample.

    Attributes:
        to_trace: The positions of the samples, with those that show the gap first.
        state: The paths of the attributes that a call changes.
        frozen_in: Returns what a trace is shown to freeze in a layer, as a cause with its place and its evidence.
    """

    module: torch.nn.Module
    graph: onnx.ModelProto
    calls: Calls
    to_trace: Sequence[int]
    state: Collection[str] = ()
    frozen_in: Callable[[Layer], Suspicion | None] = lambda _: None


@dataclass(frozen=True)
class SizeFault:
    """What exporting the model again, at two sizes, has shown.

    Attributes:
        modules: Those that depart only when the model is traced at another size than it runs at.
        experiment: Proves that this is the whole gap, where the export at the other size behaves as the file does.
        is_open: Whether a frozen size may be behind the gap, though no export has shown it. No operator is proven then.
    """

    modules: Collection[str] = ()
    experiment: Contrast | None = None
    is_open: bool = False


def explain_export(
    model: TracedModel, judge: Callable[[Sequence[Arrays]], Judgement], search: Search, size: SizeFault
) -> Sequence[Arrays] | None:
    """Make PyTorch compute the layers that depart with the file's own nodes, and see whether the gap closes.

    Args:
        judge: Compares the ONNX model's outputs with the reference that it is given.

    Returns:
        PyTorch's outputs while it imitates the accepted causes, if any of those was found.
    """
    return report_grafts(Grafting(model, search, size), judge, search)


def report_grafts(
    grafting: Grafting, judge: Callable[[Sequence[Arrays]], Judgement], search: Search
) -> Sequence[Arrays] | None:
    """Put the layers' errors and causes into the explanation. It takes and returns what `explain_export` does."""
    explanation, progress, size = search.explanation, search.progress, grafting.size
    explanation.layers = grafting.tracer.errors()
    search.save()
    if size.experiment:
        return _report_traced_size(grafting, size.experiment, search)
    progress.plan('the proof by grafting')
    kinds, findings = grafting.kinds, explanation.findings
    whole = judge(grafting.imitating(kinds))
    for kind in filter(grafting.is_located, kinds):
        partial = judge(grafting.imitating([other for other in kinds if other is not kind]))
        if whole.passes and partial.passes:
            continue
        if kind is _UnknownCause:
            _report_place(grafting.groups[kind], explanation)
        else:
            findings.append(grafting.finding(kind, partial, whole, search))
    is_open = bool(explanation.ladder) or any(one.status == 'suspected' for one in findings)
    explanation.unexplained = is_open or not (whole.passes and findings)
    return _with_accepted(grafting, findings)


def _with_accepted(grafting: Grafting, findings: Sequence[Finding]) -> Sequence[Arrays] | None:
    """Return PyTorch's outputs while it imitates the accepted causes, or None if there is none."""
    accepted = {finding.id for finding in findings if finding.status == 'accepted'}
    kinds = [kind for kind in grafting.kinds if kind.id in accepted]
    return grafting.imitating(kinds) if kinds else None


def _report_place(layers: Sequence[Layer], explanation: Explanation) -> None:
    places = [layer.description for layer in layers[:3]]
    explanation.ladder.append(LadderStep(step='exporter or runtime', differs=True, places=places))
    explanation.notes.append(NO_FAULTY_OPERATOR)


def _report_traced_size(grafting: Grafting, contrast: Contrast, search: Search) -> Sequence[Arrays] | None:
    layers = grafting.groups.get(TracedShapeConstant)
    where = layers[0].module if layers else '(the model itself)'
    evidence = 'An export traced at the size that it runs at is right, and one traced at another behaves as the file.'
    finding = tested_finding(TracedShapeConstant(), where, contrast, evidence=evidence, accept=search.accept)
    search.explanation.findings.append(finding)
    search.explanation.unexplained = finding.status == 'suspected'
    search.save()
    return grafting.imitating([TracedShapeConstant]) if finding.status == 'accepted' else None


class _UnknownCause(Cause):
    """Stands for the layers of which only the place is known. It is never reported as a cause."""

    id = ''


class Grafting:
    """The ways in which a file departs from its model, by cause, and PyTorch's imitation of each."""

    def __init__(self, model: TracedModel, search: Search, size: SizeFault):
        self._model, self._progress, self.size = model, search.progress, size
        self._progress.plan('the layer trace', 'the proof by grafting')
        self._suspicions: dict[type[Cause], Suspicion] = {}
        self._calls = [model.calls[position] for position in model.to_trace[:_SAMPLES_TO_TRACE]]
        self._operators: list[FaultyOperator | None] = []
        self.groups: dict[type[Cause], list[Layer]] = {}
        # A module that a branch on the size has left out of the trace is no fault of its own.
        self._missing = (
            [] if size.experiment else missing_modules(model.module, model.graph, *self._calls[0], search.progress)
        )
        # Nor is one that computes nothing in the state that it was traced in.
        self._missing = [path for path in self._missing if not any(one.startswith(f'{path}.') for one in model.state)]
        with skipping(model.module, self._missing):
            self.tracer = Tracer(model.module, model.graph, *self._calls[0])
            for call in search.progress.track(self._calls, 'Tracing the layers'):
                self.tracer.add_sample(*call)
            for layer in self.tracer.departures():
                self.groups.setdefault(self._classify(layer), []).append(layer)
        self.kinds: list[type[Cause]] = [*self.groups, *([ModuleMissing] if self._missing else [])]

    def _classify(self, layer: Layer) -> type[Cause]:
        if holds_other_weights(self._model.module, layer, self._model.state):
            return CheckpointMismatch
        if self.size.experiment or layer.module in self.size.modules:
            return TracedShapeConstant
        if frozen := self._model.frozen_in(layer):
            return self._suspicions.setdefault(frozen.cause, frozen).cause
        if self.size.is_open:
            return OperatorMismatch
        # Each takes an export, and a network repeats its layers.
        if len(self._operators) >= _LAYERS_TO_ISOLATE:
            return OperatorMismatch if all(self._operators) else _UnknownCause
        with self._progress.step('Running an operator alone'):
            self._operators.append(find_faulty_operator(self._model.module, self.tracer, layer, self._calls))
        return OperatorMismatch if self._operators[-1] else _UnknownCause

    def finding(self, kind: type[Cause], partial: Judgement, whole: Judgement, search: Search) -> Finding:
        """``whole`` is the gap while PyTorch imitates every kind, and ``partial`` while it leaves out this one."""
        where, evidence, method = self._describe(kind)
        contrast = Contrast(method, partial, whole) if whole.passes else None
        rivals = [_FROZEN_SIZE] if kind is OperatorMismatch and self.size.is_open else []
        finding = tested_finding(kind(), where, contrast, evidence=evidence, rivals=rivals, accept=search.accept)
        operator = next(filter(None, self._operators), None)
        return operator.describe_in(finding) if operator and kind is OperatorMismatch else finding

    def is_located(self, kind: type[Cause]) -> bool:
        """With no layer paired, the one stretch is the whole file, and grafting that shows nothing."""
        has_pairs = any(layer.port for layer in self.tracer.layers)
        return kind is ModuleMissing or has_pairs or not any(self._model.module.children())

    def _describe(self, kind: type[Cause]) -> tuple[str, str, str]:
        """Return a cause's place, its evidence and the method of its experiment."""
        if kind is ModuleMissing:
            modules = [f'{path} ({type(self._model.module.get_submodule(path)).__name__})' for path in self._missing]
            named = ', '.join(modules)
            return self._missing[0], f'The file has no node for {named}.', f'PyTorch skipped {named}.'
        layers = self.groups[kind]
        fault = 'is right only at the traced size' if kind is TracedShapeConstant else 'is wrong on correct inputs'
        evidence = f'{layers[0].stretch.main_node} {fault}'
        evidence += f', as are {plural(len(layers) - 1, "later layer")}.' if layers[1:] else '.'
        _, where, evidence = self._suspicions.get(kind, (kind, layers[0].module, evidence))
        return where, evidence, f"PyTorch computed {plural(len(layers), 'layer')} with the file's own nodes."

    def imitating(self, kinds: Collection[type[Cause]], calls: Calls | None = None) -> Sequence[Arrays]:
        """Return PyTorch's outputs for each sample. ``calls`` takes the place of the model's own."""
        model, calls = self._model, calls or self._model.calls
        layers = [layer for kind in kinds for layer in self.groups.get(kind, [])]
        with skipping(model.module, self._missing if ModuleMissing in kinds else []):
            return Spool(_grafted(model, self.tracer, layers, *call) for call in self._progress.timed(calls))


def _grafted(model: TracedModel, tracer: Tracer, layers: Sequence[Layer], forward: Forward, inputs: Arrays) -> Arrays:
    # The code after the last module has no module to be grafted at, so its result is replaced afterwards.
    ends = [layer for layer in layers if layer.port is None]
    sources = {name for layer in ends for name in layer.stretch.sources}
    tensors = {layer.port: layer.stretch.target for layer in tracer.layers if layer.stretch.target in sources}
    values: dict[str, np.ndarray] = {value.name: array for value, array in zip(graph_inputs(model.graph), inputs)}

    def keep(port: ModuleTensor, tensor: torch.Tensor) -> None:
        if port in tensors:
            values.setdefault(tensors[port], tensor.detach().cpu().numpy().copy())

    with tracer.grafted(model.module, layers, inputs), watching(model.module, keep):
        outputs = list(forward(inputs))
    names = [value.name for value in model.graph.graph.output]
    for layer in ends:
        outputs[names.index(layer.stretch.target)] = layer.stretch.run(values)
    return outputs
