"""An opset that is lowered, and what a bundle says of its outputs."""

import json

import numpy as np
import pytest
from onnx import TensorProto, helper

from mmdeploy_parity.models.onnx import OnnxEngine
from mmdeploy_parity.runtimes.rknn.opset import with_opset
from mmdeploy_parity.runtimes.rknn.toolkit.settings import read_build
from mmdeploy_parity.runtimes.rknn.toolkit.simulator import Simulator
from tests.tensor_cases import TensorCase, calibration_pixels, plain


def test_operators_that_have_changed_since_opset_19_give_the_same_under_it():
    nodes = [helper.make_node('Gelu', ['x'], ['g']), helper.make_node('GridSample', ['g', 'x'], ['y'], mode='linear')]
    ends = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 3, 4, 2])] for name in 'x')
    graph = helper.make_graph(nodes, '', *ends, [helper.make_tensor_value_info('y', TensorProto.FLOAT, None)])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid('', 20)])
    inputs = [np.random.default_rng(0).uniform(-1, 1, (1, 3, 4, 2)).astype(np.float32)]
    np.testing.assert_allclose(OnnxEngine(with_opset(model, 19))(inputs), OnnxEngine(model)(inputs), atol=1e-6)


@pytest.mark.slow
def test_the_manifests_scale_and_zero_point_are_the_steps_of_the_simulators_outputs(tmp_path, worker):
    case = TensorCase.write(tmp_path, plain, calibration=calibration_pixels())
    case.check('--no-explain', '--bundle', tmp_path / 'bundle')
    (listed,) = json.loads((tmp_path / 'bundle/manifest.json').read_text())['output_attributes']
    simulator = Simulator(worker, read_build(tmp_path / 'rknn.json', tmp_path / 'model.onnx'))
    noise = np.random.default_rng(0).choice([-2000, 2000], calibration_pixels()[0].shape).astype(np.float32)
    (output,) = simulator([noise])
    stored = output / listed['scale'] + listed['zero_point']
    assert (listed['type'], listed['shape']) == ('INT8', list(output.shape))
    np.testing.assert_allclose(stored, np.rint(stored), atol=1e-3)
    assert round(stored.max()) == 127  # Such noise drives it to the end of its range.
