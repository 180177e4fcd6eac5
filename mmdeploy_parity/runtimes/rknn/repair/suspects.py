"""Rank the layers that the search may take out of int8."""

from __future__ import annotations

from mmdeploy_parity.repair.budget import Budget
from mmdeploy_parity.runtimes.rknn.explain.experiments import BuildExperiments
from mmdeploy_parity.runtimes.rknn.explain.quantisation import with_readers
from mmdeploy_parity.runtimes.rknn.explain.trace import output_effects, trace_layers


def rank_layers(experiments: BuildExperiments, budget: Budget) -> list[list[str]]:
    """Return the layers of a build, the one whose int8 error harms the outputs most first.

    Each is the list of tensors that must be in fp16 for that error to go. The ranking costs one build, and is empty
    if the budget is spent or the toolkit refuses that build.
    """
    if budget.exhausted:
        return []
    graph, layers = experiments.graph, []
    with budget.spending(), experiments.attempt('The ranking of layers'):
        trace = trace_layers(experiments, [])
        # The toolkit fuses each untraced tensor, such as a convolution's before its ReLU, with the next traced one.
        fused: dict[str, set[str]] = {}
        for name, key in graph.producer.items():
            inner = [source for source in graph.reads(key) if source in fused and source not in trace.simulated]
            fused[name] = {name}.union(*(fused[source] for source in inner))
        for name in output_effects(graph, trace):
            kept = set(with_readers(graph, fused[name]))
            kept.update(end for end in trace.simulated if not fused[end].isdisjoint(kept))
            layers.append([tensor for tensor in graph.producer if tensor in kept])
    return layers
