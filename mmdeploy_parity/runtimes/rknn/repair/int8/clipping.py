"""Narrower ranges for the worst tensors: a few large values are cut off, and all others get finer steps."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from mmdeploy_parity.runtimes.rknn.int8.analysis import Analysis
from mmdeploy_parity.runtimes.rknn.int8.layers import Layers
from mmdeploy_parity.runtimes.rknn.repair.int8.equalise import NEGATIVE_SHARE, Gate
from mmdeploy_parity.runtimes.rknn.toolkit.build import Range

CLIPPED_TENSORS = 64

_SHARES = (1.0, 0.85, 0.7, 0.55, 0.4, 0.3, 0.2)
# A gate is as good as 0 or 1 beyond these.
_GATE_RANGE = (-7.0, 7.0)
# Scores from 0.001 to 0.95. Calibration seldom sees the surest objects, which would all get one score.
_SCORE_LOGITS = (-7.0, 3.0)


def offer_ranges(
    layers: Layers,
    worst: Collection[str],
    gated: Mapping[str, Gate],
    given: Mapping[str, Range],
    defaults: Mapping[str, Range],
    scores: Sequence[str],
) -> dict[str, Sequence[Range]]:
    """Return the ranges to choose among. No input or head loses its largest values, since those are results.

    Args:
        gated: As `Equalised` has it.
        given: The ranges that the build has set so far, which stay if they are the best.
        scores: The heads that hold the logits of scores.
    """
    offers: dict[str, Sequence[Range]] = {}
    # A large value there can be what holds a score at 0, where it has no gradient. An end-to-end detector suppresses
    # the neighbours of an object so, and finds it twice if the value is cut off.
    of_scores = layers.branches_to(scores)
    of_gates = {name for gate in gated.values() for name in gate.tensors}
    for name, (low, high) in defaults.items():
        if name in scores:
            offers[name] = [(max(low, _SCORE_LOGITS[0]), max(high, _SCORE_LOGITS[1]))]
        if name in layers.graph.inputs or name in layers.heads:
            continue
        may_cut = (name in worst or name in gated) and name not in of_scores
        shares = _SHARES if may_cut else _SHARES[:1]
        if name in of_gates:
            offers[name] = [(max(low, _GATE_RANGE[0]), min(high, _GATE_RANGE[1]))]
        else:
            offers[name] = _cut_ranges(layers, name, (low, high), shares, gated.get(name))
    for name in given.keys() & offers.keys():
        offers[name] = [*offers[name], given[name]]
    return offers


def _cut_ranges(layers: Layers, name: str, default: Range, shares: Sequence[float], gate: Gate | None) -> list[Range]:
    """Return a range for each share of the default. An activation that follows lets the negative end go sooner."""
    low, high = default
    if gate:
        highest = min(-NEGATIVE_SHARE * high, gate.floor)
        floors = {max(low, highest), max(low, min(highest, _GATE_RANGE[0]))}
        return [(floor, share * high) for floor in sorted(floors) for share in shares]
    if layers.is_only_activated(name):
        return [(max(low, layers.activations[name].floor), share * high) for share in shares]
    return [_narrowed(low, high, share) for share in shares]


def _narrowed(low: float, high: float, share: float) -> Range:
    """Cut both sides at one size, which leaves a short side, such as that of SiLU, whole."""
    size = share * max(-low, high)
    return max(low, -size), min(high, size)


def changed_ranges(analysis: Analysis) -> dict[str, Range]:
    """Return the chosen ranges that are not the toolkit's, for every tensor that the toolkit gives the same range."""
    layers, ranges = analysis.layers, {}
    for name, (low, high) in analysis.ranking.ranges.items():
        if low < high and (low, high) != analysis.defaults[name]:
            sharing = [*layers.before_rectifier(name), name, *layers.heirs(name)]
            ranges.update(dict.fromkeys(sharing, (float(f'{low:.5g}'), float(f'{high:.5g}'))))
    return ranges
