"""Choose the layers that leave int8: those that remove the most error for what they cost."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator

from mmdeploy_parity.runtimes.rknn.int8.analysis import Analysis

# As shares of the cost of the whole model in fp16.
_BUDGETS = (0.05, 0.1, 0.2, 0.35, 0.5, 0.7)
# A set is worth a trial if it leaves no more than this share of the error of the one before.
_PROGRESS = 0.75


def growing_sets(analysis: Analysis, start: Collection[str] = ()) -> Iterator[set[str]]:
    """Yield ever larger sets of nodes to keep in fp16, each of which holds ``start``."""
    layers, ranking = analysis.layers, analysis.ranking
    # An error goes once all the nodes that it needs are in fp16.
    errors = [(layers.around(name), error) for name, error in ranking.tensors.items()]
    errors += [(layers.layer(key), error) for key, error in ranking.weights.items()]
    costs = _costs(analysis)

    def cost(nodes: set[str]) -> float:
        return sum(costs[key] for key in nodes)

    chosen, last = set(start), ranking.total
    for budget in _BUDGETS:
        while True:
            errors = [(nodes - chosen, error) for nodes, error in errors if not nodes <= chosen]
            best = _best_for_its_cost(errors, cost)
            # To fill a budget with the next best would spend it before a costly stem fits.
            if not best or cost(chosen | best) > budget:
                break
            chosen |= best
        left = sum(error for _, error in errors)
        if left <= _PROGRESS * last and last:
            last = left
            yield set(chosen)


def _best_for_its_cost(errors: list[tuple[set[str], float]], cost: Callable[[set[str]], float]) -> set[str]:
    """Return the set of nodes that removes the most error for its cost. Each error comes with the nodes it needs."""
    gains = [(sum(error for other, error in errors if other <= nodes), nodes) for nodes, _ in errors]
    return max(gains, key=lambda gain: gain[0] / cost(gain[1]), default=(0, set()))[1]


def _costs(analysis: Analysis) -> dict[str, float]:
    """Return each node's share of the arithmetic and of the memory traffic, in equal parts."""
    layers, graph = analysis.layers, analysis.layers.graph
    arithmetic = {key: layers.multiplications(key) for key in graph.nodes}
    traffic = dict.fromkeys(graph.nodes, 1)
    for name in layers.rounded:
        for key in filter(None, [graph.producer.get(name), *graph.consumers.get(name, ())]):
            traffic[key] += math.prod(graph.shape(name))
    for key, weights in analysis.emulation.weights.items():
        traffic[key] += weights.numel()
    totals = sum(arithmetic.values()), sum(traffic.values())
    return {key: (arithmetic[key] / totals[0] + traffic[key] / totals[1]) / 2 for key in graph.nodes}
