import numpy as np
import onnx
import pytest
import torch

from tests.codebases.cases import (
    APPS,
    SCORES,
    SEGMENTOR,
    findings,
    metric,
    on_rknn,
    run_script,
    script_check,
    with_step,
)
from tests.zoo import FEW_IMAGES, IMAGES, ZOO, Case, run

pytestmark = pytest.mark.slow

ARGMAX = 'argmax_before_resize'
SLIDE = {'model.test_cfg': dict(mode='slide', crop_size=(64, 130), stride=(40, 50))}
STATIC = {'onnx_config.input_shape': [128, 128], 'onnx_config.dynamic_axes': None}
PSP = dict(_delete_=True, type='PSPHead', in_channels=16, channels=4, num_classes=4, pool_scales=(1, 3, 6))


def test_the_stock_export_is_explained_scored_drawn_and_repaired(tmp_path):
    outcome = SEGMENTOR.deploy(tmp_path / 'out', '--test-dataloader', '--sdk', '--fix', images=[])
    wrapper, _ = stages = outcome.report['stages']
    assert findings(stages) == [('fail', {ARGMAX})] * 2
    assert wrapper['summary']['figures']['share of the pixels that differ'] == pytest.approx(0.0063, abs=1e-4)
    assert wrapper['summary']['by_class']['wedge'] == pytest.approx(0.95, abs=0.002)
    assert metric(wrapper, 'mIoU') == pytest.approx({'PyTorch': 93.39, 'ONNX': 92.77}, abs=0.02)
    assert [step['step'] for step in wrapper['ladder'] if step['differs']] == ['host post-processing']
    assert wrapper['worst_samples'][0]['overlay'] in (outcome.report_dir / 'report.html').read_text(encoding='utf-8')
    assert all(cause['can_fix'] for stage in stages for cause in stage['causes'])
    repair = outcome.report['repair']
    assert (outcome.exit_code, repair['applied']) == (0, [ARGMAX])
    assert 'score for each class' in repair['price']['notes'][0]
    assert all(script_check(checked).startswith('Checked') for checked in (stages, repair['stages']))
    assert run_script(tmp_path / 'out/fixed/infer.py', tmp_path)


@pytest.mark.parametrize(
    ('model', 'deploy', 'in_wrapper', 'in_sdk'),
    [
        (SLIDE, SCORES, {ARGMAX, 'slide_mode_dropped'}, {'slide_mode_dropped'}),
        (
            {'model.data_preprocessor.test_cfg': dict(size_divisor=64)},
            SCORES,
            {ARGMAX, 'padding_not_cropped'},
            {'sdk_padding_dropped'},
        ),
        ({'data_preprocessor.bgr_to_rgb': False}, STATIC, {ARGMAX, 'keep_ratio_dropped'}, {'sdk_normalize'}),
    ],
    ids=['slide', 'padding', 'static'],
)
def test_dropped_settings_are_proven_and_repaired(model, deploy, in_wrapper, in_sdk, tmp_path):
    case = SEGMENTOR.changed(tmp_path, model=model, deploy=deploy)
    outcome = case.deploy(tmp_path / 'out', '--sdk', '--fix', images=FEW_IMAGES)
    shared = in_wrapper if deploy is STATIC else set()
    assert findings(outcome.report['stages']) == [('fail', in_wrapper), ('fail', in_sdk | shared)]
    assert (outcome.exit_code, set(outcome.report['repair']['applied'])) == (0, in_wrapper | in_sdk)


def with_head(folder, head, weights):
    """Return the segmentor with another head."""
    state = torch.load(SEGMENTOR.checkpoint)['state_dict']
    torch.save(dict(state_dict={**state, **weights(state)}), folder / 'model.pth')
    case = SEGMENTOR.changed(folder, model=head)
    return Case(case.deploy_cfg, case.model_cfg, folder / 'model.pth')


