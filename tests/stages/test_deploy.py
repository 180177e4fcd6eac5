import json

import numpy as np
import onnx
import pytest

from mmdeploy_parity.samples.images import write_image
from tests.custom_stages import with_stages
from tests.zoo import EXPORT_IMAGE, FEW_IMAGES, ROOT, ZOO, Case, Outcome, run


def shipped(model, config):
    return Case(ROOT / 'configs' / f'{config}.py', ZOO / model / 'model.py', ZOO / model / 'model.pth')


def stages(outcome):
    return [
        tuple(stage[key] for key in ('after', 'runtime', 'precision', 'verdict')) for stage in outcome.report['stages']
    ]


def test_a_healthy_export_with_the_sdks_files(tmp_path, monkeypatch, capfd):
    (tmp_path / 'my model').mkdir()
    monkeypatch.chdir(tmp_path / 'my model')
    (tmp_path / 'broken.jpg').write_bytes(b'no image')
    case = shipped('ssd', 'onnxruntime_static').changed(tmp_path, deploy={'onnx_config.input_shape': [160, 160]})
    images = ['--test-img', *FEW_IMAGES, tmp_path / 'broken.jpg']
    outcome = Outcome(
        run('deploy', *case.arguments, EXPORT_IMAGE, '--work-dir', '.', '--dump-info', *images),
        tmp_path / 'my model_parity',
    )
    assert outcome.exit_code == 0
    assert outcome.stage['summary']['samples'] == len(FEW_IMAGES)
    assert len(outcome.report['skipped_samples']) == 1
    files = {file.name for file in (tmp_path / 'my model').iterdir()}
    assert files == {'.parity', 'end2end.onnx', 'infer.py', 'deploy.json', 'detail.json', 'pipeline.json'}
    assert json.loads((tmp_path / 'my model/deploy.json').read_text())['models'][0]['net'] == 'end2end.onnx'
    assert 'data:image/jpeg;base64' in (outcome.report_dir / 'report.html').read_text(encoding='utf-8')
    assert 'PASS' in capfd.readouterr().out


def test_masks_are_compared(tmp_path):
    outcome = shipped('mask_rcnn', 'onnxruntime_masks').deploy(tmp_path / 'out', '--no-explain', images=FEW_IMAGES[:2])
    assert outcome.stage['summary']['min_mask_iou'] == pytest.approx(0.76, abs=0.01)


def test_fp16_is_compared_with_pytorch_and_with_the_fp32_file(tmp_path):
    outcome = shipped('ssd', 'onnxruntime_fp16').deploy(tmp_path / 'out', '--no-explain', images=FEW_IMAGES)
    assert stages(outcome) == [
        ('torch2onnx', 'onnxruntime', 'fp32', 'pass'),
        ('to_backend', 'onnxruntime', 'fp16', 'pass'),
    ]
    assert outcome.stage['versus_onnx']['max_shift_px'] > 0.001
    assert (
        onnx.load(tmp_path / 'out/end2end.onnx').graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT16
    )


def test_torchscript_goes_through_its_backend_manager(tmp_path):
    case = shipped('ssd', 'torchscript')
    outcome = case.deploy(tmp_path / 'out', '--no-explain', images=FEW_IMAGES)
    checked = case.check([tmp_path / 'out/end2end.pt'], tmp_path / 'check', '--no-explain', images=FEW_IMAGES)
    assert stages(outcome) == stages(checked) == [('to_backend', 'torchscript', 'fp32', 'pass')]


def test_no_detection_on_either_side_is_inconclusive(tmp_path):
    blank = write_image(tmp_path / 'blank.png', np.full((120, 160, 3), 114, np.uint8))
    outcome = shipped('yolox', 'onnxruntime_dynamic').deploy(tmp_path / 'out', images=[blank.path])
    assert (outcome.exit_code, outcome.stage['summary']['reference_count']) == (3, 0)
    assert 'Neither model' in outcome.stage['reason']


