"""Look inside the simulator: the error of each layer, accumulated and on its own."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

from mmdeploy_parity.compare.tensors import relative_l2, summarise_tensors, worst_error
from mmdeploy_parity.errors import ToolkitError
from mmdeploy_parity.graph.parts import FixedGraph, Values
from mmdeploy_parity.graph.walk import needed_nodes
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.models.onnx import OnnxEngine
from mmdeploy_parity.results.explanation import LayerError
from mmdeploy_parity.runtimes.rknn.explain.case import BuildChange
from mmdeploy_parity.runtimes.rknn.explain.experiments import BuildExperiments, host_nodes
from mmdeploy_parity.runtimes.rknn.explain.fp16 import rounded_constants
from mmdeploy_parity.runtimes.rknn.toolkit.parts import SimulatedPart

# The toolkit fuses these into the layer before. Exposing what lies between would add a rounding that does not ship.
_FUSED = ('BatchNormalization', 'Clip', 'LeakyRelu', 'PRelu', 'Relu')
_AFFINE = ('Add', 'Div', 'Mul', 'Sub')
_POINTWISE = ('Add', 'Clip', 'Div', 'Erf', 'HardSigmoid', 'Mul', 'Pow', 'Relu', 'Sigmoid', 'Softplus', 'Tanh')
_LAYER_NORM = ('ReduceMean', 'Sub', 'Pow', 'ReduceMean', 'Add', 'Sqrt', 'Div')
_LAYERS_TO_RANK = 96
# A trace takes about 20 bytes of memory for each value.
_MOST_VALUES_TO_SHOW = 100_000_000


@dataclass(frozen=True)
class Trace:
    """One sample's run through a copy of the model that returns its inner tensors.

    Attributes:
        expected: Every tensor in fp32.
        simulated: The traced tensors in the simulator, in the graph's order.
        local: Each traced tensor in fp32, but from the simulator's own inputs to its layer.
    """

    sample: Arrays
    expected: Values
    simulated: Values
    local: Values

    def accumulated(self, tensor: str) -> float:
        return relative_l2(self.expected[tensor], self.simulated[tensor])

    def own(self, tensor: str) -> float:
        """Return a layer's own error: NaN where its inputs were already beyond use."""
        local = self.local[tensor]
        # Where the true result is nearly all zeros, its relative error is noise.
        floor = 1e-4 * math.sqrt(local.size)
        if not np.isfinite(local).all():
            return math.nan
        error = np.linalg.norm(self.simulated[tensor].astype(np.float64) - local)
        return (
            float(error / max(float(np.linalg.norm(local.astype(np.float64))), floor))
            if np.isfinite(error)
            else math.inf
        )


def worst_sample(experiments: BuildExperiments, changes: Sequence[BuildChange]) -> Arrays:
    pairs = zip(experiments.reference, experiments.outputs(changes))
    errors = [worst_error(summarise_tensors([ours], [theirs], experiments.graph.outputs)) for ours, theirs in pairs]
    return experiments.case.inputs[int(np.argmax(errors))]


def is_worth_tracing(experiments: BuildExperiments, changes: Sequence[BuildChange]) -> bool:
    """Tell whether a trace that only the report would show is at hand, or small enough."""
    graph = experiments.graph
    values = sum(math.prod(graph.shape(name)) for name in graph.producer if graph.is_float(name))
    return frozenset(changes) in experiments.last_trace or values <= _MOST_VALUES_TO_SHOW


def trace_layers(experiments: BuildExperiments, changes: Sequence[BuildChange]) -> Trace:
    """Trace the worst sample through the build with these changes. Nodes on the host hand on their exact values."""
    key = frozenset(changes)
    if key not in experiments.last_trace:
        # A build that hangs the toolkit would hang it again.
        experiments.last_trace = {key: None}
        experiments.last_trace = {key: _trace(experiments, changes)}
    if (trace := experiments.last_trace[key]) is None:
        raise ToolkitError('The toolkit cannot build this model with its inner tensors exposed.')
    return trace


def _trace(experiments: BuildExperiments, changes: Sequence[BuildChange]) -> Trace:
    graph, build, hosted = experiments.graph, experiments.build(changes), host_nodes(changes)
    sample = worst_sample(experiments, changes)
    expected = graph.values(sample)
    traced = [
        name for name, key in graph.producer.items() if key not in hosted and _is_traced(graph, name, build.quantises)
    ]
    if not traced:
        return Trace(sample, expected, {}, {})
    given = [*graph.inputs, *graph.boundary(hosted)[1]]
    with experiments.progress.step('Tracing the layers in the simulator'):
        simulated = SimulatedPart(
            experiments.free_worker(), graph, given, traced, build, experiments.seen_calibration(build)
        )(expected)
    # Rounding the weights is no fault of an fp16 operator.
    constants = {} if build.quantises else rounded_constants(graph, graph.nodes)
    known = {**{name: expected[name] for name in given}, **simulated}
    return Trace(sample, expected, simulated, _recompute(graph, known, traced, constants))


