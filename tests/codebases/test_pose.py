import json
import subprocess
import sys

import onnx
import pytest
import torch
from mmengine import Config

from mmdeploy_parity.models.reference import ReferenceModel
from tests.cli.test_launcher import free_port
from tests.codebases.cases import (
    APPS,
    FLIP,
    HEATMAP,
    KEYPOINTS,
    SIMCC,
    findings,
    metric,
    on_rknn,
    run_script,
    script_check,
    with_codec,
    with_step,
)
from tests.zoo import EXPORT_IMAGE, FEW_IMAGES, ZOO, Case, Outcome

pytestmark = pytest.mark.slow

CROP = ('sdk_crop', 'sdk_peak_not_refined')


def test_a_plain_model_agrees_in_the_wrapper_and_is_cropped_otherwise_by_the_sdk(heatmap_file, tmp_path):
    outcome = HEATMAP.check([heatmap_file], tmp_path / 'boxes', '--sdk', '--test-dataloader', images=[])
    wrapper, sdk = stages = outcome.report['stages']
    assert findings(stages) == [('pass', set()), ('fail', set(CROP))]
    assert (wrapper['summary']['samples'], wrapper['summary']['results']) == (36, 144)
    assert sdk['summary']['figures']['largest distance in px'] == pytest.approx(7.43, abs=0.01)
    assert list(metric(sdk, 'coco/AP').values()) == pytest.approx([0.129, 0.129, 0.123], abs=0.001)
    assert not any(cause['can_fix'] for cause in sdk['causes'])
    assert len(sdk['worst_samples'][0]['points']) == 4
    assert (
        HEATMAP.check([heatmap_file], tmp_path / 'whole', '--sdk', '--accept', *CROP, images=FEW_IMAGES).exit_code == 0
    )


@pytest.mark.parametrize('case', [HEATMAP, pytest.param(SIMCC, marks=pytest.mark.thorough)], ids=['heatmap', 'simcc'])
def test_a_dropped_flip_test_is_proven_and_put_into_the_graph(case, tmp_path):
    flags = ('--sdk', '--fix', '--accept', *CROP)
    outcome = case.changed(tmp_path, model=FLIP).deploy(tmp_path / 'out', *flags, images=KEYPOINTS)
    assert findings(outcome.report['stages']) == [('fail', {'flip_test_dropped'})] * 2
    repair = outcome.report['repair']
    assert (outcome.exit_code, repair['price']['notes']) == (0, ['The network runs twice.'])
    before, after = (metric(stages[0], 'coco/AP') for stages in (outcome.report['stages'], repair['stages']))
    assert before['ONNX'] < before['PyTorch'] == pytest.approx(after['ONNX'])
    assert script_check(repair['stages']).startswith('Checked')
    assert run_script(tmp_path / 'out/fixed/infer.py', tmp_path)


@pytest.mark.parametrize(
    ('changes', 'cause'),
    [
        (with_codec(unbiased=True, blur_kernel_size=5), 'sdk_dark_dropped'),
        (with_step(HEATMAP, 1, padding=1.0), 'sdk_box_padding'),
    ],
    ids=['dark', 'padding'],
)
def test_settings_that_the_sdk_loses_are_written_into_its_pipeline(changes, cause, tmp_path):
    flags = ('--sdk', '--fix', '--accept', *CROP)
    outcome = HEATMAP.changed(tmp_path, model=changes).deploy(tmp_path / 'out', *flags, images=KEYPOINTS)
    assert findings(outcome.report['stages']) == [('pass', set()), ('fail', {cause})]
    assert (outcome.exit_code, outcome.report['repair']['applied']) == (0, [cause])


def test_udp_in_the_sdk_is_proven_and_can_be_accepted(tmp_path):
    changes = {**with_step(HEATMAP, 2, use_udp=True), **with_codec(type='UDPHeatmap', blur_kernel_size=5)}
    case = HEATMAP.changed(tmp_path, model=changes)
    causes = {'sdk_udp', 'sdk_crop', 'sdk_udp_refinement', 'sdk_blur_kernel'}
    outcome = case.deploy(tmp_path / 'out', '--sdk', images=KEYPOINTS)
    assert findings(outcome.report['stages']) == [('pass', set()), ('fail', causes)]
    flags = '--sdk', '--max-accepted-loss', 1, '--accept', *causes
    assert case.check([tmp_path / 'out'], tmp_path / 'r', *flags, images=KEYPOINTS).exit_code == 0


def test_peaks_that_rounding_decides_are_no_fault(heatmap_file, tmp_path):
    """Both models' heatmaps are 1 up to a few millionths, and those have opposite signs."""
    state, graph = torch.load(HEATMAP.checkpoint)['state_dict'], onnx.load(heatmap_file)
    state['head.final_layer.weight'] *= 3e-6
    state['head.final_layer.bias'].fill_(1)
    torch.save(state, tmp_path / 'flat.pth')
    for tensor in graph.graph.initializer:
        if tensor.name.startswith('head.final_layer'):
            values = state[tensor.name].numpy()
            tensor.CopyFrom(onnx.numpy_helper.from_array(-values if values.ndim > 1 else values, tensor.name))
    onnx.save(graph, tmp_path / 'flat.onnx')
    case = Case(*HEATMAP.arguments[:2], tmp_path / 'flat.pth')
    outcome = case.check([tmp_path / 'flat.onnx'], tmp_path / 'r', images=FEW_IMAGES[:2])
    assert (outcome.exit_code, outcome.stage['notes'][0][:22]) == (0, 'Peaks tie in 2 objects')