def test_a_pyramids_traced_kernels_are_proven_accepted_and_repaired(tmp_path):
    from mmseg.models import PSPHead

    torch.manual_seed(0)
    head = PSPHead(**{key: value for key, value in PSP.items() if key not in ('_delete_', 'type')})
    weights = {f'decode_head.{key}': value for key, value in head.state_dict().items()}
    case = with_head(tmp_path, {'model.decode_head': PSP}, lambda _: weights)
    outcome = case.deploy(tmp_path / 'out', '--fix', images=FEW_IMAGES[:3])
    causes = {ARGMAX, 'adaptive_pool_approximated'}
    assert (findings(outcome.report['stages']), outcome.exit_code) == ([('fail', causes)], 0)
    file = tmp_path / 'out' / 'end2end.onnx'
    assert case.check([file], tmp_path / 'r', '--no-explain', '--accept', *causes, images=FEW_IMAGES[:3]).exit_code == 0


def test_a_head_with_one_channel_is_thresholded_after_the_resize_once_repaired(tmp_path):
    def one_channel(state):
        keys = ('decode_head.conv_seg.weight', 'decode_head.conv_seg.bias')
        return {key: state[key][1:2] - state[key][:1] for key in keys}

    changes = {
        f'model.decode_head.{key}': new for key, new in dict(num_classes=2, out_channels=1, threshold=0.3).items()
    }
    outcome = with_head(tmp_path, changes, one_channel).deploy(
        tmp_path / 'out', '--sdk', '--fix', images=FEW_IMAGES[:3]
    )
    assert (findings(outcome.report['stages']), outcome.exit_code) == ([('fail', {ARGMAX})] * 2, 0)
    assert script_check(outcome.report['repair']['stages']).startswith('Checked')


def test_an_accepted_cause_joins_the_reference_only_where_it_is(scoring_segmentor, tmp_path, monkeypatch):
    case, file = scoring_segmentor
    monkeypatch.setenv('MODEL', str(file))
    flags = ('--sdk', '--app', f'{APPS}:segment')
    plain = case.check([file], tmp_path / 'plain', *flags, images=FEW_IMAGES)
    assert findings(plain.report['stages']) == [('fail', {ARGMAX}), ('pass', set()), ('pass', set())]
    assert (
        case.check([file], tmp_path / 'r', *flags, '--accept', ARGMAX, '--no-explain', images=FEW_IMAGES).exit_code == 0
    )


def test_one_of_two_causes_can_be_accepted(scoring_segmentor, tmp_path):
    case, file = scoring_segmentor
    padded = case.changed(tmp_path, model={'model.data_preprocessor.test_cfg': dict(size_divisor=80)})
    outcome = padded.check([file], tmp_path / 'r', '--accept', ARGMAX, images=FEW_IMAGES[:2])
    assert findings(outcome.report['stages']) == [('fail', {'padding_not_cropped'})]


def test_a_fault_that_wrecks_the_result_is_only_suspected(scoring_segmentor, tmp_path, monkeypatch):
    case, file = scoring_segmentor
    monkeypatch.setenv('MODEL', str(file))
    monkeypatch.setenv('SLIPS', 'unit')
    outcome = case.check([file], tmp_path, '--app', f'{APPS}:segment', images=FEW_IMAGES[:3])
    assert (outcome.causes(), outcome.causes('suspected')) == (set(), {'input_not_normalized'})
    assert outcome.stage['unexplained']


def test_an_application_that_returns_no_map_is_told_the_form(scoring_segmentor, tmp_path, monkeypatch):
    case, file = scoring_segmentor
    monkeypatch.setenv('MODEL', str(file))
    outcome = case.check([file], tmp_path, '--app', f'{APPS}:wrong_form', '--no-explain', images=FEW_IMAGES[:1])
    assert (outcome.stage['verdict'], 'must return a map of labels' in outcome.stage['reason']) == ('fail', True)


