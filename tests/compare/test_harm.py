"""Detections at reduced precision, on made-up boxes whose harm is known."""

from dataclasses import replace

import numpy as np
import pytest

from mmdeploy_parity.compare.comparator import Criteria
from mmdeploy_parity.compare.detections import DetectionComparator
from mmdeploy_parity.detections import Detections
from mmdeploy_parity.report.wording import describe_gap
from mmdeploy_parity.results.detections import SelectionRules
from mmdeploy_parity.settings import Tolerance

PRECISIONS = pytest.mark.parametrize('precision', ['fp32', 'fp16', 'int8'])


def scenes(images=100, boxes=10, scores=(0.6, 0.95), seed=0):
    """Each image has its boxes in a row, well apart."""
    rng = np.random.default_rng(seed)
    left = 200.0 * np.arange(boxes)
    corners = np.c_[left, np.zeros(boxes), left + 100, np.full(boxes, 100)]
    return [Detections(corners.copy(), rng.uniform(*scores, boxes), rng.integers(3, size=boxes)) for _ in range(images)]


def jittered(images, pixels=3.0, score=0.03, seed=1):
    rng = np.random.default_rng(seed)
    return [
        replace(
            image,
            boxes=image.boxes + rng.normal(0, pixels, image.boxes.shape),
            scores=image.scores + rng.normal(0, score, len(image)),
        )
        for image in images
    ]


def without(images, is_gone):
    return [image.take(np.flatnonzero(~is_gone(number, image))) for number, image in enumerate(images)]


def judge(reference, converted, precision='int8', rules=None, **limits):
    tolerance = Tolerance.for_precision(precision, Tolerance(**limits))
    criteria = Criteria(tolerance, 0.3, rules or SelectionRules(score_floor=0.05), ['cat', 'dog', 'owl', 'bee'])
    names = [f'{number}.jpg' for number in range(len(reference))]
    judgement = DetectionComparator(criteria).judge(names, dict(zip(names, reference)), dict(zip(names, converted)))
    assert describe_gap(judgement.summary)
    assert 'NaN' not in judgement.summary.model_dump_json()
    return judgement


def test_noise_that_harms_no_object_passes_and_the_strict_share_stays_a_figure():
    reference = scenes()
    judgement = judge(reference, jittered(reference))
    assert judgement.verdict == 'pass'
    assert judgement.summary.share < 0.6
    assert judge(reference, jittered(reference), 'fp16').verdict == 'fail'


@pytest.mark.parametrize('limits', [dict(min_iou=0.9), dict(min_share=0.9), dict(max_score_delta=0.05)])
def test_a_strict_limit_that_the_user_sets_decides(limits):
    reference = scenes()
    judgement = judge(reference, jittered(reference), **limits)
    assert (judgement.verdict, judgement.summary.harm) == ('fail', None)


@PRECISIONS
def test_a_class_that_is_wholly_lost_is_named(precision):
    reference = scenes()
    for image in reference[::2]:
        image.labels[0] = 3
    judgement = judge(reference, without(reference, lambda _, image: image.labels == 3), precision)
    assert judgement.verdict == 'fail'
    assert precision == 'fp32' or '50 of the 50 objects of class 3 (bee)' in judgement.reason


def test_small_objects_that_are_wholly_lost_are_named():
    reference = scenes()
    for image in reference[::2]:
        image.boxes[0] = 0, 0, 20, 20
    judgement = judge(reference, without(reference, lambda _, image: image.boxes[:, 3] < 50))
    assert (judgement.verdict, 'small objects' in judgement.reason) == ('fail', True)


@pytest.mark.parametrize('images', [100, 1000])
def test_images_that_are_wholly_empty_are_named(images):
    reference = scenes(images, 5)
    judgement = judge(reference, without(reference, lambda number, image: np.full(5, number % 100 < 8)))
    assert judgement.verdict == 'fail'
    assert f'{images * 8 // 100} of {images} images lose all their objects' in judgement.reason


