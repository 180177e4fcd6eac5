"""``check_module`` on files that ONNX Runtime has quantised."""

import copy
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import torch
from onnxruntime.quantization import QuantFormat, QuantType, quantize_static
from torch import nn

from mmdeploy_parity.api import check_module


def pictures(count, seed):
    """Red and bright, with a tint of each one's own."""
    generator = torch.Generator().manual_seed(seed)
    tints = torch.rand(count, 3, 1, 1, generator=generator) * torch.tensor([1.6, 0.6, 0.1]).view(3, 1, 1)
    return list((tints + 0.4 * torch.rand(count, 3, 12, 12, generator=generator)).split(1))


SAMPLES, CALIBRATION = pictures(40, 0), pictures(30, 1)


def network():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 1)).eval()
    module[0].weight.data[:, 0] = module[0].weight.data[:, 0].abs() * 2
    return module


def check(folder, calibration, module=None, quantising=None, **options):
    torch.onnx.export(network(), SAMPLES[0], folder / 'float.onnx', opset_version=13, input_names=['x'])
    feeds = ({'x': sample.numpy()} for sample in calibration)
    settings = dict(dict(activation_type=QuantType.QUInt8, weight_type=QuantType.QUInt8), **quantising or {})
    quantize_static(
        folder / 'float.onnx', folder / 'int8.onnx', SimpleNamespace(get_next=lambda: next(feeds, None)), **settings
    )
    return check_module(
        module or network(), SAMPLES, onnx_file=folder / 'int8.onnx', report_dir=folder / 'r', **options
    )


def causes(report):
    return [(cause.id, cause.status) for cause in report.stages[0].causes]


FAULTS = {
    'calibration_range_mismatch': [sample * 255 for sample in CALIBRATION],
    'calibration_channel_order': [sample.flip(1) for sample in CALIBRATION],
    'calibration_too_small': [torch.cat([sample[..., :1], 0.3 * sample[..., 1:]], 3) for sample in CALIBRATION[:1]],
}


def test_a_well_calibrated_file_passes(tmp_path):
    assert check(tmp_path, CALIBRATION).verdict == 'pass'


@pytest.mark.parametrize('cause', FAULTS)
def test_a_fault_of_calibration_is_proven_and_repaired(cause, tmp_path):
    report = check(tmp_path, FAULTS[cause], fix=True)
    assert (causes(report), report.stages[0].unexplained) == ([(cause, 'proven')], False)
    assert (report.exit_code, report.repair.applied, len(report.repair.stages[0].left_out)) == (0, [cause], 20)
    x = pictures(1, 2)[0]
    found = onnxruntime.InferenceSession(report.repair.model_files[0]).run(None, {'x': x.numpy()})[0]
    np.testing.assert_allclose(found, network()(x).detach(), atol=0.03)


@pytest.mark.parametrize(
    'quantising',
    [
        dict(quant_format=QuantFormat.QOperator),
        dict(per_channel=True, activation_type=QuantType.QInt8, weight_type=QuantType.QInt8),
        dict(op_types_to_quantize=['Conv']),
    ],
    ids=['QOperator', 'per channel', 'some operators'],
)
def test_other_settings_of_the_quantiser(quantising, tmp_path):
    report = check(tmp_path, [sample / 20 for sample in CALIBRATION], quantising=quantising)
    assert causes(report) == [('calibration_range_mismatch', 'proven')]


def test_other_weights_are_not_blamed_on_calibration(tmp_path):
    module = copy.deepcopy(network())
    module[2].weight.data *= 3
    report = check(tmp_path, CALIBRATION, module)
    assert (report.verdict, causes(report)) == ('fail', [])
    assert any('weights' in note for note in report.stages[0].notes)
