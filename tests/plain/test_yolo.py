"""A trained YOLO with no configs: its programs, its mAP, its script and its build."""

import json
import runpy
import shutil
import subprocess
import sys

import cv2
import numpy as np
import onnx
import pytest

from examples import yolo
from mmdeploy_parity.api import check_module
from tests.zoo import FEW_IMAGES, IMAGES, ZOO, Outcome, run

pytestmark = pytest.mark.slow

ANNOTATIONS = ZOO / 'annotations.json'
RGB = {'cv2.imread(path)': 'cv2.imread(path)[..., ::-1]'}
FP16 = dict(config=dict(target_platform='rk3588', mean_values=[[0] * 3], std_values=[[255] * 3]))
DECODER = """
import numpy as np

def stretched(outputs, shape):
    table = outputs[0][0].T
    table = table[table[:, 4:].max(axis=1) > 0.5]
    boxes = np.c_[table[:, :2] - table[:, 2:4] / 2, table[:, :2] + table[:, 2:4] / 2] * np.tile(shape[::-1], 2) / 192
    return dict(boxes=boxes, scores=table[:, 4:].max(axis=1), labels=table[:, 4:].argmax(axis=1))
"""


@pytest.fixture
def folder(yolo_folder, tmp_path):
    return shutil.copytree(yolo_folder, tmp_path / 'yolo')


def app_with(folder, changes):
    source = (folder / 'app.py').read_text()
    for old, new in changes.items():
        assert old in source
        source = source.replace(old, new)
    (folder / 'app.py').write_text(source)
    return f'{folder / "app.py"}:detect'


def check(folder, *flags, inputs=FEW_IMAGES, rknn=None):
    if rknn:
        (folder / 'rknn.json').write_text(json.dumps(rknn))
        flags = (*flags, '--rknn', folder / 'rknn.json')
    arguments = [folder / 'model.onnx', '--inputs', *inputs, '--task', 'detection', '--report-dir', folder / 'report']
    return Outcome(run('tensors', *arguments, *flags), folder / 'report')


@pytest.mark.parametrize(
    'changes',
    [
        {'0.25, 0.45': '0.25, 0.7', '.clip(0, [width, height] * 2)': ''},
        {'round(': 'int(', '[left, top] * 2': '[(SIDE - columns) / 2, (SIDE - rows) / 2] * 2'},
    ],
    ids=['loose NMS and no clip', 'another rounding'],
)
def test_a_right_program_passes_with_its_own_choices(folder, changes):
    outcome = check(folder, '--app', app_with(folder, {**RGB, **changes}), '--no-explain', inputs=[IMAGES])
    assert (outcome.exit_code, outcome.stage['runtime'], outcome.stage['precision']) == (0, 'application', 'fp32')
    assert any('own choices' in note for note in outcome.stage['notes'])
    assert outcome.report['assumed'].startswith('The outputs of YOLOv8')


@pytest.mark.parametrize(
    ('changes', 'causes'),
    [
        ({'0.25, 0.45': '0.25, 0.6', '114, np': '0, np'}, {'input_channel_order', 'app_padding'}),
        ({**RGB, ' - [left, top] * 2': '', 'labels[kept])': 'labels[kept] + 1)'}, {'app_rescale', 'app_label_offset'}),
        ({**RGB, '0.25, 0.45': '0.25, 1.0'}, {'app_nms'}),
    ],
)
def test_a_programs_faults_are_proven_as_for_mmdet(folder, changes, causes):
    outcome = check(folder, '--app', app_with(folder, changes))
    assert (outcome.exit_code, outcome.causes(), outcome.stage['unexplained']) == (1, causes, False)


def results_file(folder, changes):
    app_with(folder, changes)
    detect, labels = runpy.run_path(str(folder / 'app.py'))['detect'], json.loads(ANNOTATIONS.read_text())
    rows = []
    for image in labels['images']:
        found = detect(str(IMAGES / image['file_name']))
        for (x1, y1, x2, y2), score, label in zip(*(found[key].tolist() for key in ('boxes', 'scores', 'labels'))):
            category = labels['categories'][label]['id']
            rows.append(dict(image_id=image['id'], category_id=category, bbox=[x1, y1, x2 - x1, y2 - y1], score=score))
    (folder / 'results.json').write_text(json.dumps(rows))
    return folder / 'results.json'


