"""A tie excuses a result that rounding could have given, and none that is far away."""

import numpy as np
import pytest

from mmdeploy_parity.compare.comparator import Criteria
from mmdeploy_parity.compare.detections import DetectionComparator
from mmdeploy_parity.compare.final.keypoints import FinalKeypoints, stored_keypoints
from mmdeploy_parity.compare.measures.base import View
from mmdeploy_parity.detections import Detections
from mmdeploy_parity.results.detections import SelectionRules
from mmdeploy_parity.settings import Tolerance
from mmdeploy_parity.tasks.meaning import Meaning
from tests.properties.results import right_results


def judge(comparator, reference, converted):
    ours, theirs = ({str(number): one for number, one in enumerate(side)} for side in (reference, converted))
    return comparator.judge(list(ours), ours, theirs)


def summarise(task, reference, converted):
    meaning = Meaning(task, lambda outputs, _: outputs[0])
    sides = ([meaning.read([one], View()) for one in side] for side in (reference, converted))
    return judge(meaning.comparator('fp16', None, None), *sides).summary


@pytest.mark.parametrize(('task', 'rest'), [('classification', ()), ('text', (0,)), ('segmentation', (0, 0))])
@pytest.mark.parametrize(('lead', 'tied'), [(0.002, 1), (5, 0)])
def test_the_converted_model_must_see_the_tie_too(task, rest, lead, tied):
    first, second = ((0, *rest, label) if task == 'text' else (0, label, *rest) for label in (1, 2))
    reference = right_results(task, 0)
    reference[first], reference[second] = 12.001, 12
    converted = reference.copy()
    converted[second] += lead
    summary = summarise(task, reference, converted)
    assert (summary.tied, summary.changed) == (tied, 1 - tied)


def test_a_masked_logit_does_not_make_every_change_a_tie():
    reference = right_results('text', 0)
    reference[..., -1] = -1e4
    converted = reference.copy()
    converted[..., :-1] = reference[..., -2::-1]
    assert summarise('text', reference, converted).changed == len(reference)


def test_the_difference_of_two_bytes_does_not_wrap_into_a_tie():
    reference = np.where(right_results('segmentation', 0)[:, None] > 4, 127, -128).astype(np.int8)
    converted = reference.copy()
    converted[0, 0, :, 0, 0] = np.roll(reference[0, 0, :, 0, 0], 1)
    summary = summarise('segmentation', reference, converted)
    assert (summary.tied, summary.changed) == (0, 1)


def test_a_vector_that_points_elsewhere_is_changed_though_its_neighbours_tie():
    reference = np.eye(8)[:6]
    assert summarise('embedding', reference, np.eye(8)[[7, 1, 2, 3, 4, 5]]).changed == 1


def poses(shift, objects=1):
    points = np.arange(20.0).reshape(10, 2)
    moved = points.copy()
    moved[0] += shift
    return [stored_keypoints(one, np.full(10, 0.8), (64, 64), np.full(10, 4.0)) for one in [moved] + [points] * objects]


@pytest.mark.parametrize(('shift', 'verdict'), [(3, 'pass'), (30, 'fail')])
def test_an_equal_score_does_not_excuse_a_far_keypoint(shift, verdict):
    assert judge(FinalKeypoints(Criteria()), poses(0), poses(shift)).verdict == verdict


@pytest.mark.parametrize(('share', 'verdict'), [(0.9, 'pass'), (0.91, 'fail')])
def test_a_share_that_is_exactly_met_passes(share, verdict):
    comparator = FinalKeypoints(Criteria(Tolerance(min_share=share)))
    assert judge(comparator, poses(0, 0), poses(30, 0)).verdict == verdict


def test_a_decoders_weakest_box_is_not_excused_in_a_far_place():
    def found(rows):
        return Detections(rows[:, :4], rows[:, 4], rows[:, 5].astype(int))

    reference = right_results('detection', 0, 4)
    reference[0, 0, 4] = 0.6
    converted = reference.copy()
    converted[0, 0, [0, 2]] += 300
    comparator = DetectionComparator(Criteria(Tolerance.for_precision('fp16')))
    judgement = judge(comparator, map(found, reference), map(found, converted))
    assert (judgement.passes, judgement.summary.harm.lost, judgement.summary.harm.invented) == (False, 1, 1)


@pytest.mark.parametrize(('place', 'verdict'), [(500, 'pass'), (700, 'fail')])
def test_the_last_of_a_full_list_ties_only_with_a_runner_up_of_the_reference(place, verdict):
    def row_of_boxes(*lefts, **more):
        boxes = np.array([[left, 0, left + 20, 20] for left in lefts], np.float32)
        return Detections(boxes, np.full(len(lefts), 0.6), np.zeros(len(lefts), int), **more)

    lefts = range(0, 300, 30)
    comparator = DetectionComparator(Criteria(rules=SelectionRules(max_count=10, knows_runners_up=True)))
    reference = row_of_boxes(*lefts, suppressed=row_of_boxes(500))
    assert judge(comparator, [reference], [row_of_boxes(*lefts[1:], place)]).verdict == verdict
