"""Pairing at the stated limit, in little memory."""

import tracemalloc

import numpy as np
import pytest

from mmdeploy_parity.compare import pairing
from mmdeploy_parity.compare.comparator import Criteria
from mmdeploy_parity.compare.matching import compare_image
from mmdeploy_parity.detections import Detections
from mmdeploy_parity.settings import Tolerance


def scene(count, side, seed=0, noise=0.0):
    chance = np.random.default_rng(0)
    corners = chance.uniform(0, side, (count, 2))
    boxes = np.c_[corners, corners + 40] + np.random.default_rng(seed).normal(0, noise, (count, 4))
    return Detections(np.float32(boxes), np.float32(chance.uniform(0.1, 1, count)), chance.integers(3, size=count))


@pytest.mark.slow
@pytest.mark.parametrize(('count', 'side'), [(pairing.MAX_BOXES, 4000), (10_000, 0)], ids=['spread', 'in one place'])
def test_the_most_boxes_are_paired_in_under_a_gigabyte(count, side):
    tracemalloc.start()
    comparison = compare_image(scene(count, side), scene(count, side, 1, 0.01), Criteria())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert comparison.agrees and len(comparison.matches) > 0.7 * count
    assert peak < 1 << 30


def test_the_sparse_solver_finds_the_dense_ones_pairs(monkeypatch):
    ours, theirs = scene(300, 400), scene(300, 400, 1, 4)
    dense = pairing.pair_detections(ours, theirs, 0.3, Tolerance())
    monkeypatch.setattr(pairing, '_MAX_PAIRS', 9000)
    assert (pairing.pair_detections(ours, theirs, 0.3, Tolerance()) == dense).all()