@PRECISIONS
def test_boxes_far_off_in_full_lists_are_not_excused(precision):
    reference = scenes(10, 100, scores=(0.5, 0.500001))
    converted = [replace(image, boxes=image.boxes + 3000 * (np.arange(100) < 53)[:, None]) for image in reference]
    assert judge(reference, converted, precision, SelectionRules(max_count=100)).verdict != 'pass'


@PRECISIONS
def test_boxes_gone_near_the_score_floor_are_not_excused(precision):
    reference = scenes(100, 10, scores=(0.3, 0.3005))
    converted = without(reference, lambda number, _: np.arange(10) + number > 0)
    assert judge(reference, converted, precision, SelectionRules(score_floor=0.3)).verdict != 'pass'


def test_scores_that_all_fault_under_the_threshold_fail():
    reference = scenes(scores=(0.3, 0.32))
    reference[0].scores[0] = 0.9
    assert judge(reference, [replace(image, scores=image.scores - 0.03) for image in reference]).verdict == 'fail'


def test_weak_boxes_do_not_dilute_the_loss_of_confident_ones():
    reference = scenes(scores=(0.31, 0.35))
    for image in reference:
        image.scores[0] = 0.9
    converted = without(reference, lambda number, image: (image.scores > 0.8) & (number < 30))
    assert '30 of 100 confident objects are lost' in judge(reference, converted).reason


@pytest.mark.parametrize(
    ('change', 'words'),
    [
        (lambda image: replace(image, boxes=image.boxes + np.array([5, 0, 5, 0])), 'off in x'),
        (lambda image: replace(image, boxes=image.boxes + np.array([0, -3, 0, 3])), 'off in height'),
        (lambda image: replace(image, scores=image.scores - 0.1), 'too low'),
        (lambda image: replace(image, labels=(image.labels + (np.arange(10) < 3)) % 3), 'relabelled'),
        (lambda image: jittered([image], 10, 0, int(image.scores[0] * 1e6))[0], 'coarse'),
    ],
)
def test_each_kind_of_harm_fails_in_its_own_words(change, words):
    reference = scenes()
    judgement = judge(reference, list(map(change, reference)))
    assert (judgement.verdict, words in judgement.reason) == ('fail', True)


def test_invented_objects_fail():
    converted = scenes()
    judgement = judge(without(converted, lambda *_: np.arange(10) < 2), converted)
    assert (judgement.verdict, '200 of 1000 detections are invented' in judgement.reason) == ('fail', True)


def test_too_few_images_are_inconclusive_and_the_number_asked_for_settles_it():
    few = judge(scenes(6, 2), jittered(scenes(6, 2)))
    assert (few.verdict, few.lacks_only_samples) == ('inconclusive', True)
    needed = int(few.reason.split('About ')[1].split()[0])
    assert judge(scenes(needed, 2), jittered(scenes(needed, 2))).verdict == 'pass'


def test_errors_that_cluster_in_an_image_widen_the_interval():
    reference = scenes(20, 50)
    spread = judge(reference, without(reference, lambda *_: np.arange(50) < 3))
    clustered = judge(reference, without(reference, lambda number, _: (np.arange(50) < 30) & (number < 2)))
    assert spread.summary.harm.lost == clustered.summary.harm.lost
    assert (spread.verdict, clustered.verdict) == ('pass', 'inconclusive')


@pytest.mark.parametrize('images', [3, 10, 30, 100])
def test_a_loss_of_a_tenth_never_passes(images):
    reference = scenes(images)
    assert judge(reference, without(reference, lambda *_: np.arange(10) == 4)).verdict != 'pass'


def test_the_order_of_the_images_moves_no_figure():
    reference = scenes(30)
    converted = without(jittered(reference), lambda number, _: np.arange(10) < number % 3)
    assert judge(reference, converted).summary == judge(reference[::-1], converted[::-1]).summary
