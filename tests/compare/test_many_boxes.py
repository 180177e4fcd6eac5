"""Pairing at the stated limit, in little memory."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from mmdeploy_parity.compare import nearby, pairing
from mmdeploy_parity.compare.boxes import box_iou
from mmdeploy_parity.compare.comparator import Criteria
from mmdeploy_parity.compare.matching import compare_image
from mmdeploy_parity.detections import Detections
from mmdeploy_parity.results.detections import SelectionRules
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


@pytest.mark.parametrize('least_iou', [0.05, 0.5, 0.95])
def test_the_search_finds_every_box_that_overlaps_enough(least_iou):
    chance = np.random.default_rng(0)
    corners = chance.integers(60, size=(600, 2))
    boxes = np.c_[corners, corners + chance.integers(-1, 20, size=(600, 2))].astype(np.float32)
    found = np.zeros((600, 600), bool)
    for rows, columns in nearby.BoxIndex(boxes).candidates(boxes, nearby.overlap_reach(boxes, least_iou)):
        found[rows, columns] = True
    assert found[box_iou(boxes[:, None], boxes) >= least_iou].all()


@pytest.mark.parametrize(('precision', 'noise'), [('fp32', 0.2), ('int8', 1)])
def test_the_search_gives_the_outcomes_of_measuring_every_pair(monkeypatch, precision, noise):
    candidates = scene(400, 300)
    ours = replace(candidates.take(np.arange(200)), suppressed=candidates.take(np.arange(200, 400)))
    theirs = scene(400, 300, 1, noise).take(np.arange(50, 250))
    criteria = Criteria(Tolerance.for_precision(precision), rules=SelectionRules(nms_iou=0.5))
    searched = compare_image(ours, theirs, criteria)
    monkeypatch.setattr(nearby, '_FEW_BOXES', 1000)
    monkeypatch.setattr(pairing, '_BOXES_AT_ONCE', 1000)
    assert searched.matches == compare_image(ours, theirs, criteria).matches
