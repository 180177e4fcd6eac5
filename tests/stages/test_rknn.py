import shutil

import pytest

from tests.custom_stages import with_stages
from tests.zoo import FEW_IMAGES, ROOT, ZOO, Case

pytestmark = pytest.mark.slow

FP16, INT8 = Case.of('rtmdet', 'rknn_fp16_rtmdet'), Case.of('rtmdet', 'rknn_int8_rtmdet')
FLAGS = ('--accept', 'keep_ratio_dropped', '--no-explain')
CALIBRATED = ('--quant-image-dir', ZOO / 'calibration')


def verdicts(outcome):
    return [stage['verdict'] for stage in outcome.report['stages']]


@pytest.fixture(scope='module')
def int8(tmp_path_factory):
    work_dir = tmp_path_factory.mktemp('rtmdet') / 'with space'
    return work_dir, INT8.deploy(work_dir, *FLAGS, *CALIBRATED)


def test_fp16_passes(tmp_path):
    outcome = FP16.deploy(tmp_path / 'out', *FLAGS)
    assert (outcome.exit_code, verdicts(outcome)) == (0, ['pass', 'pass'])
    assert [outcome.stage[key] for key in ('after', 'runtime', 'precision')] == ['onnx2rknn', 'rknn-simulator', 'fp16']
    assert outcome.causes('accepted') == {'keep_ratio_dropped'}
    assert outcome.stage['versus_onnx']['max_shift_px'] > 0
    assert any('rknn_batch_size=-1' in notice for notice in outcome.report['notices'])
    assert {file.name for file in (tmp_path / 'out').iterdir()} == {
        '.parity',
        'end2end.onnx',
        'infer.py',
        'model.onnx',
        'model.rknn',
    }


def test_calibrated_int8_passes(int8):
    _, outcome = int8
    assert (outcome.exit_code, outcome.stage['precision'], outcome.stage['rebuilt']) == (0, 'int8', False)


def test_int8_calibrated_on_the_export_image_is_warned_of(tmp_path):
    outcome = INT8.deploy(tmp_path / 'out', *FLAGS)
    assert (outcome.exit_code, outcome.stage['summary']['share'] < 0.9) == (0, True)
    assert outcome.stage['left_out'] == ['00.jpg']
    assert any('--quant-image-dir' in notice for notice in outcome.report['notices'])


def test_check_rebuilds_the_same_model(int8, tmp_path):
    work_dir, deployed = int8
    outcome = INT8.check([work_dir / 'model.rknn', work_dir / 'model.onnx'], tmp_path, *FLAGS)
    assert (outcome.exit_code, outcome.stage['rebuilt']) == (0, True)
    assert outcome.stage['summary'] == deployed.stage['summary']


def test_check_cannot_judge_a_saved_file_alone(int8, tmp_path):
    outcome = INT8.check([int8[0] / 'model.rknn'], tmp_path, *FLAGS)
    assert (outcome.exit_code, verdicts(outcome)) == (3, ['inconclusive'])


def test_check_does_not_guess_the_calibration_of_a_foreign_file(int8, tmp_path):
    files = [shutil.copy(int8[0] / name, tmp_path) for name in ('model.rknn', 'end2end.onnx')]
    outcome = INT8.check(files, tmp_path / 'report', *FLAGS, images=FEW_IMAGES)
    assert (outcome.exit_code, verdicts(outcome)) == (3, ['pass', 'inconclusive'])
    assert '--quant-image-dir' in outcome.stage['reason']


@pytest.mark.parametrize(
    ('family', 'shape'), [('yolox', [192, 192]), ('yolov3', [192, 192]), ('retinanet', [224, 160]), ('ssd', [160, 160])]
)
def test_the_shipped_partitions(tmp_path, family, shape):
    case = Case(ROOT / f'configs/rknn_fp16_{family}.py', ZOO / family / 'model.py', ZOO / family / 'model.pth')
    case = case.changed(tmp_path, deploy={'onnx_config.input_shape': shape})
    assert verdicts(case.deploy(tmp_path / 'out', *FLAGS, images=FEW_IMAGES)) == ['pass', 'pass']


@pytest.mark.parametrize('chip', ['rv1126', 'rk9999'])
def test_a_chip_that_cannot_build_stops_before_the_export(tmp_path, capfd, chip):
    case = INT8.changed(tmp_path, deploy={'backend_config.common_config.target_platform': chip})
    assert case.deploy(tmp_path / 'out').exit_code == 2
    assert 'rk3588' in capfd.readouterr().err
    assert not (tmp_path / 'out').exists()


def test_a_toolkit_crash_keeps_the_finished_stages(tmp_path, capfd):
    changes = with_stages(
        ('DetectionParity', 'torch2onnx'), ('CrashesTheToolkit', 'torch2onnx'), ('DetectionParity', 'onnx2rknn')
    )
    outcome = FP16.changed(tmp_path, deploy=changes).deploy(tmp_path / 'out', *FLAGS, images=FEW_IMAGES)
    assert (outcome.exit_code, verdicts(outcome)) == (3, ['pass', 'pass', 'inconclusive'])
    assert 'toolkit crashed (Killed)' in outcome.stage['error']
    assert str(outcome.report_dir / 'parity.log') in capfd.readouterr().out
