"""mmyolo's detectors, with mmyolo's own deploy configs and with the shipped ones."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import cv2
import mmcv
import pytest

from tests.zoo import FEW_IMAGES, ROOT, ZOO, Case
from tools import setup_env

pytestmark = pytest.mark.slow

STOCK = Path(importlib.util.find_spec('mmyolo').origin).parent / '.mim' / 'configs' / 'deploy'
TEST = 'model.test_cfg'


def case_of(model, deploy_cfg=STOCK / 'detection_onnxruntime_dynamic.py'):
    return Case(deploy_cfg, ZOO / model / 'model.py', ZOO / model / 'model.pth')


def test_boxes_are_clipped_in_the_graph_but_never_at_a_border_of_the_bars_colour(tmp_path):
    case = case_of('yolov5')
    outcome = case.deploy(tmp_path / 'work', '--fix', images=FEW_IMAGES)
    assert (outcome.causes(), outcome.stage['unexplained']) == ({'boxes_not_clipped'}, False)
    assert (outcome.exit_code, outcome.report['repair']['applied']) == (0, ['boxes_not_clipped'])
    for image in FEW_IMAGES:
        pixels = cv2.imread(str(image))
        pixels[:8], pixels[-8:], pixels[:, :8], pixels[:, -8:] = 114, 114, 114, 114
        cv2.imwrite(str(tmp_path / f'{image.stem}.png'), pixels)
    fixed, files = case.repaired(outcome)
    assert fixed.check(files, tmp_path / 'bordered', images=[tmp_path / '*.png']).exit_code == 0


def test_the_settings_that_the_export_ignores_are_proven_and_restored(tmp_path):
    model = {f'{TEST}.multi_label': False, f'{TEST}.nms_pre': 40}
    case = case_of('yolov8', ROOT / 'configs' / 'onnxruntime_mmyolo.py')
    case = case.changed(tmp_path, model=model, deploy={'parity_config.score_threshold': 0.003})
    outcome = case.deploy(tmp_path / 'work', '--fix', images=FEW_IMAGES[:3])
    assert (
        {'boxes_not_clipped', 'nms_pre_ignored'}
        <= outcome.causes()
        <= {'boxes_not_clipped', 'nms_pre_ignored', 'multi_label'}
    )
    assert (outcome.stage['unexplained'], outcome.exit_code) == (False, 0)


def test_what_has_no_repair_is_offered_only_for_accepting(tmp_path):
    steps = [
        dict(type='LoadImageFromFile'),
        dict(type='LetterResize', scale=(192, 192), allow_scale_up=False),
        dict(type='mmdet.PackDetInputs', meta_keys=('ori_shape', 'img_shape', 'scale_factor', 'pad_param')),
    ]
    model = {'test_pipeline': steps, 'test_dataloader.dataset.pipeline': steps, f'{TEST}.nms.type': 'soft_nms'}
    case = case_of('yolov5').changed(tmp_path, model=model, deploy={'parity_config.score_threshold': 0.05})
    outcome = case.deploy(tmp_path / 'work', images=FEW_IMAGES[:3])
    assert outcome.causes() == {'boxes_not_clipped', 'nms_type_ignored'}
    assert not any(cause['can_fix'] for cause in outcome.stage['causes'])
    flags = '--accept', *outcome.causes()
    assert (
        case.check([tmp_path / 'work' / 'end2end.onnx'], tmp_path / 'again', *flags, images=FEW_IMAGES).exit_code == 0
    )


@pytest.mark.parametrize('model', ['yolov5', 'yolov8'])
def test_the_shipped_rknn_configs(model, tmp_path):
    case = case_of(model, ROOT / 'configs' / f'rknn_fp16_{model}.py')
    options = 'onnx_config.input_shape=[192,192]', 'backend_config.common_config.target_platform=rk3566'
    outcome = case.deploy(tmp_path / 'work', '--cfg-options', *options, images=FEW_IMAGES)
    export, build = outcome.report['stages']
    assert (export['verdict'], build['verdict'], build['runtime']) == ('pass', 'pass', 'rknn-simulator')


def test_a_deploy_config_for_mmdet_is_refused_with_the_setting_to_add(tmp_path, capfd):
    assert Case.of('yolov5').deploy(tmp_path / 'work').exit_code == 2
    assert "type='mmyolo'" in capfd.readouterr().err


def test_the_set_up_lets_a_plain_python_import_mmyolo(tmp_path, monkeypatch):
    packages = tmp_path / 'lib' / 'python3.10' / 'site-packages'
    (packages / 'mmyolo').mkdir(parents=True)
    monkeypatch.setattr(setup_env, 'PREFIX', tmp_path)
    setup_env.let_mmyolo_import([setup_env.MMYOLO_IMPORT.read_text(encoding='utf-8')])
    script = 'import site, sys; site.addsitedir(sys.argv[1]); import mmyolo, mmcv; print(mmcv.__version__)'
    printed = subprocess.check_output([sys.executable, '-c', script, packages], text=True)
    assert printed.strip() == mmcv.__version__
