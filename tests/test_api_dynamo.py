"""``check_module`` on a file from the dynamo exporter, whose nodes have no module in their names."""

import onnx
import pytest
import torch
from torch import nn

from mmdeploy_parity.api import check_module
from mmdeploy_parity.graph.names import node_module
from tests.dynamo.net import FILE, net

SAMPLES = list(torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0)).split(1))

CHANGES = {
    'a folded weight': (lambda module: module[1].conv.weight.data.mul_(1.2), 'checkpoint_mismatch', '1.conv'),
    'a folded norm': (lambda module: module[0].norm.running_var.mul_(2), 'checkpoint_mismatch', '0.conv'),
    'a module called twice': (
        lambda module: setattr(module[1].act, 'negative_slope', 0.4),
        'operator_mismatch',
        '1.act',
    ),
    'a resize': (lambda module: setattr(module[2], 'align_corners', True), 'operator_mismatch', '2'),
    'a further module': (lambda module: module.append(nn.Sigmoid()), 'module_missing', '3'),
}


def test_the_file_passes(tmp_path):
    assert check_module(net(), SAMPLES, onnx_file=FILE, report_dir=tmp_path).verdict == 'pass'


@pytest.mark.parametrize('name', CHANGES)
def test_a_cause_is_proven_at_its_module_and_repaired(name, tmp_path):
    (change, cause, where), module = CHANGES[name], net()
    change(module)
    report = check_module(module, SAMPLES, onnx_file=FILE, report_dir=tmp_path, fix=True)
    stage = report.stages[0]
    assert [(found.id, found.status, found.where) for found in stage.causes] == [(cause, 'proven', where)]
    assert (stage.unexplained, report.exit_code) == (False, 0)
    assert {layer.module for layer in stage.layers if layer.departs} <= {where}


def test_nodes_are_named_by_their_modules():
    first_block = [node_module(node) for node in onnx.load(FILE).graph.node][:5]
    assert first_block == ['0.conv', '0.act', '0.mix', '0', '0.act']
