"""The keypoints of detections, on made-up people whose boxes are right."""

from dataclasses import replace

import numpy as np
import pytest

from mmdeploy_parity.compare.comparator import Criteria
from mmdeploy_parity.compare.detections import DetectionComparator
from mmdeploy_parity.detections import Detections
from mmdeploy_parity.report.html import render_html, zoom_window
from mmdeploy_parity.results.detections import SampleResult
from mmdeploy_parity.results.loss import harmed_share
from mmdeploy_parity.results.report import Report, StageResult
from mmdeploy_parity.store.arrays import save_arrays
from mmdeploy_parity.store.detections import load_detections, pack_detections
from tests.compare.test_harm import PRECISIONS, judge

# A nose, then left and right: shoulders, hands and knees. The last point is out of view.
POSE = np.array([(50, 20), (70, 50), (30, 50), (90, 100), (10, 100), (65, 160), (35, 160), (50, 190)])
MIRRORED = [0, 2, 1, 4, 3, 6, 5, 7]


def people(images=12):
    chance = np.random.default_rng(0)
    corners = np.array([(0.0, 0), (300, 100)])
    found = []
    for _ in range(images):
        places = corners[:, None] + POSE + chance.normal(0, 3, (2, 8, 2))
        scores = chance.uniform(0.6, 1, (2, 8, 1))
        scores[:, -1] = 0.02
        boxes, points = np.c_[corners, corners + np.array([100, 200])], np.concatenate([places, scores], axis=-1)
        found.append(Detections(boxes, chance.uniform(0.7, 0.9, 2), np.zeros(2, int), keypoints=points))
    return found


def changed(images, change):
    return [replace(image, keypoints=change(image.keypoints)) for image in images]


FAULTS = {
    'shifted': lambda points: points + np.array([8, 0, 0]),
    'mirrored': lambda points: points[:, MIRRORED],
    'constant': lambda points: points * (0, 0, 1) + (50, 100, 0),
    'no scores': lambda points: points * (1, 1, 0),
    'all sure': lambda points: np.maximum(points, (-np.inf, -np.inf, 1)),
    'too few': lambda points: points[:, :4],
}


@PRECISIONS
@pytest.mark.parametrize('fault', FAULTS)
def test_right_boxes_with_wrong_points_fail(precision, fault):
    judgement = judge(people(), changed(people(), FAULTS[fault]), precision)
    assert judgement.verdict == 'fail' and 'keypoints' in judgement.reason


@PRECISIONS
def test_points_that_are_not_finite_fail(precision):
    judgement = judge(people(), changed(people(), lambda points: points * (np.nan, 1, 1)), precision)
    assert judgement.verdict == 'fail' and 'NaN' in judgement.reason


def test_the_strict_rules_tell_a_moved_point_from_a_rescored_one():
    moved = judge(people(), changed(people(), lambda points: points + np.array([0.6, 0, 0])), 'fp32').summary
    rescored = judge(people(), changed(people(), lambda points: points - (0, 0, 0.002)), 'fp32').summary
    assert (moved.shifted, moved.rescored, rescored.shifted, rescored.rescored) == (24, 0, 0, 24)
    assert judge(people(), changed(people(), FAULTS['mirrored']), 'int8', min_iou=0.9).summary.shifted == 24


@pytest.mark.parametrize(('precision', 'images'), [('fp16', 1), ('fp16', 12), ('int8', 12)])
def test_rounding_to_fp16_passes(precision, images):
    judgement = judge(people(images), changed(people(images), np.float16), precision)
    assert judgement.verdict == 'pass' and f'{14 * images} keypoints' in judgement.reason


@PRECISIONS
def test_a_point_that_neither_side_is_sure_of_does_not_count(precision):
    stray = np.zeros((8, 3))
    stray[-1] = 300, 300, 0.1
    judgement = judge(people(), changed(people(), lambda points: points + stray), precision)
    assert judgement.verdict == 'pass' and judgement.summary.keypoints == 168


@PRECISIONS
def test_a_pass_says_when_no_point_was_compared(precision):
    unsure = changed(people(), FAULTS['no scores'])
    assert 'neither side is sure' in judge(unsure, unsure, precision).reason
    assert 'only one side' in judge(people(), changed(people(), lambda _: None), precision).reason


def test_scatter_is_held_to_max_drift_and_moved_points_are_a_loss():
    chance = np.random.default_rng(0)
    scattered = changed(people(), lambda points: points + chance.normal(0, 2, points.shape) * (1, 1, 0))
    assert 'normalised mean error' in judge(people(), scattered, 'fp16').reason
    assert judge(people(), scattered, 'fp16', max_drift=0.02).passes
    assert harmed_share(judge(people(), changed(people(), FAULTS['mirrored'])).summary) > 0.5


def test_points_are_stored(tmp_path):
    (image,) = people(1)
    stored = {'none': Detections(), 'two': image, 'nobody': image.take(np.zeros(0, int))}
    save_arrays(tmp_path / 'run.npz', pack_detections(stored).items())
    loaded = load_detections(tmp_path / 'run.npz')
    assert loaded['none'].keypoints is None and loaded['nobody'].keypoints.shape == (0, 8, 3)
    assert (loaded['two'].keypoints == image.keypoints).all()


def test_the_page_draws_the_points_and_enlarges_the_worst(tmp_path):
    ours, theirs = people(1), people(1)
    theirs[0].keypoints[1, 3, 0] += 30
    shown = SampleResult(name='a.jpg', width=640, height=480, thumbnail='', boxes=[])
    drawn = DetectionComparator(Criteria()).draw(shown, ours[0], theirs[0])
    left, top, side = zoom_window(drawn)
    assert left < 395 < left + side and top < 200 < top + side and side < 100
    summary = judge(ours, theirs, 'fp32').summary
    stage = StageResult(
        type='DetectionParity',
        after='torch2onnx',
        runtime='onnxruntime',
        precision='fp32',
        verdict='fail',
        summary=summary,
        worst_samples=[drawn],
    )
    page = render_html(Report(stages=[stage]), tmp_path)
    assert page.count('class="point converted"') == 2 * 14 and 'Keypoint shift' in page
