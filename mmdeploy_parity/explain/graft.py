"""Why an ONNX file's tensors differ from PyTorch's. Needs torch, but no OpenMMLab package."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
import torch

from mmdeploy_parity.compare.comparator import Judgement
from mmdeploy_parity.explain.causes.base import Cause
from mmdeploy_parity.explain.causes.general import OperatorMismatch
from mmdeploy_parity.explain.causes.graph import CheckpointMismatch
from mmdeploy_parity.explain.explanation import Search
from mmdeploy_parity.explain.trace.calls import ModuleTensor, watching
from mmdeploy_parity.explain.trace.layers import Layer, holds_other_weights
from mmdeploy_parity.explain.trace.tracer import Forward, Tracer
from mmdeploy_parity.report.text import plural
from mmdeploy_parity.results.explanation import Experiment
from mmdeploy_parity.runners.engine import Arrays
from mmdeploy_parity.runners.onnx import graph_inputs
from mmdeploy_parity.store.spool import Spool

_SAMPLES_TO_TRACE = 8


@dataclass(frozen=True)
class TracedModel:
    """A PyTorch model and its export, with the call and the inputs of each sample."""

    module: torch.nn.Module
    graph: onnx.ModelProto
    calls: Sequence[tuple[Forward, Arrays]]


def explain_export(
    model: TracedModel, judge: Callable[[Sequence[Arrays]], Judgement], search: Search
) -> Sequence[Arrays] | None:
    """Make PyTorch compute the layers that depart with the file's own nodes, and see whether the gap closes.

    Args:
        judge: Compares the ONNX model's outputs with the reference that it is given.

    Returns:
        PyTorch's outputs while it imitates the accepted causes, if any of those was found.
    """
    explanation, progress = search.explanation, search.progress
    progress.plan('the layer trace', 'the proof by grafting')
    tracer = Tracer(model.module, model.graph, *model.calls[0])
    for call in progress.track(model.calls[:_SAMPLES_TO_TRACE], 'Tracing the layers'):
        tracer.add_sample(*call)
    explanation.layers = tracer.errors()
    search.save()
    progress.plan('the proof by grafting')
    groups: dict[type[Cause], list[Layer]] = {}
    for layer in tracer.departures():
        kind: type[Cause] = CheckpointMismatch if holds_other_weights(model.module, layer) else OperatorMismatch
        groups.setdefault(kind, []).append(layer)

    def imitating(kinds: Collection[type[Cause]]) -> Sequence[Arrays]:
        layers = [layer for kind in kinds for layer in groups[kind]]
        return Spool(_grafted(model, tracer, layers, *call) for call in progress.timed(model.calls))

    whole, findings = judge(imitating(groups)), explanation.findings
    # With no layer paired, the one stretch is the whole file, and grafting that shows nothing.
    is_located = any(layer.port for layer in tracer.layers) or not any(model.module.children())
    for kind, layers in groups.items() if is_located else ():
        partial = judge(imitating(groups.keys() - {kind}))
        evidence = f'{layers[0].stretch.main_node} is wrong on correct inputs'
        evidence += f', as are {plural(len(layers) - 1, "later layer")}.' if layers[1:] else '.'
        if whole.passes and not partial.passes:
            method = f"PyTorch computed {plural(len(layers), 'layer')} with the file's own nodes."
            experiment = Experiment(method=method, gap_with=partial.summary, gap_without=whole.summary)
            finding = kind().finding('proven', layers[0].module, evidence=evidence, experiment=experiment)
            findings.append(finding.model_copy(update={'status': 'accepted'}) if kind.id in search.accept else finding)
        elif not whole.passes:
            findings.append(kind().finding('suspected', layers[0].module, evidence=evidence))
    accepted = [kind for kind in groups if any(one.id == kind.id and one.status == 'accepted' for one in findings)]
    explanation.unexplained = not (whole.passes and findings)
    return imitating(accepted) if accepted else None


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