def test_dropped_keypoint_indices_are_put_into_the_graph(tmp_path):
    case = SIMCC.changed(tmp_path, model={'model.test_cfg.output_keypoint_indices': [2, 0]})
    outcome = case.deploy(tmp_path / 'out', '--fix', images=FEW_IMAGES[:2])
    assert (findings(outcome.report['stages']), outcome.exit_code) == ([('fail', {'keypoint_indices_dropped'})], 0)


def test_an_application_gets_each_box_and_its_faults_are_proven(heatmap_file, tmp_path, monkeypatch):
    monkeypatch.setenv('MODEL', str(heatmap_file))
    monkeypatch.setenv('SLIPS', 'tight')
    flags = ('--app', f'{APPS}:estimate_pose', '--subset', 4)
    outcome = HEATMAP.check([heatmap_file], tmp_path, *flags, images=[ZOO / 'annotations.json'])
    assert findings(outcome.report['stages']) == [('pass', set()), ('fail', {'app_padding', 'app_rounding'})]


def test_a_subset_does_not_count_the_other_images_as_missed(heatmap_file, tmp_path):
    outcome = HEATMAP.check([heatmap_file], tmp_path, '--subset', 4, images=KEYPOINTS)
    assert outcome.stage['summary']['samples'] < 12
    assert metric(outcome.stage, 'coco/AP .5')['PyTorch'] > 0.6


def test_the_cache_tells_boxes_and_flip_tests_apart(heatmap_file, tmp_path, monkeypatch):
    monkeypatch.setenv('MMDEPLOY_PARITY_CACHE', str(tmp_path / 'cache'))
    content = json.loads(KEYPOINTS[0].read_bytes())
    content['annotations'][0]['bbox'][0] += 3
    (tmp_path / 'moved.json').write_text(json.dumps(content))

    calls, stock = [], ReferenceModel.run
    monkeypatch.setattr(ReferenceModel, 'run', lambda *arguments: calls.append(0) or stock(*arguments))

    def computed(case, file):
        calls.clear()
        case.check([heatmap_file], tmp_path / 'r', '--no-explain', '--image-root', ZOO / 'images', images=[file])
        return len(calls)

    flipping = HEATMAP.changed(tmp_path, model=FLIP)
    runs = [(HEATMAP, KEYPOINTS[0]), (HEATMAP, tmp_path / 'moved.json'), (flipping, KEYPOINTS[0])]
    assert [computed(*arguments) for arguments in runs] == [36, 1, 36]


def test_the_flip_test_reaches_rknn(tmp_path):
    case = HEATMAP.changed(tmp_path, model=FLIP, deploy=on_rknn(48, 64, int8=False))
    outcome = case.deploy(tmp_path / 'out', '--fix', images=KEYPOINTS)
    assert findings(outcome.report['stages']) == [('fail', {'flip_test_dropped'})] * 2
    assert (outcome.exit_code, outcome.report['repair']['stages'][-1]['runtime']) == (0, 'rknn-simulator')


def test_a_direct_call_is_judged_by_the_config_as_it_was_given(tmp_path):
    from mmdeploy.apis import torch2onnx

    import mmdeploy_parity.hooks  # noqa: F401

    case = HEATMAP.changed(tmp_path, model=FLIP, deploy={'parity_config.images': str(FEW_IMAGES[0])})
    deploy_cfg, model_cfg = map(Config.fromfile, case.arguments[:2])
    torch2onnx(
        str(EXPORT_IMAGE), str(tmp_path / 'out'), 'end2end.onnx', deploy_cfg, model_cfg, str(case.checkpoint), 'cpu'
    )
    assert Outcome(None, tmp_path / 'out_parity').causes() == {'flip_test_dropped'}


@pytest.mark.thorough
def test_two_ranks_give_the_report_of_one(heatmap_file, tmp_path):
    case = HEATMAP.changed(tmp_path, model=FLIP)
    alone = case.check([heatmap_file], tmp_path / 'alone', images=KEYPOINTS)
    torchrun = ['-m', 'torch.distributed.run', '--nproc-per-node=2', f'--master-port={free_port()}']
    flags = ['--test-img', *KEYPOINTS, '--report-dir', tmp_path / 'two', '--launcher', 'pytorch', '--no-cache']
    command = ['-m', 'mmdeploy_parity', 'check', *case.arguments, '--model', heatmap_file, *flags]
    two = Outcome(subprocess.run([sys.executable, *torchrun, *command], timeout=300).returncode, tmp_path / 'two')
    keys = ('verdict', 'summary', 'causes', 'metrics', 'worst_samples')
    assert [two.stage[key] for key in keys] == [alone.stage[key] for key in keys]
