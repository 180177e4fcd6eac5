"""Builds beyond one fixed shape in fp16 or int8, and gaps that no faulty part is behind."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization
from torch import nn

from examples.similarity import convolution, pictures
from mmdeploy_parity.api import check_module
from mmdeploy_parity.models.onnx import OnnxEngine
from tests import tensor_cases as cases
from tests.tensor_cases import Net, TensorCase, calibration_pixels, chain, each, finding, images, nhwc, op, plain

pytestmark = pytest.mark.slow

SHAPES = [[[1, 3, 32, 48]], [[1, 3, 16, 24]], [[1, 3, 64, 96]]]
FREE_SIZE = dict(dynamic_axes=dict(x={2: 'height', 3: 'width'}))


def dynamic_case(folder, make, **options):
    case = TensorCase.write(folder, make, **options).change(config=dict(dynamic_input=SHAPES))
    cases.export(cases.seeded(make), images()[0], folder / 'model.onnx', **FREE_SIZE)
    return case


def sums_the_picture():
    """The sum passes 65504 only at the largest size."""
    return chain(total=op(lambda x: ((x + 1) * 25).sum((2, 3), keepdim=True) / 100))


def test_every_dynamic_shape_is_run_whatever_the_samples_size(tmp_path):
    outcome = dynamic_case(tmp_path, sums_the_picture).check()
    assert (outcome.exit_code, outcome.stage['summary']['samples']) == (1, 9)
    assert (outcome.causes(), outcome.stage['unexplained']) == ({'fp16_overflow'}, False)


def test_a_dynamic_int8_build_is_explained_and_repaired(tmp_path):
    largest = pictures(6, seed=7, size=(64, 96))
    outcome = dynamic_case(tmp_path, plain, calibration=largest).check('--fix')
    assert (outcome.causes(), outcome.exit_code) == ({'calibration_range_mismatch'}, 0)


def test_the_python_call_runs_every_dynamic_shape_too(tmp_path):
    module = cases.seeded(plain)
    file = cases.export(module, images()[0], tmp_path / 'a.onnx', **FREE_SIZE)
    rknn = dict(config=dict(target_platform='rk3588', dynamic_input=SHAPES))
    report = check_module(module, pictures(2, size=(40, 40)), onnx_file=file, rknn=rknn, report_dir=tmp_path / 'r')
    assert (report.verdict, report.stages[1].summary.samples) == ('pass', 6)


def test_each_place_of_a_batch_gives_its_own_samples_result(tmp_path):
    case = TensorCase.write(tmp_path, plain, calibration=calibration_pixels()).change(build=dict(rknn_batch_size=3))
    outcome = case.check()
    assert (outcome.exit_code, outcome.stage['summary']['samples']) == (0, 3)


def test_a_prequantised_graph_is_int8_and_its_reference_runs_literally(tmp_path):
    class Reader(quantization.CalibrationDataReader):
        rows = iter(images(6, seed=7))

        def get_next(self):
            return next(self.rows, None)

    case, file = TensorCase.write(tmp_path, plain), tmp_path / 'model.onnx'
    quantization.quantize_static(file, file, Reader(), per_channel=True)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    literal = onnxruntime.InferenceSession(str(file), options).run(None, images()[0])
    np.testing.assert_allclose(OnnxEngine(onnx.load(file))(images()[0].values()), literal, atol=1e-5)
    outcome = case.check()
    assert (outcome.exit_code, outcome.stage['precision']) == (0, 'int8')


def test_pixels_that_are_read_as_signed(tmp_path):
    feed = each(lambda x: nhwc(np.rint(x * 255)).astype(np.uint8).view(np.int8))
    outcome = TensorCase.write(tmp_path, plain, feed=feed).check()
    assert (outcome.causes(), outcome.stage['unexplained']) == ({'input_dtype'}, False)


def test_a_channels_last_graph_needs_another_data_format_and_no_transpose(tmp_path):
    def make():
        return Net(lambda net, x: net.inner(x.permute(0, 3, 1, 2)), inner=plain())

    samples = [dict(x=nhwc(sample['x'])) for sample in images()]
    outcome = TensorCase.write(tmp_path, make, samples, feed=dict, std=None).check('--fix')
    assert (outcome.causes(), outcome.exit_code) == ({'input_layout'}, 0)
    assert "data_format='nchw'" in finding(outcome, 'input_layout')['advice']
    assert json.loads((outcome.report_dir / 'fixed/rknn.json').read_text())['inference'] == dict(data_format='nchw')
    assert not any('transpose' in item['text'] for item in outcome.report['repair']['attachments'])


def picks_by(keys):
    def forward(net, x):
        x = net.body(x)
        return net.values(x).gather(1, keys(net.keys(x)).topk(3, 1).indices)

    return lambda: Net(forward, body=cases.body(), keys=convolution(8, 16), values=convolution(8, 16))


def test_near_ties_of_a_selection_are_proven_and_can_be_accepted(tmp_path):
    case = TensorCase.write(tmp_path, picks_by(lambda keys: keys + 20))
    outcome = case.check()
    assert (outcome.causes(), outcome.stage['unexplained']) == ({'selection_ties'}, False)
    assert 'TopK' in finding(outcome, 'selection_ties')['where']
    assert case.check('--accept', 'selection_ties').exit_code == 0


def test_a_selection_among_wrong_values_is_no_tie(tmp_path):
    outcome = TensorCase.write(tmp_path, picks_by(lambda keys: (keys * 1e3).square() / 1e4)).check()
    assert outcome.causes() == {'fp16_overflow'}


def coarse_throughout():
    """Each layer has one large channel, which the next undoes. So each adds a like share of the error."""
    layers = [nn.Conv2d(8, 8, 1, bias=False) for _ in range(30)]
    for layer in layers:
        nn.init.orthogonal_(layer.weight)
    for layer, following in zip(layers, layers[1:]):
        layer.weight.data[0] *= 30
        following.weight.data[:, 0] /= 30
    return chain(deep=nn.Sequential(*(part for layer in layers for part in (layer, nn.LeakyReLU(0.9)))))


def test_int8_error_that_no_few_layers_carry_has_a_name(tmp_path):
    outcome = TensorCase.write(tmp_path, coarse_throughout, calibration=calibration_pixels(20)).check()
    assert (outcome.exit_code, outcome.causes(), outcome.stage['unexplained']) == (1, {'quant_diffuse_error'}, False)


def test_a_crash_names_the_rule_that_the_toolkit_blames_and_the_repair_disables_it(tmp_path):
    case = TensorCase.write(tmp_path, plain)
    model = onnx.load(tmp_path / 'model.onnx')
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([0, 0, 1, 1] * 2), 'pads'))
    model.graph.node.append(onnx.helper.make_node('Pad', [model.graph.output[0].name, 'pads'], ['padded']))
    model.graph.node.append(onnx.helper.make_node('AveragePool', ['padded'], ['pooled'], kernel_shape=[3, 3]))
    model.graph.output[0].name = 'pooled'
    onnx.save(model, tmp_path / 'model.onnx')
    outcome = case.check('--fix')
    assert "disable_rules=['fuse_pad_into_avgpool']" in outcome.stage['error']
    assert (outcome.report['verdict'], outcome.exit_code) == ('inconclusive', 0)
    assert [change['key'] for change in outcome.report['repair']['changes']] == ['config.disable_rules']
