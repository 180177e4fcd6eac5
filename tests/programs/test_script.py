"""The contract, and the infer.py that is handed over."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.zoo import FEW_IMAGES, ROOT, Case, scaled_pipeline

pytestmark = pytest.mark.slow

SOME_IMAGES = FEW_IMAGES[:3]


def attachment(stage, title='infer.py'):
    return next(item['text'] for item in stage['attachments'] if item['title'] == title)


def script_of(stage):
    return Path(attachment(stage).splitlines()[0])


@pytest.mark.parametrize('family', ['yolox', 'retinanet', 'ssd', 'centernet'])
def test_it_gives_pytorchs_boxes(exported, tmp_path, family):
    case, model = Case.of(family), [exported(family)]
    script = shutil.copy(
        script_of(case.check(model, tmp_path / 'first', '--no-explain', images=SOME_IMAGES).stage), tmp_path
    )
    outcome = case.check(model, tmp_path / 'second', '--no-explain', '--app', f'{script}:detect', images=FEW_IMAGES)
    assert (outcome.stage['runtime'], outcome.stage['verdict']) == ('application', 'pass')


@pytest.mark.parametrize(
    ('family', 'shape'), [('yolox', [192, 192]), ('yolov3', [192, 192]), ('retinanet', [224, 160]), ('ssd', [160, 160])]
)
def test_it_decodes_a_raw_head(tmp_path, family, shape):
    case = Case.of(family)
    case.deploy_cfg = ROOT / 'configs' / f'rknn_fp16_{family}.py'
    case = case.changed(tmp_path, deploy={'onnx_config.input_shape': shape})
    flags = ('--accept', 'keep_ratio_dropped', '--app', f'{tmp_path / "out/infer.py"}:detect_onnx')
    first = case.deploy(tmp_path / 'out', *flags[:2], '--no-explain', images=SOME_IMAGES)
    assert attachment(first.stage, 'Input and output contract').startswith(
        f'Input: input, NHWC [1, {shape[1]}, {shape[0]}, 3]'
    )
    outcome = case.check([tmp_path / 'out/model.onnx'], tmp_path / 'report', *flags, images=FEW_IMAGES)
    assert (outcome.exit_code, outcome.stage['runtime'], outcome.stage['precision']) == (0, 'application', 'fp32')


def test_it_runs_alone_wherever_it_is_moved_and_spares_the_users_edits(tmp_path):
    name = 'it\'s """ 模型.onnx'
    case = Case.of('ssd').changed(tmp_path, deploy={'onnx_config.save_file': name})
    outcome = case.deploy(tmp_path / 'out', images=SOME_IMAGES)
    assert script_of(outcome.stage) == tmp_path / 'out/infer.py'
    assert 'RGB\n  Size: stretch to 160x160' in attachment(outcome.stage, 'Input and output contract')
    moved = shutil.copytree(tmp_path / 'out', tmp_path / 'moved')
    command = [sys.executable, '-X', 'importtime', moved / 'infer.py', *SOME_IMAGES]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert len(done.stdout.splitlines()) == outcome.stage['summary']['reference_count']
    imported = {line.rpartition('|')[2].strip().partition('.')[0] for line in done.stderr.splitlines()}
    assert 'onnxruntime' in imported
    assert not imported & {'torch', 'mmcv', 'mmdet', 'mmengine', 'mmdeploy', 'mmdeploy_parity'}

    (tmp_path / 'out/infer.py').write_text('mine')
    assert script_of(case.deploy(tmp_path / 'out', images=SOME_IMAGES).stage) == outcome.report_dir / 'infer.py'
    assert (tmp_path / 'out/infer.py').read_text() == 'mine'


def test_it_loads_mmdeploys_own_operators(tmp_path):
    pasting = {'codebase_config.post_processing.export_postprocess_mask': True}
    case = Case.of('mask_rcnn', 'ort_masks').changed(tmp_path, deploy=pasting)
    stage = case.deploy(tmp_path / 'out', '--no-explain', images=SOME_IMAGES).stage
    assert 'Operators: for grid_sampler, register ' in attachment(stage, 'Input and output contract')
    done = subprocess.run([sys.executable, script_of(stage), SOME_IMAGES[0]], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(str(SOME_IMAGES[0])) and done.stdout.rstrip().endswith(' pixels')


def test_a_step_that_cannot_be_written_is_named(exported, tmp_path):
    steps = scaled_pipeline('ssd', (160, 160))
    steps.insert(1, dict(type='CenterCrop', crop_size=(150, 150), auto_pad=True))
    case = Case.of('ssd').changed(tmp_path, model={'test_pipeline': steps, 'test_dataloader.dataset.pipeline': steps})
    outcome = case.check([exported('ssd')], tmp_path / 'report', '--no-explain', images=SOME_IMAGES)
    assert attachment(outcome.stage).startswith('Not written')
    assert all('CenterCrop' in attachment(outcome.stage, title) for title in ('infer.py', 'Input and output contract'))
    assert not (outcome.report_dir / 'infer.py').exists()
