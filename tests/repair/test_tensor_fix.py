"""``--fix`` on any model: the files that it hands back pass, on samples that it never saw too."""

import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from examples.similarity import Similarity, pairs
from mmdeploy_parity.api import check_module
from mmdeploy_parity.files import file_digest
from mmdeploy_parity.models.onnx import OnnxEngine
from tests import tensor_cases as cases
from tests import uneven
from tests.repair.graph.models import relative_l2
from tests.tensor_cases import TensorCase, calibration_pixels, each, images, nhwc, plain
from tests.zoo import ZOO

pytestmark = pytest.mark.slow


def repaired(case, *flags):
    before = {file: file_digest(file) for file in case.folder.iterdir()}
    outcome = case.check('--fix', *flags)
    assert {file: file_digest(file) for file in before} == before
    assert outcome.report['verdict'] == 'fail'
    return outcome.exit_code, outcome.report['repair']


def passes_on(samples, case):
    """Check the repaired files as a model of their own."""
    fixed = TensorCase(case.folder / 'report' / 'fixed')
    for number, sample in enumerate(samples):
        np.savez(fixed.folder / f'input_{number}.npz', **sample)
    return fixed.check().exit_code == 0


def attachment(repair, title):
    return next(item['text'] for item in repair['attachments'] if item['title'] == title)


@pytest.mark.parametrize(
    ('name', 'cause', 'place'),
    [
        pytest.param('similarity_overflow', 'fp16_overflow', 'stages.3.0', marks=pytest.mark.thorough),
        ('fused_head_int8', 'shared_quant_scale', 'Concat'),
    ],
)
def test_the_zoos_cases_are_explained_and_repaired(name, cause, place, tmp_path):
    outcome = TensorCase(shutil.copytree(ZOO / 'tensors' / name, tmp_path / name)).check('--fix')
    assert (outcome.causes(), outcome.stage['unexplained']) == ({cause}, False)
    assert place in cases.finding(outcome, cause)['where']
    assert (outcome.exit_code, outcome.report['repair']['applied']) == (0, [cause])


def test_an_overflow_is_edited_away_and_the_call_corrected(tmp_path):
    case = TensorCase.write(tmp_path, lambda: Similarity(12), pairs(3), feed=each(nhwc))
    code, repair = repaired(case)
    assert (code, repair['applied'], repair['remaining']) == (0, ['input_normalized_twice', 'fp16_overflow'], [])
    assert (repair['stages'][0]['summary']['samples'], len(repair['stages'][0]['left_out'])) == (1, 2)
    assert '* 255' in attachment(repair, 'Calling code')
    unseen = pairs(6)[3:]
    assert passes_on(unseen, case)
    ours, theirs = (OnnxEngine(Path(file)) for file in (tmp_path / 'model.onnx', repair['model_files'][1]))
    np.testing.assert_allclose(theirs(unseen[0].values()), ours(unseen[0].values()), rtol=1e-4)


def test_a_repair_fitted_to_the_only_sample_is_inconclusive(tmp_path):
    code, repair = repaired(TensorCase.write(tmp_path, lambda: Similarity(12), pairs(1)))
    assert (code, repair['applied']) == (3, [])


def test_a_fault_of_the_call_needs_no_second_sample(tmp_path):
    code, repair = repaired(TensorCase.write(tmp_path, plain, images(1), feed=each(lambda x: nhwc(x[:, ::-1] * 255))))
    assert (code, repair['applied'], repair['changes']) == (0, ['input_channel_order'], [])


def builds(repair):
    return {build['name']: build for build in repair['builds']}


def rebuilt_outputs(script, sample):
    """Run convert.py's model in the plain simulator, in a process that cannot import this package."""
    folder = Path(script).parent
    np.save(folder / 'pixels.npy', nhwc(sample['x'] * 255))
    program = (
        "import runpy, sys, numpy as np; sys.modules['mmdeploy_parity'] = None;"
        "rknn = runpy.run_path(sys.argv[1])['build'](); rknn.init_runtime();"
        "np.savez('outputs.npz', *rknn.inference([np.load('pixels.npy')]))"
    )
    subprocess.run([sys.executable, '-c', program, script], cwd=folder, check=True)
    with np.load(folder / 'outputs.npz') as arrays:
        return list(arrays.values())


def test_boxes_and_scores_keep_their_output_and_the_cut_is_offered_beside_it(tmp_path):
    code, repair = repaired(TensorCase.write(tmp_path, cases.fused_head, calibration=calibration_pixels()))
    assert (code, repair['applied'], repair['stages'][0]['left_out']) == (0, ['shared_quant_scale'], [])
    tail, cut, fp16 = map(builds(repair).get, ['int8, tail in fp16', 'int8, cut at the heads', 'fp16'])
    assert [(build['chosen'], build['same_outputs']) for build in (tail, cut, fp16)] == [(1, 1), (0, 0), (0, 1)]
    assert (tail['fp16_share'], cut['verdict'], 0 < cut['traffic_bytes'] < fp16['traffic_bytes']) == (0, 'pass', True)
    (sample,), folder = images(1, seed=5), Path(cut['folder'])
    (joined,) = runpy.run_path(folder / 'decode.py')['original_outputs'](rebuilt_outputs(folder / 'convert.py', sample))
    (expected,) = OnnxEngine(tmp_path / 'model.onnx')([sample['x']])
    assert relative_l2(expected[..., 4:], joined[..., 4:]) < 0.05


