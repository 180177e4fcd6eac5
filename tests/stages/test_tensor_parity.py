import cv2
import pytest

from tests.zoo import FEW_IMAGES, ZOO, Case

pytestmark = pytest.mark.slow

STAGES = {'parity_config': dict(stages=[dict(type='TensorParity', after=step) for step in ('torch2onnx', 'onnx2rknn')])}


def test_a_detectors_raw_heads_pass_in_fp16(tmp_path):
    case = Case.of('rtmdet', 'rknn_fp16_rtmdet').changed(tmp_path, deploy=STAGES)
    outcome = case.deploy(tmp_path / 'out', images=FEW_IMAGES[:2])
    assert outcome.exit_code == 0
    assert [(stage['type'], len(stage['summary']['outputs'])) for stage in outcome.report['stages']] == [
        ('TensorParity', 6)
    ] * 2
    assert 0 < outcome.stage['summary']['max_relative_l2'] < 0.02
    assert 'BGR' in outcome.stage['attachments'][0]['text']


@pytest.mark.thorough
def test_a_badly_calibrated_build_fails_with_its_cause(tmp_path):
    (tmp_path / 'dark').mkdir()
    for image in (ZOO / 'calibration').iterdir():
        cv2.imwrite(str(tmp_path / 'dark' / image.name), cv2.imread(str(image)) // 8)
    case = Case.of('rtmdet', 'rknn_int8_rtmdet').changed(tmp_path, deploy=STAGES)
    outcome = case.deploy(tmp_path / 'out', '--quant-image-dir', tmp_path / 'dark', images=FEW_IMAGES[:4])
    assert [stage['verdict'] for stage in outcome.report['stages']] == ['pass', 'fail']
    assert 'calibration_range_mismatch' in outcome.causes()
