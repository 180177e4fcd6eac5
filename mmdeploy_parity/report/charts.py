"""Coordinates for the page's charts, which the templates draw as SVG."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from mmdeploy_parity.results.explanation import Finding, LayerError

WIDTH, HEIGHT = 600, 160


@dataclass(frozen=True)
class LogAxis:
    """A vertical axis from ``10 ** low`` to ``10 ** high``. Values beyond it are drawn at its ends."""

    low: int
    high: int

    def y(self, value: float) -> float:
        exponent = math.log10(min(max(value, 10.0**self.low), 10.0**self.high))
        return round(HEIGHT * (self.high - exponent) / (self.high - self.low), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        return [(self.y(10.0**exponent), f'{10.0**exponent:g}') for exponent in range(self.high, self.low - 1, -2)]


ERROR_AXIS = LogAxis(-8, 0)


def layer_points(layers: Sequence[LayerError], column: str) -> list[tuple[float, float, LayerError]]:
    """Return ``(x, y, layer)`` for each layer whose error in ``column`` is known, or so large as to be infinite."""
    points = []
    for index, layer in enumerate(layers):
        error = getattr(layer, column)
        if error is not None or layer.departs:
            x = round(WIDTH * (index + 0.5) / len(layers), 1)
            points.append((x, ERROR_AXIS.y(math.inf if error is None else error), layer))
    return points


def cause_bars(findings: Sequence[Finding]) -> list[tuple[str, int, float]]:
    """Return ``(label, differing boxes, share of the longest bar)`` for each cause, and for none of them."""
    rows, remaining = [], []
    for finding in findings:
        experiment = finding.experiment
        if experiment and experiment.gap_with.kind == 'detections' and experiment.gap_without.kind == 'detections':
            rows.append((finding.id, experiment.gap_with.disagreeing))
            remaining.append(experiment.gap_without.disagreeing)
    if not rows:
        return []
    rows = [*sorted(rows, key=lambda row: -row[1]), ('none of them', min(remaining))]
    longest = max(1, *(count for _, count in rows))
    return [(label, count, count / longest) for label, count in rows]
