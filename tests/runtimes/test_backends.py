"""The backends other than ONNX Runtime in fp32 and RKNN. Of those that cannot run here, the edges are tested."""

import os
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from mmdeploy.backend.base import get_backend_manager

from mmdeploy_parity.graph.ranges import first_overflow
from mmdeploy_parity.models.onnx import load_graph
from mmdeploy_parity.models.precision import backend_precision
from mmdeploy_parity.runtimes import backends
from mmdeploy_parity.runtimes.backend import returned_files
from mmdeploy_parity.runtimes.tensorrt import TensorRtBackend
from tests.tensor_cases import export, op
from tests.zoo import FEW_IMAGES, Case

SOME_IMAGES = FEW_IMAGES[:3]


@pytest.mark.parametrize(
    ('backend', 'config', 'precision'),
    [
        ('onnxruntime', dict(precision='fp16'), 'fp16'),
        ('ncnn', dict(precision='INT8'), 'int8'),
        ('openvino', dict(mo_options=dict(args={'--data_type': 'FP16'})), 'fp16'),
        ('openvino', dict(mo_options=dict(flags=['--compress_to_fp16'])), 'fp16'),
        ('openvino', dict(mo_options=dict(args={'--compress_to_fp16': False})), 'fp32'),
        ('tvm', dict(model_inputs=[dict(qconfig=dict(calibrate_mode='kl_divergence'))]), 'int8'),
        ('tvm', dict(model_inputs=[dict(use_vm=True)]), 'fp32'),
        ('vacc', dict(model_inputs=[dict(shape={})]), 'fp16'),
        ('vacc', dict(model_inputs=[dict(qconfig=dict(dtype='int8'))]), 'int8'),
        ('coreml', dict(convert_to='mlprogram', model_inputs=[dict(compute_precision='FLOAT16')]), 'fp16'),
        ('coreml', dict(convert_to='mlprogram'), 'fp32'),
        ('tensorrt', dict(common_config=dict(fp16_mode=False), model_inputs=[dict(fp16_mode=True)]), 'fp16'),
        ('tensorrt', dict(common_config=dict(fp16_mode=True, int8_mode=True)), 'int8'),
        ('rknn', dict(common_config=dict(quantized_dtype='w16a16i_dfp')), 'fp16'),
        ('rknn', dict(common_config=dict(quantized_dtype='w8a16')), 'int8'),
    ],
)
def test_precision_is_read_as_the_backend_reads_it(backend, config, precision):
    assert backend_precision(backend, config) == precision


def test_tvms_missing_second_file_is_left_out(tmp_path):
    assert returned_files([str(tmp_path / 'model.so'), None]) == [tmp_path / 'model.so']


@pytest.mark.parametrize(
    ('function', 'place'),
    [
        (lambda x: (x * 400) ** 2 / 1024, '(Pow)'),
        (lambda x: (x + (x > 2) * -1e9).softmax(1), None),
        (lambda x: x[:0] * 2, None),
    ],
    ids=['overflow', 'mask', 'empty'],
)
def test_the_range_scan(function, place, tmp_path):
    sample = np.float32([[1, 3]])
    found = first_overflow(load_graph(export(op(function), dict(x=sample), tmp_path / 'model.onnx')), [[sample]])
    assert (found and found.split()[-1]) == place


@pytest.mark.slow
def test_an_overflow_that_the_cpu_hides_keeps_onnx_runtime_fp16_from_a_pass(tmp_path):
    case = Case.of('retinanet').changed(tmp_path, deploy={'backend_config.precision': 'fp16'})
    weights = torch.load(case.checkpoint)['state_dict']
    for key in ('weight', 'bias'):
        weights[f'bbox_head.cls_convs.0.conv.{key}'][0] *= 4e4
    following = next(key for key in ('bbox_head.cls_convs.1.conv', 'bbox_head.retina_cls') if f'{key}.bias' in weights)
    weights[f'{following}.weight'][:, 0] = 0
    case.checkpoint = tmp_path / 'huge.pth'
    torch.save(weights, case.checkpoint)
    stage = case.deploy(tmp_path / 'out', '--accept', 'clip_to_padded', '--no-explain', images=SOME_IMAGES).stage
    assert (stage['precision'], stage['verdict'] != 'pass') == ('fp16', True)
    assert any('cls_convs.0' in limit['reason'] and '65504' in limit['reason'] for limit in stage['limits'])


def openvino_case(folder, monkeypatch, **more):
    monkeypatch.setenv('PATH', f'{Path(sys.executable).parent}{os.pathsep}{os.environ["PATH"]}')
    backend = dict(type='openvino', model_inputs=[dict(opt_shapes=dict(input=[1, 3, 192, 192]))], **more)
    return Case.of('yolox').changed(folder, deploy={'backend_config': backend})


