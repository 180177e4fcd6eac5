"""Time the comparison of one image's detections, at a growing number of boxes. No model runs."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from benchmarks.speed.process import row
from mmdeploy_parity.compare.comparator import Criteria
from mmdeploy_parity.compare.detections import DetectionComparator
from mmdeploy_parity.detections import Detections
from mmdeploy_parity.results.detections import SelectionRules
from mmdeploy_parity.settings import Tolerance

FEW, MANY = 1_000, 10_000
ROUNDS = 2


def scene(count: int, side: float, seed: int) -> Detections:
    """Scatter boxes of 10 to 100 pixels over a square image."""
    chance = np.random.default_rng(seed)
    corners = chance.uniform(0, side, (count, 2))
    boxes = np.c_[corners, corners + chance.uniform(10, 100, (count, 2))].astype(np.float32)
    return Detections(boxes, chance.uniform(0.1, 1, count).astype(np.float32), chance.integers(3, size=count))


def jittered(found: Detections, pixels: float) -> Detections:
    return replace(found, boxes=found.boxes + np.random.default_rng(9).normal(0, pixels, found.boxes.shape))


def cases(count: int) -> dict[str, tuple[Detections, Detections]]:
    """Return a reference and a converted model's boxes for each case. Only the crowd's image does not grow."""
    side = 40 * count**0.5
    spread, crowd, candidates = scene(count, side, 0), scene(count, 640, 0), scene(5 * count, side, 1)
    return {
        'that agree': (spread, jittered(spread, 0.05)),
        'crowded into 640x640': (crowd, jittered(crowd, 0.05)),
        'with no partner': (spread, scene(count, side, 2)),
        'that were all suppressed': (replace(spread, suppressed=candidates), candidates.take(np.arange(count))),
    }


def seconds(reference: Detections, converted: Detections) -> float:
    """Judge by int8's rules, which apply the strict ones too. Return the best round's processor time."""
    comparator = DetectionComparator(Criteria(Tolerance.for_precision('int8'), rules=SelectionRules(nms_iou=0.5)))
    rounds = []
    for _ in range(ROUNDS):
        start = time.process_time()
        comparator.judge(['image'], {'image': reference}, {'image': converted})
        rounds.append(time.process_time() - start)
    return min(rounds)


def rows() -> Iterator[str]:
    few = cases(FEW)
    for title, many in cases(MANY).items():
        yield row(f'Matching {MANY:,} boxes {title}, against {FEW:,}', seconds(*many), seconds(*few[title]))
