"""A real detector's boxes, as ONNX Runtime and the rk3588 simulator of toolkit 2.5.0 gave them.

The model is dog-qiuqiu's FastestDet (BSD-3-Clause), on 50 photographs of COCO's val2017. With COCO's labels, its AP50
is 0.283 in ONNX Runtime, 0.293 in fp16, 0.288 in int8, and 0.1 or less with another mean and std.
"""

from pathlib import Path

import numpy as np
import pytest

from mmdeploy_parity.check.conclude import conclude
from mmdeploy_parity.check.interfaces import ConvertedModel
from mmdeploy_parity.compare.comparator import Criteria
from mmdeploy_parity.compare.detections import DetectionComparator
from mmdeploy_parity.settings import Tolerance
from mmdeploy_parity.store.detections import load_detections

FOLDER = Path(__file__).with_name('fastestdet')
REFERENCE = load_detections(FOLDER / 'onnx.npz')


def judge(build, change=lambda found: found, names=tuple(REFERENCE)):
    converted = {name: change(found) for name, found in load_detections(FOLDER / f'{build}.npz').items()}
    return DetectionComparator(Criteria(Tolerance.for_precision(build[:4]))).judge(names, REFERENCE, converted)


@pytest.mark.parametrize('precision', ['fp16', 'int8'])
def test_the_right_build_passes_and_one_with_another_mean_and_std_fails(precision):
    assert (judge(precision).verdict, judge(f'{precision}_other_mean_std').verdict) == ('pass', 'fail')


def test_int8_passes_though_under_half_of_its_boxes_agree_strictly():
    assert judge('int8').summary.share < 0.5


@pytest.mark.parametrize('count', [2, 5, 10, 20])
def test_no_part_of_the_set_fails_the_healthy_build_or_passes_the_faulty_one(count):
    rng = np.random.default_rng(count)
    for _ in range(5):
        names = rng.choice(list(REFERENCE), count, replace=False).tolist()
        assert not judge('int8', names=names).fails
        assert not judge('int8_other_mean_std', names=names).passes


def test_a_lost_class_shows_through_real_int8_noise():
    chair = 56
    judgement = judge('int8', lambda found: found.take(np.flatnonzero(found.labels != chair)))
    assert (judgement.verdict, str(chair) in judgement.reason) == ('fail', True)


@pytest.mark.parametrize(('against_onnx', 'is_noted'), [('int8', True), ('fp16', False)])
def test_coarse_boxes_are_noted_only_where_the_build_makes_them_so(against_onnx, is_noted):
    stage = ConvertedModel('any', 'int8', []).blank_result('Any', 'onnx2rknn')
    stage.versus_onnx = judge(against_onnx).summary
    assert any('coarse' in note for note in conclude(stage, judge('int8')).notes) == is_noted
