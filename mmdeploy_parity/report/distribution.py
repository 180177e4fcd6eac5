"""Histograms of the pairs' IoU and score delta, from a stage's stored outputs."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mmdeploy_parity.compare.comparator import Criteria
from mmdeploy_parity.compare.matching import Match, compare_image
from mmdeploy_parity.results.report import StageResult
from mmdeploy_parity.store.detections import load_detections

MAX_IMAGES = 300
_BINS = 36


@dataclass(frozen=True)
class Histogram:
    """Counts along an axis from 0 to 1, on which worse is further right.

    Attributes:
        bars: ``(position, count)`` for each bin that is not empty.
        limit: The position of the tolerance.
    """

    title: str
    bars: list[tuple[float, int]]
    ticks: list[tuple[float, str]]
    limit: float | None
    bar_width: float = 1 / _BINS


def histograms(stage: StageResult, folder: Path) -> list[Histogram]:
    pairs, tolerance = _pairs(stage, folder), stage.tolerance
    if not pairs or tolerance is None:
        return []
    iou = 2 * (1 - np.array([pair.iou for pair in pairs], float))
    iou_ticks = [(2 * (1 - value), f'{value:g}') for value in (1, 0.9, 0.8, 0.7, 0.6, 0.5)]
    iou_limit = None if tolerance.min_iou is None else 2 * (1 - tolerance.min_iou)
    return [
        Histogram('IoU', _bars(iou, iou_limit), iou_ticks, iou_limit),
        _logarithmic('Shift, px', [pair.shift_px for pair in pairs], -4, 2, tolerance.max_shift_px),
        _logarithmic('Score delta', [pair.score_delta for pair in pairs], -6, 0, tolerance.max_score_delta),
    ]


def _pairs(stage: StageResult, folder: Path) -> list[Match]:
    if not (stage.outputs and stage.tolerance and stage.selection_rules) or stage.score_threshold is None:
        return []
    try:
        ours, theirs = (load_detections(folder / name) for name in (stage.outputs.reference, stage.outputs.converted))
    except (OSError, KeyError, ValueError):  # The page is still worth having without its plots.
        return []
    names = sorted((ours.keys() & theirs.keys()) - set(stage.left_out))
    criteria = Criteria(stage.tolerance, stage.score_threshold, stage.selection_rules)
    spread = names[:: math.ceil(len(names) / MAX_IMAGES) or 1]
    matches = (match for name in spread for match in compare_image(ours[name], theirs[name], criteria).matches)
    return [match for match in matches if match.outcome in ('matched', 'shifted', 'rescored')]


def _logarithmic(title: str, values: list[float | None], low: int, high: int, limit: float | None) -> Histogram:
    def position(value: object) -> np.ndarray:
        return (np.log10(np.maximum(np.asarray(value, float), 10.0**low)) - low) / (high - low)

    at_limit = None if limit is None else float(position(limit))
    ticks = [(float(position(10.0**power)), f'{10.0**power:g}') for power in range(low, high + 1, 2)]
    return Histogram(title, _bars(position(values), at_limit), ticks, at_limit)


def _bars(positions: np.ndarray, limit: float | None) -> list[tuple[float, int]]:
    # A bin's edge lies on the tolerance, so that no bar mixes the pairs on its two sides.
    offset = (limit or 0) % (1 / _BINS)
    bins, counts = np.unique(np.floor((positions.clip(0, 0.999) - offset) * _BINS), return_counts=True)
    return list(zip((bins / _BINS + offset).tolist(), counts.tolist()))
