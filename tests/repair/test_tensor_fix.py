"""``--fix`` on any model: the files that it hands back pass, on samples that it never saw too."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from examples.similarity import Similarity, pairs
from mmdeploy_parity.api import check_module
from mmdeploy_parity.files import file_digest
from mmdeploy_parity.runners.onnx import OnnxEngine
from tests import tensor_cases as cases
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
    [('similarity_overflow', 'fp16_overflow', 'stages.3.0'), ('fused_head_int8', 'shared_quant_scale', 'Concat')],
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


def test_outputs_of_unlike_range_are_split_and_the_calling_code_joins_them(tmp_path):
    case = TensorCase.write(tmp_path, cases.fused_head, calibration=calibration_pixels())
    code, repair = repaired(case)
    assert (code, repair['applied'], repair['price']['layers_out_of_int8']) == (0, ['shared_quant_scale'], 0)
    (sample,) = images(1, seed=5)
    split = OnnxEngine(Path(repair['model_files'][1]))

    class Runtime:
        def inference(self, inputs, **_):
            return split([np.float32(inputs[0].transpose(0, 3, 1, 2) / 255)])

    application = dict(np=np, onnx_inputs=sample, rknn=Runtime())
    exec(attachment(repair, 'Calling code'), application)
    np.testing.assert_allclose(application['outputs'], OnnxEngine(tmp_path / 'model.onnx')([sample['x']]), rtol=1e-4)


def test_calibration_is_rebuilt(tmp_path):
    case = TensorCase.write(tmp_path, plain, calibration=[pixels / 255 for pixels in calibration_pixels()])
    code, repair = repaired(case)
    assert (code, repair['applied']) == (0, ['calibration_range_mismatch'])
    assert passes_on(images(seed=5), case)


def test_a_sensitive_layer_leaves_int8_and_the_settings_reproduce_that(tmp_path):
    case = TensorCase.write(tmp_path, cases.outlier_channel, calibration=calibration_pixels())
    code, repair = repaired(case)
    assert (code, repair['applied']) == (0, ['quant_sensitive_layer'])
    assert 0 < repair['price']['layers_out_of_int8'] < 6
    assert json.loads(Path(repair['rknn_settings']).read_text())['hybrid']['fp16_tensors']
    assert passes_on(images(seed=5), case)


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
