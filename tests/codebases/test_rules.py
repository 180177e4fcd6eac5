"""The rules on final results, and the graph's sliding windows and pooling, on arrays."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from mmengine import Config, ConfigDict

from mmdeploy_parity.check.conclude import conclude
from mmdeploy_parity.check.interfaces import ConvertedModel
from mmdeploy_parity.compare.comparator import Criteria
from mmdeploy_parity.compare.final.base import NOT_FINITE
from mmdeploy_parity.compare.final.classification import stored_scores
from mmdeploy_parity.compare.final.keypoints import stored_keypoints
from mmdeploy_parity.compare.final.segmentation import stored_labels
from mmdeploy_parity.compare.kinds import FINAL_COMPARATORS
from mmdeploy_parity.models.deployment import Deployment
from mmdeploy_parity.repair.codebases.windows import slide
from mmdeploy_parity.results.accuracy import OwnMetric
from mmdeploy_parity.settings import Tolerance
from mmdeploy_parity.tasks.codebases.dangers import known_dangers


def judge(kind, reference, converted, precision='fp32'):
    comparator = FINAL_COMPARATORS[kind](Criteria(Tolerance.for_results(precision, None, kind)))
    stored = ({str(number): one for number, one in enumerate(side)} for side in (reference, converted))
    sides = [comparator.unpack(dict(comparator.pack(side))) for side in stored]
    return comparator.judge(list(sides[0]), *sides)


def square(side):
    labels = np.zeros((1000, 1000), np.int64)
    labels[:side, :side] = 1
    return labels


def test_a_small_object_is_not_lost_in_a_large_background():
    turned = square(10)
    turned[500, :4] = 1
    maps = [turned, square(9), square(10)[:500]]
    verdicts = [judge('segmentation', [stored_labels(square(10))], [stored_labels(one)]).verdict for one in maps]
    assert verdicts == ['pass', 'fail', 'fail']


def test_maps_of_one_class_prove_nothing_and_nan_fails():
    blank = stored_labels(square(0))
    assert [judge('segmentation', [blank], [one]).verdict for one in (blank, NOT_FINITE)] == ['inconclusive', 'fail']


@pytest.mark.parametrize(
    ('converted', 'verdict'),
    [
        (stored_scores([0.6, 0.3], [1, 2]), 'pass'),
        (stored_scores([0.6, 0.1], [1, 0]), 'fail'),
        (stored_scores([0.6], [2]), 'fail'),
        (stored_scores([0.6, 0.3], [1, 3]), 'fail'),
    ],
)
def test_the_best_few_classes_must_be_the_references(converted, verdict):
    assert judge('classification', [stored_scores([0.1, 0.6, 0.3])], [converted]).verdict == verdict


def test_flat_scores_do_not_hide_a_fault():
    scores = np.random.default_rng(0).uniform(0.0009, 0.0011, 1000)
    assert judge('classification', [stored_scores(scores)], [stored_scores(scores[::-1])]).fails


def pose(moved=0, rescored=0.0):
    points = np.arange(34.0).reshape(17, 2)
    points[:moved] += 4
    return stored_keypoints(points, np.full(17, 0.8) + rescored, (64, 64), np.full(17, 4.0))


def test_a_rare_peak_of_the_same_height_is_a_tie_and_a_habit_is_a_fault():
    reference = [pose()] * 10
    runs = [[pose(1), *reference[1:]], [pose(1)] * 10, [pose(17), *reference[1:]], [pose(1, 1e-4), *reference[1:]]]
    assert [judge('keypoints', reference, run).verdict for run in runs] == ['pass', 'fail', 'fail', 'fail']
    assert judge('keypoints', [pose()], [pose(17)]).summary.figures['mean OKS'] == pytest.approx(np.exp(-1))


@pytest.mark.parametrize(('lost', 'verdict'), [(0.05, 'pass'), (0.3, 'inconclusive')])
def test_a_large_loss_of_the_codebases_metric_stops_an_int8_pass(lost, verdict):
    poses = [stored_keypoints(pose()[0] + n, pose()[1], (64, 64), np.ones(17)) for n in range(40)]
    stage = ConvertedModel('any', 'int8', []).blank_result('PoseParity', 'to_backend')
    stage.tolerance = Tolerance.for_results('int8', None, 'keypoints')
    stage.metrics = [OwnMetric(name='coco/AP', samples=40, values={}, lost=lost)]
    assert conclude(stage, judge('keypoints', poses, poses, 'int8')).verdict == verdict


@pytest.mark.parametrize('size', [(5, 30), (8, 12), (9, 13), (23, 31)])
@pytest.mark.parametrize('stride', [(3, 5), (8, 12)])
def test_the_graphs_windows_are_mmsegs(size, stride):
    from mmseg.models import EncoderDecoder

    def network(windows, *_):
        return windows.cumsum(2).cumsum(3)[:, :2]

    model = SimpleNamespace(
        test_cfg=ConfigDict(crop_size=(8, 12), stride=stride), out_channels=2, encode_decode=network
    )
    images = torch.rand(2, 3, *size)
    assert torch.allclose(slide(network, (8, 12), stride, images), EncoderDecoder.slide_inference(model, images, [{}]))


@pytest.mark.parametrize(
    ('codebase', 'step', 'warned'),
    [
        ('mmrotate', dict(type='mmdet.Resize', keep_ratio=True), True),
        ('mmocr', dict(type='ShortScaleAspectJitter'), True),
        ('mmocr', dict(type='Resize', keep_ratio=False), False),
        ('mmpretrain', dict(type='Resize', keep_ratio=True), False),
    ],
)
def test_a_codebase_with_no_task_is_warned_of_a_dropped_ratio(codebase, step, warned):
    deploy_cfg = Config(dict(codebase_config=dict(type=codebase), onnx_config=dict(input_shape=(64, 64))))
    deployment = Deployment(deploy_cfg, Config(dict(model={}, test_pipeline=[step])), '')
    assert [cause_id for cause_id, _ in known_dangers(deployment)] == ['keep_ratio_dropped'] * warned