def test_a_results_file_is_judged_and_scored(folder):
    wrong = check(folder, '--results', results_file(folder, {}), inputs=[ANNOTATIONS])
    assert (wrong.exit_code, wrong.causes()) == (1, {'input_channel_order'})
    right = check(folder, '--results', results_file(folder, RGB), '--max-map-drop', '0.02', inputs=[ANNOTATIONS])
    reference, program = right.stage['accuracy'][0]['models']
    assert (right.exit_code, reference['model'], right.stage['max_map_drop']) == (0, 'ONNX', 0.02)
    assert reference['map'] > 0.6 and abs(reference['map'] - program['map']) < 0.02


def test_the_script_runs_alone_and_passes_as_an_application(folder):
    check(folder, '--app', app_with(folder, RGB))
    script = shutil.copy(folder / 'report/infer.py', folder)
    outcome = check(folder, '--app', f'{script}:detect')
    cv2.imwrite(str(folder / 'sliver.png'), np.zeros((4, 2000, 3), np.uint8))
    command = [sys.executable, script, *FEW_IMAGES, folder / 'sliver.png']
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert (outcome.exit_code, outcome.stage['summary']['reference_count']) == (0, len(lines))
    assert {line.split()[1] for line in lines} == set(yolo.CLASSES)
    assert '--score-threshold' in subprocess.run([*command, '--help'], capture_output=True, text=True).stdout


@pytest.mark.parametrize(('resize', 'warns'), [('stretch', False), ('letterbox_center', True)])
def test_a_decoder_of_ones_own_that_undoes_another_resize_is_warned_of(folder, resize, warns):
    (folder / 'decoder.py').write_text(DECODER)
    flags = '--decode', f'{folder / "decoder.py"}:stretched', '--model-input', f'resize={resize}', 'std=255,255,255'
    outcome = check(folder, *flags, '--app', f'{folder / "app.py"}:detect', '--no-explain')
    assert any('off their objects' in notice for notice in outcome.report['notices']) == warns
    assert (outcome.exit_code, outcome.report['assumed']) == (1, '')


@pytest.mark.parametrize(
    ('flags', 'advice'),
    [
        ((), 'Give --rknn'),
        (('--results', 'absent.json', '--fix'), '--fix concerns the RKNN model'),
        (('--results', 'absent.json', '--model-input', 'resize'), 'KEY=VALUE'),
        (('--results', 'absent.json', '--model-input', 'interpolation=cubic'), 'pillow_bicubic'),
        (('--results', 'absent.json', '--max-map-drop', '0.1'), 'needs annotations'),
        (('--results', 'absent.json', '--anchors', '1,2'), 'this model has none'),
    ],
)
def test_bad_input_is_refused_with_advice(folder, flags, advice):
    outcome = check(folder, *flags)
    assert (outcome.exit_code, advice in outcome.report['error']) == (2, True)


def test_a_newer_opset_and_a_wrong_std_are_named_and_repaired(folder):
    model = onnx.load(folder / 'model.onnx')
    model.opset_import[0].version, model.ir_version = 21, 10
    onnx.save(model, folder / 'model.onnx')
    settings = dict(config=dict(FP16['config'], std_values=[[1] * 3]))
    outcome = check(folder, '--fix', rknn=settings)
    repair = outcome.report['repair']
    assert (outcome.report['verdict'], outcome.causes(), outcome.exit_code) == (
        'inconclusive',
        {'opset_unsupported'},
        0,
    )
    assert repair['applied'] == ['opset_unsupported', 'input_mean_std']
    assert onnx.load(repair['model_files'][1]).opset_import[0].version == 19
    assert 'std_values' in {change['key'].removeprefix('config.') for change in repair['changes']}
    assert (folder / 'report/fixed/infer.py').is_file()


def test_check_module_takes_the_same_arguments(folder):
    report = check_module(
        yolo.Detector(),
        FEW_IMAGES,
        task='detection',
        model_input=dict(size=yolo.SIDE),
        rknn=dict(config=dict(target_platform='rk3588')),
        app=app_with(folder, RGB),
        report_dir=folder / 'report',
    )
    assert [(stage.runtime, stage.verdict) for stage in report.stages] == [
        (runtime, 'pass') for runtime in ('onnxruntime', 'rknn-simulator', 'application')
    ]
    assert any('must divide the pixels by 255' in notice for notice in report.notices)
