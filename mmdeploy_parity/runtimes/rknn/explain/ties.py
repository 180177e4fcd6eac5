"""Selections that rounding decides: TopK, ArgMax and ArgMin among nearly equal values."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np
import onnx

from mmdeploy_parity.explain.causes.general import SelectionTies
from mmdeploy_parity.graph.edit import attribute
from mmdeploy_parity.runtimes.rknn.explain.case import BuildChange
from mmdeploy_parity.runtimes.rknn.explain.experiments import BuildExperiments
from mmdeploy_parity.runtimes.rknn.toolkit.parts import SimulatedPart

_DEFAULT_AXES = {'TopK': -1, 'ArgMax': 0, 'ArgMin': 0}
# Twenty steps of fp16, relative to the largest pick: what rounding adds up to over the layers before.
_NEAR = 1e-2


def tie_change(experiments: BuildExperiments, base: Sequence[BuildChange]) -> BuildChange | None:
    """Return the change for the selections in which the simulator picks others, but never one that is clearly worse.

    Handing on the right picks would also hide a faulty selection, or wrong values before it. Those pick worse.
    """
    graph = experiments.graph
    selections = {node.output[-1]: node for node in graph.nodes.values() if node.op_type in _DEFAULT_AXES}
    if not selections:
        return None
    part = SimulatedPart(experiments.free_worker(), graph, graph.inputs, list(selections), experiments.build(base))
    changed, total = Counter[str](), Counter[str]()
    loss = dict.fromkeys(selections, 0.0)
    for sample in experiments.progress.timed(experiments.case.inputs):
        values = graph.values(sample)
        for name, picks in part(values).items():
            changed[name] += int(np.sum(picks != values[name]))
            total[name] += picks.size
            node = selections[name]
            loss[name] = max(loss[name], _loss(node, values[node.input[0]], values[name], picks))
    tied = [name for name in selections if changed[name] and loss[name] <= _NEAR]
    if not tied:
        return None
    first = tied[0]
    evidence = (
        f'{selections[first].op_type} picks another entry in {changed[first]} of {total[first]} places. Each is a near '
        f'tie: in fp32 the two values differ by at most {loss[first]:.2g} of the largest.'
    )
    return BuildChange(
        SelectionTies(),
        experiments.names.place(first),
        evidence,
        "Gave the simulator ONNX Runtime's picks, and let it compute all else.",
        host_nodes={graph.producer[name] for name in tied},
        exact_tensors=tied,
    )


def _loss(node: onnx.NodeProto, candidates: np.ndarray, right: np.ndarray, picks: np.ndarray) -> float:
    """Return the largest distance, in fp32, between a picked value and the right one, relative to the largest."""
    axis = attribute(node, 'axis', _DEFAULT_AXES[node.op_type])
    if picks.min() < 0 or picks.max() >= candidates.shape[axis]:
        return np.inf
    if right.ndim < candidates.ndim:
        right, picks = np.expand_dims(right, axis), np.expand_dims(picks, axis)
    ours, theirs = (np.take_along_axis(candidates, indices, axis) for indices in (right, picks))
    scale = np.maximum(np.abs(ours).max(axis, keepdims=True), np.abs(ours).mean())
    return float(np.nan_to_num(np.abs(ours - theirs) / np.maximum(scale, 1e-30), nan=np.inf).max())