def test_other_weights_in_the_file_are_found_beside_a_known_cause(scoring_segmentor, tmp_path):
    case, file = scoring_segmentor
    graph = onnx.load(file)
    bias = next(tensor for tensor in graph.graph.initializer if tensor.name == 'decode_head.conv_seg.bias')
    bias.CopyFrom(onnx.numpy_helper.from_array(np.float32([2, 0, 0, 0]), bias.name))
    onnx.save(graph, tmp_path / 'other.onnx')
    outcome = case.check([tmp_path / 'other.onnx'], tmp_path / 'r', images=FEW_IMAGES[:3])
    assert findings(outcome.report['stages']) == [('fail', {ARGMAX, 'checkpoint_mismatch'})]
    assert 'decode_head.conv_seg' in [cause['where'] for cause in outcome.stage['causes']]
    accept = ('--accept', ARGMAX, 'checkpoint_mismatch')
    assert case.check([tmp_path / 'other.onnx'], tmp_path / 'a', *accept, images=FEW_IMAGES[:3]).exit_code == 0


def test_the_sdks_own_ways_to_resize(scoring_segmentor, tmp_path):
    case, file = scoring_segmentor
    changes = with_step(case, 1, backend='pillow')
    changes['test_pipeline'].insert(2, dict(type='ResizeToMultiple', size_divisor=32))
    outcome = case.changed(tmp_path, model=changes).check([file], tmp_path / 'r', '--sdk', images=FEW_IMAGES[:3])
    assert findings([outcome.stage]) == [('fail', {'sdk_resize_backend', 'sdk_steps_dropped'})]


def test_the_sdk_forgets_align_corners(tmp_path):
    case = SEGMENTOR.changed(tmp_path, model={'model.decode_head.align_corners': True}, deploy=SCORES)
    outcome = case.deploy(tmp_path / 'out', '--sdk', images=FEW_IMAGES[:3])
    assert findings([outcome.stage]) == [('fail', {'sdk_align_corners'})]


def test_a_stored_run_is_judged_again_and_against_another(scoring_segmentor, tmp_path):
    case, file = scoring_segmentor
    assert case.check([file], tmp_path / 'r').exit_code == 1
    assert run('judge', tmp_path / 'r', '--tolerance', 'max_loss=0.1', '--report-dir', tmp_path / 'loose') == 0
    assert run('judge', tmp_path / 'r', '--tolerance', 'min_mask_iou=0.99', '--report-dir', tmp_path / 'tight') == 1
    case.check([file], tmp_path / 'few', '--no-explain', images=FEW_IMAGES)
    assert run('judge', tmp_path / 'r', tmp_path / 'few', '--report-dir', tmp_path / 'both') == 0


def test_a_healthy_int8_build_passes(tmp_path):
    case = SEGMENTOR.changed(tmp_path, deploy={**on_rknn(160, 128, int8=True), **SCORES})
    flags = ('--quant-image-dir', ZOO / 'calibration', '--accept', ARGMAX, 'keep_ratio_dropped')
    outcome = case.deploy(tmp_path / 'out', *flags, images=[IMAGES])
    assert (outcome.exit_code, outcome.stage['precision']) == (0, 'int8')
    assert 0 < outcome.stage['summary']['loss']['value'] < 0.02


def test_a_comparison_of_tensors_says_so_and_warns(tmp_path, capfd):
    stages = {'parity_config.stages': [dict(type='TensorParity', after='torch2onnx')]}
    outcome = SEGMENTOR.changed(tmp_path, model=SLIDE, deploy={**STATIC, **stages}).deploy(tmp_path / 'out', images=[])
    assert 'Only the graph was compared' in ' '.join(capfd.readouterr().out.split())
    warned = [notice.partition(':')[0] for notice in outcome.report['notices']]
    assert warned == ['keep_ratio_dropped', 'slide_mode_dropped']