@pytest.mark.slow
def test_openvino_passes_in_fp16(tmp_path, monkeypatch):
    case = openvino_case(tmp_path, monkeypatch, mo_options=dict(flags=['--compress_to_fp16']))
    outcome = case.deploy(tmp_path / 'out', images=FEW_IMAGES)
    assert (outcome.exit_code, outcome.stage['runtime'], outcome.stage['precision']) == (0, 'openvino', 'fp16')
    assert outcome.stage['summary']['max_score_delta'] > 1e-5


@pytest.mark.slow
def test_openvinos_own_message_is_shown(tmp_path, monkeypatch):
    case = openvino_case(tmp_path, monkeypatch, mo_options=dict(flags=['--no_such_option']))
    outcome = case.deploy(tmp_path / 'out', images=SOME_IMAGES)
    assert outcome.exit_code == 3
    assert 'unrecognized arguments: --no_such_option' in (outcome.stage['error'] or '')


NCNN = {
    'backend_config.type': 'ncnn',
    'codebase_config.model_type': 'ncnn_end2end',
    'onnx_config.output_names': ['detection_output'],
    'onnx_config.input_shape': [192, 192],
    'onnx_config.dynamic_axes': None,
}


def test_ncnn_without_its_converter_is_refused_before_the_export(tmp_path, monkeypatch):
    monkeypatch.setattr(get_backend_manager('ncnn'), 'is_available', lambda: True)
    outcome = Case.of('yolox').changed(tmp_path, deploy=NCNN).deploy(tmp_path / 'out')
    assert (outcome.exit_code, 'mmdeploy_onnx2ncnn' in outcome.report['error']) == (2, True)


@pytest.mark.slow
def test_ncnns_one_output_may_be_empty_and_is_searched(tmp_path, monkeypatch):
    """ncnn's converter cannot be installed, so a stand-in gives what its wrapper does: one list, or None."""
    answers = [None, torch.tensor([[[1, 0.9, 0.1, 0.1, 0.5, 0.5]]])]

    def wrapper(inputs):
        return dict(detection_output=answers[int(inputs['input'].sum()) % 2])

    monkeypatch.setattr(get_backend_manager('ncnn'), 'build_wrapper', lambda *_: wrapper)
    (tmp_path / 'end2end.param').write_text('7767517')
    case = Case.of('yolox').changed(tmp_path, deploy=NCNN)
    stage = case.check([tmp_path / 'end2end.param'], tmp_path / 'report', images=FEW_IMAGES).stage
    assert (stage['verdict'], stage['error'], 0 < stage['summary']['converted_count'] < 6) == ('fail', None, True)
    assert not any('stopped early' in note for note in stage['notes'])
    assert any('random numbers' in note for note in stage['notes'])


@pytest.mark.slow
def test_tensorrts_way_builds_in_a_child_and_allows_for_tf32(tmp_path, monkeypatch):
    """There is no GPU, so ONNX Runtime's manager stands in for TensorRT's."""
    monkeypatch.setitem(backends.BACKENDS, 'onnxruntime', TensorRtBackend)
    monkeypatch.setattr(get_backend_manager('onnxruntime'), 'to_backend', None)  # In this process alone.
    stages = [dict(type='DetectionParity', after='to_backend')]
    case = Case.of('yolox').changed(tmp_path, deploy={'parity_config': dict(stages=stages)})
    stage = case.deploy(tmp_path / 'out', images=SOME_IMAGES).stage
    assert (stage['verdict'], stage['precision'], stage['tolerance']['max_score_delta']) == ('pass', 'fp32', 0.01)
    assert any('TF32' in sentence for sentence in stage['not_checked'])


@pytest.mark.parametrize(
    ('device', 'capability', 'override', 'rounding'),
    [
        ('cpu', (8, 6), '', 'fp32'),
        ('cuda', (7, 5), '', 'fp32'),
        ('cuda:0', (8, 6), '', 'fp16'),
        ('cuda', (8, 6), '0', 'fp32'),
    ],
)
def test_torchscript_allows_for_tf32_where_a_gpu_uses_it(device, capability, override, rounding, monkeypatch):
    """There is no GPU, so only its answer about itself is made up."""
    monkeypatch.setattr(torch.cuda, 'get_device_capability', lambda _: capability)
    monkeypatch.setenv('NVIDIA_TF32_OVERRIDE', override)
    deployment = SimpleNamespace(backend='torchscript', backend_precision='fp32', device=device)
    model = backends.backend_type('torchscript')(deployment, None, None, None).model_of([Path('end2end.pt')], None)
    assert (model.rounding, 'TF32' in ' '.join(model.not_checked())) == (rounding, rounding == 'fp16')


def test_a_core_ml_package_is_a_folder(tmp_path):
    (tmp_path / 'end2end.mlpackage').mkdir()
    case = Case.of('yolox').changed(tmp_path, deploy={'backend_config.type': 'coreml'})
    outcome = case.check([tmp_path / 'end2end.mlpackage'], tmp_path / 'report', images=SOME_IMAGES)
    assert (outcome.exit_code, outcome.stage['error'].startswith('coreml cannot load')) == (3, True)
