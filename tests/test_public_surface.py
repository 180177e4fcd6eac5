"""What docs/api.md promises: its names import, and its objects have the attributes that the manual uses."""

import importlib
import inspect

import pytest

from mmdeploy_parity.cli.main import build_parser
from tests.custom_stages import with_stages
from tests.zoo import FEW_IMAGES, Case

NAMES = [
    'api.check_module',
    'api.check_task',
    'api.Task',
    'api.Runtime',
    'errors.ParityError',
    'errors.InputError',
    'registry.STAGES',
    'registry.CAUSES',
    'stages.base.Stage',
    'explain.causes.detector.DetectorCause',
    'runners.reference.Imitation',
]
COMMON = '--report-dir --accept --no-explain --no-cache --fix --fix-builds --fix-seconds --rknn-python'
WITH_CONFIGS = (
    f'{COMMON} --test-img --quant-image-dir --device --test-dataloader --image-root --subset --seed --max-map-drop '
    '--launcher --cfg-options'
)
FLAGS = {
    'deploy': f'{WITH_CONFIGS} --work-dir --dump-info --show --log-level --calib-dataset-cfg --quant --uri',
    'check': f'{WITH_CONFIGS} --model',
    'tensors': f'{COMMON} --inputs --rknn --fed --bundle --recorded',
    'judge': '--tolerance --score-threshold --max-map-drop --after --report-dir',
    'causes': '--help',
    'doctor': '--rknn-python',
}


@pytest.mark.parametrize('name', NAMES)
def test_the_name_imports(name):
    module, _, attribute = name.rpartition('.')
    assert hasattr(importlib.import_module(f'mmdeploy_parity.{module}'), attribute)


@pytest.mark.parametrize('command', FLAGS)
def test_the_released_flags_are_there(command, capsys):
    with pytest.raises(SystemExit):
        build_parser().parse_args([command, '--help'])
    assert set(FLAGS[command].split()) <= set(capsys.readouterr().out.split())


def test_check_module_takes_its_released_arguments():
    from mmdeploy_parity.api import check_module

    released = 'rknn onnx_file fed report_dir accept explain fix fix_builds fix_seconds bundle recorded rknn_python'
    parameters = list(inspect.signature(check_module).parameters)
    assert parameters[:2] == ['module', 'samples']
    assert set(released.split()) <= set(parameters)


def test_a_stage_of_ones_own_sees_what_the_manual_says(exported, tmp_path):
    case = Case.of('ssd').changed(tmp_path, deploy=with_stages(('ReadsTheJob', 'torch2onnx')))
    outcome = case.check([exported('ssd')], tmp_path / 'report', images=FEW_IMAGES[:2])
    assert outcome.stage['reason'] == 'onnxruntime 01.jpg 02.jpg SingleStageDetector end2end.onnx onnxruntime fp32'
