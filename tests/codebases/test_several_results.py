"""The rules for results of which an image has any number: labels, and people."""

import numpy as np
import pytest

from mmdeploy_parity.compare.comparator import Criteria
from mmdeploy_parity.compare.final.multi_label import stored_label_scores
from mmdeploy_parity.compare.final.poses import stored_poses
from mmdeploy_parity.compare.kinds import FINAL_COMPARATORS
from mmdeploy_parity.compare.loss import measure_loss
from mmdeploy_parity.settings import Tolerance

SCORES = np.array([0.9, 0.1, 0.7, 0.5003, 0.2])


def judge(kind, ours, theirs, precision='fp32'):
    comparator = FINAL_COMPARATORS[kind](Criteria(Tolerance.for_results(precision, None, kind)))
    return comparator.judge(['a'], dict(a=ours), dict(a=theirs))


@pytest.mark.parametrize(('labels', 'passes'), [([0, 2, 3], True), ([0, 2], True), ([0], False), ([], False)])
def test_a_program_must_give_every_label_but_those_on_the_threshold(labels, passes):
    given = stored_label_scores(SCORES[labels], np.array(labels), 0.5)
    assert judge('multi_label', stored_label_scores(SCORES, None, 0.5), given).passes == passes


def test_the_loss_of_labels_is_not_diluted_by_the_classes_that_both_reject():
    scores = np.r_[0.9, 0.8, np.zeros(500)]
    best = stored_label_scores(scores[:1], np.array([0]), 0.5)
    assert judge('multi_label', stored_label_scores(scores, None, 0.5), best, 'int8').summary.loss.value == 0.5


def test_an_image_without_a_result_counts_in_the_loss():
    scores = stored_label_scores(SCORES, None, 0.5)
    comparator = FINAL_COMPARATORS['multi_label'](Criteria(Tolerance()))
    assert measure_loss(comparator, dict(a=scores, b=scores), dict(a=scores, b=[])) == 0.5


def people(*rows):
    """Each row is a person's left edge and score."""
    left, scores = np.array(rows, float).reshape(-1, 2).T
    boxes = np.c_[left, left * 0, left + 40, left * 0 + 80, scores]
    points = np.array([[10, 10], [30, 70]]) + np.c_[left, left * 0][:, None]
    return stored_poses(points, np.full((len(left), 2), 0.8), boxes, (200, 100), np.full(2, 0.05), 0.3)


@pytest.mark.parametrize(
    ('theirs', 'verdict'),
    [
        ([(5, 0.2), (100, 0.6), (0, 0.9)], 'pass'),
        ([(0, 0.9), (100, 0.6)], 'pass'),
        ([(0, 0.9)], 'fail'),
        ([(0, 0.9), (100, 0.6), (100, 0.6)], 'fail'),
        ([(0, 0.9), (102, 0.6)], 'fail'),
        ([(0, 0.9), (100, 0.59)], 'fail'),
        ([], 'fail'),
    ],
)
def test_people_are_paired_in_any_order_from_the_lowest_score(theirs, verdict):
    assert judge('poses', people((0, 0.9), (100, 0.6), (5, 0.2)), people(*theirs)).verdict == verdict


def test_images_with_nobody_settle_nothing():
    assert judge('poses', people(), people((0, 0.1))).verdict == 'inconclusive'
