import os
import subprocess
import sys
from pathlib import Path

import cv2
import pytest
from mmdeploy import apis
from mmdeploy.apis.rknn import onnx2rknn
from mmdeploy.apis.utils import to_backend
from mmdeploy.backend.base import get_backend_manager
from mmengine import Config

from mmdeploy_parity.errors import ConversionError, InputError
from mmdeploy_parity.hooks.rknn import SimulatingManager
from tests.custom_stages import with_stages
from tests.zoo import EXPORT_IMAGE, IMAGES, ROOT, ZOO, Case, Outcome

HOOKED = {
    'custom_imports': dict(imports=['mmdeploy_parity.hooks']),
    'parity_config.images': str(IMAGES / '0[1-6].jpg'),
    'parity_config.accept': ['keep_ratio_dropped'],
    'parity_config.explain': False,
}


def run_script(case, folder, changes=()):
    case = case.changed(folder, deploy={**HOOKED, **dict(changes)})
    command = [sys.executable, Path(__file__).with_name('driver.py'), *case.arguments, EXPORT_IMAGE, folder / 'out']
    finds_custom_stages = {**os.environ, 'PYTHONPATH': str(ROOT)}
    ended = subprocess.run(
        command, env=finds_custom_stages, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    return Outcome(ended.returncode, folder / 'out_parity'), ended.stdout


def export(case, work_dir):
    deploy_cfg, model_cfg, checkpoint = map(str, case.arguments)
    apis.torch2onnx(str(EXPORT_IMAGE), str(work_dir), 'end2end.onnx', deploy_cfg, model_cfg, checkpoint, 'cpu')
    return Outcome(None, work_dir.with_name(f'{work_dir.name}_parity'))


def verdicts(outcome):
    return [(stage['after'], stage['precision'], stage['verdict']) for stage in outcome.report['stages']]


@pytest.mark.slow
@pytest.mark.thorough
def test_the_script_goes_on_after_a_pass(tmp_path):
    outcome, _ = run_script(Case.of('ssd'), tmp_path, {'backend_config.precision': 'fp16'})
    assert verdicts(outcome) == [('torch2onnx', 'fp32', 'pass'), ('to_backend', 'fp16', 'pass')]
    assert outcome.exit_code == 0 and (tmp_path / 'out/drawn.jpg').exists()


@pytest.mark.slow
def test_the_script_finishes_the_conversion_and_then_fails(tmp_path):
    changes = with_stages(('Raises', 'torch2onnx'), ('DetectionParity', 'torch2onnx'), ('DetectionParity', 'onnx2rknn'))
    changes.update({'parity_config.accept': [], 'parity_config.images': str(IMAGES)})
    outcome, printed = run_script(Case.of('rtmdet', 'rknn_int8_rtmdet'), tmp_path, changes)
    assert verdicts(outcome) == [
        ('torch2onnx', 'fp32', 'inconclusive'),
        ('torch2onnx', 'fp32', 'fail'),
        ('onnx2rknn', 'int8', 'inconclusive'),
    ]
    assert outcome.exit_code == 1 and 'parity verdict is "fail"' in printed
    assert (tmp_path / 'out/model.rknn').read_bytes().startswith(b'RKNN')


@pytest.mark.slow
@pytest.mark.thorough
def test_the_script_tells_of_a_refused_build_in_short(tmp_path):
    changes = {'backend_config.quantization_config.rknn_batch_size': -5}
    outcome, printed = run_script(Case.of('rtmdet', 'rknn_int8_rtmdet'), tmp_path, changes)
    assert outcome.exit_code == 3
    assert [verdict for *_, verdict in verdicts(outcome)] == ['pass', 'inconclusive']
    assert 'Traceback' not in printed and str(outcome.report_dir / 'parity.log') in printed


def test_a_direct_call_reports_a_failure_and_returns(tmp_path):
    case = Case.of('rtmdet').changed(tmp_path, deploy={**HOOKED, 'parity_config.images': str(IMAGES)})
    outcome = export(case, tmp_path / 'out')
    assert (outcome.report['verdict'], outcome.stage['summary']['samples']) == ('fail', 24)
    files = [str(tmp_path / 'out/end2end.onnx')]
    assert to_backend('onnxruntime', files, str(tmp_path / 'out'), Config.fromfile(case.deploy_cfg)) == files


def test_a_crash_of_either_step_is_reported_and_raised(tmp_path):
    case = Case.of('retinanet').changed(tmp_path, deploy=HOOKED, model={'model.test_cfg.nms.type': 'soft_nms'})
    with pytest.raises(ConversionError, match='torch2onnx failed'):
        export(case, tmp_path / 'out')
    assert 'parity.log' in Outcome(None, tmp_path / 'out_parity').stage['error']

    changes = {**HOOKED, 'backend_config.precision': 'fp16', 'backend_config.common_config.misspelt': 1}
    case = Case.of('ssd').changed(tmp_path, deploy=changes)
    outcome, deploy_cfg = export(case, tmp_path / 'out'), Config.fromfile(case.deploy_cfg)
    with pytest.raises(ConversionError, match='misspelt'):
        to_backend('onnxruntime', [str(tmp_path / 'out/end2end.onnx')], str(tmp_path / 'out'), deploy_cfg)
    assert verdicts(outcome) == [('torch2onnx', 'fp32', 'pass'), ('to_backend', 'fp16', 'inconclusive')]


def test_a_direct_call_takes_objects_and_leaves_them_unchanged(tmp_path):
    case = Case.of('ssd', 'ort_static_192')
    deploy_cfg, model_cfg = Config.fromfile(case.deploy_cfg), Config.fromfile(case.model_cfg)
    deploy_cfg.parity_config = dict(accept='input_size_changed', report_dir=str(tmp_path / 'report'))
    before = model_cfg.pretty_text
    image = cv2.imread(str(EXPORT_IMAGE))
    apis.torch2onnx(image, str(tmp_path / 'out'), 'end2end.onnx', deploy_cfg, model_cfg, str(case.checkpoint), 'cpu')
    assert Outcome(None, tmp_path / 'report').stage['summary']['reference_count'] > 0
    assert model_cfg.pretty_text == before


def test_other_conversions_are_left_alone_and_give_the_commands_file(tmp_path):
    case = Case.of('ssd')
    assert not export(case, tmp_path / 'stock').report_dir.exists()
    case.deploy(tmp_path / 'ours', images=())
    assert (tmp_path / 'ours/end2end.onnx').read_bytes() == (tmp_path / 'stock/end2end.onnx').read_bytes()


@pytest.mark.slow
def test_onnx2rknn_finds_the_model_and_drawing_uses_the_simulator(tmp_path):
    changes = {**HOOKED, 'parity_config.quant_image_dir': str(ZOO / 'calibration'), 'parity_config.images': str(IMAGES)}
    case, work_dir = Case.of('rtmdet', 'rknn_int8_rtmdet').changed(tmp_path, deploy=changes), tmp_path / 'out'
    outcome = export(case, work_dir)
    assert outcome.report['pending'] == ['onnx2rknn']
    onnx_file, rknn_file = str(work_dir / 'model.onnx'), str(work_dir / 'model.rknn')
    apis.extract_model(
        str(work_dir / 'end2end.onnx'), 'detector_forward:input', 'rtmdet_head:output', save_file=onnx_file
    )
    onnx2rknn(onnx_file, rknn_file, str(case.deploy_cfg))
    assert verdicts(outcome) == [('torch2onnx', 'fp32', 'pass'), ('onnx2rknn', 'int8', 'pass')]

    # Without this manager, what follows would ask for a board.
    assert get_backend_manager('rknn') is SimulatingManager
    (found,) = apis.inference_model(str(case.model_cfg), str(case.deploy_cfg), [rknn_file], str(EXPORT_IMAGE), 'cpu')
    assert (found.pred_instances.scores > 0.3).any()

    (tmp_path / 'moved').mkdir()
    moved = Path(onnx_file).rename(tmp_path / 'moved/model.onnx')
    deploy_cfg = Config.fromfile(case.deploy_cfg)
    with pytest.raises(InputError, match='Set model_cfg and checkpoint'):
        onnx2rknn(str(moved), str(moved.with_suffix('.rknn')), deploy_cfg)
    deploy_cfg.parity_config.update(model_cfg=str(case.model_cfg), checkpoint=str(case.checkpoint))
    onnx2rknn(str(moved), str(moved.with_suffix('.rknn')), deploy_cfg)
    alone = Outcome(None, tmp_path / 'moved_parity')
    assert (alone.report['verdict'], verdicts(alone)) == ('pass', [('onnx2rknn', 'int8', 'pass')])


@pytest.mark.slow
def test_a_broken_toolkit_does_not_break_the_other_backends(tmp_path):
    (tmp_path / 'rknn.py').write_text('raise ImportError("a library is missing")')
    subprocess.run([sys.executable, '-c', 'import mmdeploy_parity.hooks'], cwd=tmp_path, check=True)