def _is_traced(graph: FixedGraph, tensor: str, quantised: bool) -> bool:
    if not graph.is_float(tensor) or not graph.shape(tensor) or 0 in graph.shape(tensor):
        return False
    following = [graph.nodes[key].op_type for key in graph.consumers.get(tensor, ())]
    if tensor in graph.outputs:
        return True
    # The toolkit makes one operator of x * gate(x), and of a layer norm. With their insides exposed, its optimiser
    # runs without end.
    if not following or _within_gate(graph, tensor) or _within_norm(graph, tensor):
        return False
    is_fused = len(following) == 1 and (following[0] in _FUSED or _is_rescaled(graph, tensor))
    return not (quantised and (is_fused or any(_within_gate(graph, key) for key in graph.consumers[tensor])))


def _is_rescaled(graph: FixedGraph, tensor: str) -> bool:
    """Tell whether a tensor's one reader only scales or shifts it, which the toolkit folds into a layer beside it."""
    (reader,) = graph.consumers[tensor]
    return graph.nodes[reader].op_type in _AFFINE and [*filter(graph.varies, graph.reads(reader))] == [tensor]


def _within_gate(graph: FixedGraph, tensor: str) -> bool:
    """Tell whether a tensor lies inside an activation of the form x * f(x), such as SiLU, Mish, GELU or hard swish."""

    def sole_source(name: str) -> str | None:
        key = graph.producer.get(name)
        sources = [*filter(graph.varies, graph.reads(key))] if key and graph.nodes[key].op_type in _POINTWISE else []
        return sources[0] if len(sources) == 1 else None

    origins, name = set(), tensor
    while source := sole_source(name):
        origins.add(name := source)
    name = tensor
    while origins and len(readers := graph.consumers.get(name, [])) == 1:
        if sole_source(readers[0]) is None:
            return graph.nodes[readers[0]].op_type == 'Mul' and not origins.isdisjoint(graph.reads(readers[0]))
        name = readers[0]
    return False


def _within_norm(graph: FixedGraph, tensor: str) -> bool:
    """Tell whether a tensor lies inside a layer norm that is spelt out, as it is below opset 17."""

    def continues(name: str, steps: Sequence[str], neighbours: Callable[[str], Iterable[str]]) -> bool:
        if name not in graph.nodes or graph.nodes[name].op_type != steps[0]:
            return False
        return not steps[1:] or any(continues(other, steps[1:], neighbours) for other in neighbours(name))

    return any(
        continues(tensor, _LAYER_NORM[step:], lambda name: graph.consumers.get(name, ()))
        and continues(tensor, _LAYER_NORM[step::-1], graph.reads)
        for step in range(len(_LAYER_NORM) - 1)
    )


def _recompute(graph: FixedGraph, known: Values, traced: Sequence[str], constants: Values) -> Values:
    """Compute each traced tensor from the ``known`` values of those before it, all in one run."""
    nodes = []
    for original in needed_nodes(list(graph.nodes.values()), traced, known.keys() - set(traced)):
        nodes.append(onnx.NodeProto())
        nodes[-1].CopyFrom(original)
        nodes[-1].output[:] = [f'{name}#local' if name in known else name for name in original.output]
    outputs = {f'{name}#local': name for name in traced}
    model = graph.assemble(nodes, list(known), list(outputs), constants=constants, like=outputs)
    return dict(zip(traced, OnnxEngine(model, optimise=False)(list(known.values()))))


def layer_errors(experiments: BuildExperiments, trace: Trace, faulty: Collection[str]) -> list[LayerError]:
    """Return the trace for the report, with the ``faulty`` tensors marked."""
    return [
        LayerError(
            module=experiments.names.module(tensor),
            node=experiments.names.node(tensor),
            accumulated=_finite(trace.accumulated(tensor)),
            own=_finite(trace.own(tensor)),
            departs=tensor in faulty,
        )
        for tensor in trace.simulated
    ]


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def output_effects(graph: FixedGraph, trace: Trace) -> dict[str, float]:
    """Return the error that each layer's own error alone causes in the outputs, largest first.

    A layer's relative error says little: that of a tensor with one huge channel is tiny, while the others are lost.
    """
    errors = {name: np.nan_to_num(trace.simulated[name] - trace.local[name]) for name in trace.simulated}
    typical = {
        name: np.median(np.abs(trace.local[name][trace.local[name] != 0].ravel()[:100_000].tolist() or [1]))
        for name in errors
    }
    suspects = sorted(errors, key=lambda name: -np.abs(errors[name]).mean() / typical[name])[:_LAYERS_TO_RANK]
    nodes = []
    for original in graph.nodes.values():
        nodes.append(onnx.NodeProto())
        nodes[-1].CopyFrom(original)
        nodes[-1].output[:] = [f'{name}#exact' if name in suspects else name for name in original.output]
        added = [name for name in original.output if name in suspects]
        nodes += [helper.make_node('Add', [f'{name}#exact', f'{name}#error'], [name]) for name in added]
    like = {f'{name}#error': name for name in suspects}
    engine = OnnxEngine(graph.assemble(nodes, [*graph.inputs, *like], graph.outputs, like=like))
    zeros, exact = [np.zeros_like(errors[name]) for name in suspects], [trace.expected[name] for name in graph.outputs]
    effects = {}
    for position, name in enumerate(suspects):
        outputs = engine([*trace.sample, *zeros[:position], errors[name], *zeros[position + 1 :]])
        effects[name] = worst_error(summarise_tensors([exact], [outputs], graph.outputs))
    return dict(sorted(effects.items(), key=lambda item: -item[1]))
