"""Tensors that int8 cannot hold, whatever the calibration: unlike ranges under one scale, and sensitive layers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from mmdeploy_parity.compare.slices import range_groups
from mmdeploy_parity.explain.causes import general as causes
from mmdeploy_parity.graph.parts import FixedGraph, Values
from mmdeploy_parity.report.text import plural
from mmdeploy_parity.runtimes.rknn.explain.case import Remedy
from mmdeploy_parity.runtimes.rknn.explain.experiments import BuildExperiments
from mmdeploy_parity.runtimes.rknn.explain.trace import Trace, output_effects

# These pass their input's values on, and its scale with them.
_MOVING = (
    *('Concat', 'DepthToSpace', 'Expand', 'Flatten', 'Gather', 'Identity', 'MaxPool', 'Pad', 'Reshape', 'Resize'),
    *('Slice', 'SpaceToDepth', 'Split', 'Squeeze', 'Tile', 'Transpose', 'Unsqueeze'),
)
# A part that is this many times smaller than its tensor is left with 16 of the 256 levels.
_UNLIKE = 16
_SAMPLES_TO_SCAN = 4
_FEW_LAYERS = (1, 2, 4, 8)


def shared_scale_remedy(experiments: BuildExperiments) -> Remedy | None:
    """Return the remedy for tensors that join, or hand out, values of unlike range."""
    graph = experiments.graph
    peaks: dict[str, tuple[float, float]] = {}
    for sample in experiments.case.inputs[:_SAMPLES_TO_SCAN]:
        for tensor, small, large in _unlike(graph, graph.values(sample)):
            peaks.setdefault(tensor, (small, large))
    tensors = [name for name in graph.producer if name in peaks]
    if not tensors:
        return None
    # What reaches an output is lost for certain. A join within the network may be harmless.
    first = next((name for name in tensors if set(with_readers(graph, [name])) & set(graph.outputs)), tensors[0])
    small, large = peaks[first]
    evidence = f'Values up to {large:.3g} set an int8 step of {large / 255:.2g} or more. Others reach only {small:.3g}.'
    kept = with_readers(graph, tensors)
    method = f'Kept {plural(len(kept), "tensor")} in fp16, and the rest in int8.'
    return Remedy(
        causes.SharedQuantScale(), experiments.names.place(first), evidence, method, fp16_tensors=kept, tensor=first
    )


def _unlike(graph: FixedGraph, values: Values) -> Iterator[tuple[str, float, float]]:
    for key, node in graph.nodes.items():
        if node.op_type == 'Concat' and graph.is_float(key):
            sizes = [size for name in node.input if (size := float(np.abs(values[name]).max(initial=0)))]
            if sizes and max(sizes) >= _UNLIKE * min(sizes):
                yield key, min(sizes), max(sizes)
    for name in graph.outputs:
        while name in graph.producer and (node := graph.nodes[graph.producer[name]]).op_type in _MOVING[1:]:
            name = node.input[0]
        if name in graph.producer and graph.is_float(name) and values[name].size:
            array = np.abs(values[name])
            for axis, length in enumerate(array.shape):
                slices = np.moveaxis(array, axis, 0).reshape(length, -1).max(1)
                groups, _ = range_groups(slices)
                if len(groups) > 1:
                    yield name, float(slices[groups[-1]].max()), float(slices.max())


def with_readers(graph: FixedGraph, tensors: Iterable[str]) -> list[str]:
    """Add the layers that read these tensors. One in int8 would round its input as before."""
    kept = set(tensors)
    carriers = set(kept)
    for key, node in graph.nodes.items():
        if carriers.intersection(graph.reads(key)):
            kept.update(node.output)
            carriers.update(node.output if node.op_type in _MOVING else ())
    return [name for name in graph.producer if name in kept and graph.is_float(name)]


def sensitive_layer_remedies(experiments: BuildExperiments, trace: Trace) -> Iterator[Remedy]:
    """Yield remedies that keep ever more of the most harmful layers in fp16, while those are still a few."""
    graph, effects = experiments.graph, output_effects(experiments.graph, trace)
    ranked, order = list(effects), list(graph.producer)
    total = sum(min(effect, 1e6) ** 2 for effect in effects.values()) or 1.0
    for count in _FEW_LAYERS:
        if not ranked or count > max(2, len(trace.simulated) // 3):
            return
        chosen = ranked[:count]
        share = sum(min(effects[name], 1e6) ** 2 for name in chosen) / total
        first = min((name for name in chosen if effects[name] >= effects[ranked[0]] / 3), key=order.index)
        places = ', '.join(map(experiments.names.place, chosen))
        evidence = f'Of the squared error that single layers cause in the outputs, {share:.0%} comes from {places}.'
        kept = with_readers(graph, [*chosen, *_fused_into(graph, chosen, trace)])
        kept += [name for name in _fused_after(graph, kept, trace) if name not in kept]
        method = f'Kept {plural(len(kept), "tensor")} in fp16, and the rest in int8.'
        cause = causes.QuantSensitiveLayer()
        where = ' to '.join(map(experiments.names.place, [*[*_fused_into(graph, [first], trace)][-1:], first]))
        yield Remedy(cause, where, evidence, method, fp16_tensors=kept, tensor=first)


def _fused_into(graph: FixedGraph, tensors: Sequence[str], trace: Trace) -> Iterator[str]:
    """Yield the untraced tensors within the layers that make these, such as a convolution before its ReLU."""
    for tensor in tensors:
        inner = [name for name in graph.reads(graph.producer[tensor]) if name in graph.producer]
        inner = [name for name in inner if name not in trace.simulated]
        yield from (*inner, *_fused_into(graph, inner, trace))


def _fused_after(graph: FixedGraph, tensors: Sequence[str], trace: Trace) -> Iterator[str]:
    for tensor in tensors:
        if tensor not in trace.simulated:
            following = graph.consumers.get(tensor, [])
            yield from (*following, *_fused_after(graph, following, trace))