def test_a_failed_or_crashed_stage_stops_nothing(tmp_path):
    changes = with_stages(
        ('Raises', 'torch2onnx'), ('FileSize', 'torch2onnx', dict(max_bytes=10)), ('DetectionParity', 'to_backend')
    )
    case = Case.of('ssd').changed(tmp_path, deploy={**changes, 'parity_config.report_dir': str(tmp_path / 'chosen')})
    outcome = Outcome(case.deploy(tmp_path / 'out', images=FEW_IMAGES).exit_code, tmp_path / 'chosen')
    assert outcome.exit_code == 1
    assert [stage[-1] for stage in stages(outcome)] == ['inconclusive', 'fail', 'pass']
    assert 'a bug in a stage' in outcome.report['stages'][0]['error']
    assert not (tmp_path / 'out_parity').exists()


def test_an_export_crash_is_told_in_short(tmp_path, capfd):
    case = Case.of('retinanet').changed(tmp_path, model={'model.test_cfg.nms.type': 'soft_nms'})
    outcome = case.deploy(tmp_path / 'out', images=FEW_IMAGES)
    assert outcome.exit_code == 3
    assert 'cannot export soft_nms' in outcome.stage['error']
    assert str(outcome.report_dir / 'parity.log') in outcome.stage['error']
    printed = capfd.readouterr().out
    assert 'cannot export soft_nms' in printed and str(outcome.report_dir / 'parity.log') in printed


BAD_INPUT = {
    'a misspelt key': ({'parity_config.acept': []}, [], "Did you mean 'accept'"),
    'an unknown stage': (with_stages(('DetectionParty', 'torch2onnx')), [], "Did you mean 'DetectionParity'"),
    'an unknown step': (with_stages(('DetectionParity', 'export')), [], 'stages[0].after'),
    'a bad tolerance': (with_stages(('DetectionParity', 'torch2onnx', dict(tolerance=dict(min_iou=2)))), [], 'min_iou'),
    'an absent backend': ({'backend_config.type': 'tensorrt'}, [], 'tensorrt'),
    'an unknown cause': (None, ['--accept', 'keep_ratio'], 'keep_ratio_dropped'),
    'absent images': (None, ['--test-img', ZOO / 'absent/*.jpg'], 'No image'),
    'a folder with no images': (None, ['--test-img', ZOO / 'deploy'], 'holds no images'),
    'an unknown device': (None, ['--device', 'gpu'], "'gpu'"),
}


@pytest.mark.parametrize('name', BAD_INPUT)
def test_bad_settings_are_refused_before_the_export(tmp_path, capfd, name):
    changes, flags, message = BAD_INPUT[name]
    outcome = Case.of('ssd').changed(tmp_path, deploy=changes).deploy(tmp_path / 'out', *flags)
    assert (outcome.exit_code, outcome.report['verdict']) == (2, 'inconclusive')
    assert message in capfd.readouterr().err
    assert not (tmp_path / 'out').exists()


SSD = Case.of('ssd')


@pytest.mark.parametrize(
    ('files', 'message'),
    [
        ([SSD.model_cfg, SSD.deploy_cfg, SSD.checkpoint, EXPORT_IMAGE], 'The order is'),
        ([SSD.deploy_cfg, SSD.model_cfg, ZOO / 'absent.pth', EXPORT_IMAGE], 'does not exist'),
        ([SSD.deploy_cfg, SSD.model_cfg, EXPORT_IMAGE, EXPORT_IMAGE], 'Cannot load the checkpoint'),
        ([SSD.deploy_cfg, SSD.model_cfg, ZOO / 'yolox/model.pth', EXPORT_IMAGE], 'for another model'),
        ([*SSD.arguments, SSD.model_cfg], 'Cannot read the image'),
    ],
)
def test_wrong_files_are_refused_before_the_export(tmp_path, capfd, files, message):
    assert run('deploy', *files, '--work-dir', tmp_path / 'out') == 2
    assert message in capfd.readouterr().err
    assert not (tmp_path / 'out').exists()
