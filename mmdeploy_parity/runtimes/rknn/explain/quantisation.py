"""Tensors that int8 cannot hold, whatever the calibration: those with unlike ranges under one scale."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from mmdeploy_parity.compare.slices import range_groups
from mmdeploy_parity.explain.causes import general as causes
from mmdeploy_parity.graph.parts import FixedGraph, Values
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.report.text import plural
from mmdeploy_parity.runtimes.rknn.explain.case import BuildChange
from mmdeploy_parity.runtimes.rknn.explain.experiments import BuildExperiments

# These pass their input's values on, and its scale with them.
_MOVING = (
    *('Concat', 'DepthToSpace', 'Expand', 'Flatten', 'Gather', 'Identity', 'MaxPool', 'Pad', 'Reshape', 'Resize'),
    *('GatherElements', 'GatherND', 'ReduceMax', 'TopK'),
    *('Slice', 'SpaceToDepth', 'Split', 'Squeeze', 'Tile', 'Transpose', 'Unsqueeze'),
)
# A part that is this many times smaller than its tensor is left with 16 of the 256 levels.
_UNLIKE = 16
_SAMPLES_TO_SCAN = 8


def shared_scale_change(experiments: BuildExperiments) -> BuildChange | None:
    """Return the change for tensors that join, or hand out, values of unlike range."""
    graph = experiments.graph
    peaks = unlike_tensors(graph, experiments.case.inputs)
    tensors = [name for name in graph.producer if name in peaks]
    if not tensors:
        return None
    # What reaches an output is lost for certain. A join within the network may be harmless.
    first = next((name for name in tensors if set(with_readers(graph, [name])) & set(graph.outputs)), tensors[0])
    small, large = peaks[first]
    evidence = f'Values up to {large:.3g} set an int8 step of {large / 255:.2g} or more. Others reach only {small:.3g}.'
    kept = with_readers(graph, tensors)
    method = f'Kept {plural(len(kept), "tensor")} in fp16, and the rest in int8.'
    return BuildChange(
        causes.SharedQuantScale(), experiments.names.place(first), evidence, method, fp16_tensors=kept, tensor=first
    )


def unlike_tensors(graph: FixedGraph, samples: Sequence[Arrays]) -> dict[str, tuple[float, float]]:
    """Return the peaks of the small part and of the whole, for tensors whose parts are of unlike range.

    Several samples are pooled, since a detector's scores are all small on an image without objects.
    """
    peaks = graph.values(samples[0])
    for sample in samples[1:_SAMPLES_TO_SCAN]:
        for name, array in graph.values(sample).items():
            if graph.varies(name) and graph.is_float(name) and array.shape == peaks[name].shape:
                peaks[name] = np.maximum(np.abs(peaks[name]), np.abs(array))
    found = [*_unlike_joins(graph, peaks), *_unlike_outputs(graph, peaks)]
    return {name: (small, large) for name, small, large in reversed(found)}


def _unlike_joins(graph: FixedGraph, values: Values) -> Iterator[tuple[str, float, float]]:
    """Yield each Concat of tensors of unlike range, with the smallest and the largest of their peaks."""
    for key, node in graph.nodes.items():
        if node.op_type == 'Concat' and graph.is_float(key):
            sizes = [size for name in node.input if (size := float(np.abs(values[name]).max(initial=0)))]
            if sizes and max(sizes) >= _UNLIKE * min(sizes):
                yield key, min(sizes), max(sizes)


def _unlike_outputs(graph: FixedGraph, values: Values) -> Iterator[tuple[str, float, float]]:
    """Likewise yield the tensor behind each output whose slices along some axis are of unlike range."""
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