def test_a_chip_without_fp16_gets_the_cut_and_can_start_again_from_it(tmp_path):
    case = TensorCase.write(tmp_path, cases.fused_head, calibration=calibration_pixels(), chip='rv1106')
    code, repair = repaired(case)
    assert (code, builds(repair)['int8, cut at the heads']['chosen'], 'fp16' in builds(repair)) == (0, True, False)
    assert 'original_outputs(outputs)' in attachment(repair, 'Calling code')
    assert passes_on(images(seed=5), case)
    (output,) = json.loads((tmp_path / 'report/fixed/report/report.json').read_text())['stages'][0]['summary'][
        'outputs'
    ]
    assert output['name'] == OnnxEngine(tmp_path / 'model.onnx').output_names[0]


def test_calibration_is_rebuilt(tmp_path):
    case = TensorCase.write(tmp_path, plain, calibration=[pixels / 255 for pixels in calibration_pixels()])
    code, repair = repaired(case)
    assert (code, repair['applied']) == (0, ['calibration_range_mismatch'])
    assert passes_on(images(seed=5), case)


def test_uneven_channels_are_repaired_within_int8_and_the_script_reproduces_that(tmp_path):
    case = TensorCase.write(tmp_path / "it's", uneven.with_focus, calibration=calibration_pixels(20))
    code, repair = repaired(case)
    assert (code, repair['applied'], repair['stages'][0]['left_out']) == (0, ['quant_sensitive_layer'], [])
    assert (builds(repair)['int8']['chosen'], repair['price']['layers_out_of_int8']) == (True, 0)
    assert 'Folded the Focus' in attachment(repair, 'Changes')
    assert json.loads(Path(repair['rknn_settings']).read_text())['hybrid']['tensor_ranges']
    (sample,) = images(1, seed=5)
    (expected,) = OnnxEngine(case.folder / 'model.onnx')([sample['x']])
    assert relative_l2(expected, rebuilt_outputs(repair['convert_script'], sample)[0]) < 0.05


def test_a_graph_that_cannot_be_emulated_is_searched_by_builds(tmp_path):
    def model():
        wide = [uneven.conv(4, 32, 3), uneven.conv(32, 32, 3), uneven.conv(32, 4, 3)]
        return torch.nn.Sequential(cases.outlier_channel(), cases.op(lambda x: x.flip(3)), *wide)

    case = TensorCase.write(tmp_path, model, calibration=calibration_pixels(20))
    code, repair = repaired(case)
    assert (code, repair['applied'], 'could not be emulated' in repair['choice']) == (
        0,
        ['quant_sensitive_layer'],
        True,
    )
    assert json.loads(Path(repair['rknn_settings']).read_text())['hybrid']['fp16_tensors']


def test_a_pool_that_the_toolkit_miscomputes_is_named_and_replaced(tmp_path):
    outcome = TensorCase.write(tmp_path, uneven.spp).check('--fix')
    assert 'MaxPool' in cases.finding(outcome, 'operator_mismatch')['where']
    assert any('13x13 MaxPool on a 10x10 map' in note for note in outcome.stage['notes'])
    repair = outcome.report['repair']
    assert (outcome.exit_code, repair['applied'], repair['stages'][0]['left_out']) == (0, ['operator_mismatch'], [])


def test_a_faulty_operator_remains_while_the_call_is_repaired(tmp_path):
    code, repair = repaired(TensorCase.write(tmp_path, cases.miscounted_pool, feed=each(nhwc)))
    assert (code, repair['applied'], repair['remaining']) == (1, ['input_normalized_twice'], ['operator_mismatch'])


def test_a_budget_of_no_builds_hands_back_nothing(tmp_path):
    code, repair = repaired(TensorCase.write(tmp_path, lambda: Similarity(12), pairs(2)), '--fix-builds', '0')
    assert (code, repair['remaining'], repair['model_files']) == (1, ['fp16_overflow'], [])


def test_the_python_call_exports_again_and_then_repairs_the_build(tmp_path):
    module, samples = cases.seeded(lambda: Similarity(12)), pairs(3)
    file = cases.export(module, samples[0], tmp_path / 'stale.onnx', output_names=['distance'])
    with torch.no_grad():
        module.stage1[0].weight[0] *= -1
    rknn = dict(config=dict(target_platform='rk3588'))
    repair = check_module(module, samples, onnx_file=file, rknn=rknn, fix=True, report_dir=tmp_path / 'report').repair
    assert (repair.verdict, repair.applied) == ('pass', ['checkpoint_mismatch', 'fp16_overflow'])
    assert OnnxEngine(Path(repair.model_files[1])).output_names == ['distance']
