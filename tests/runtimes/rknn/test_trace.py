import onnx
import pytest
import torch
from torch import nn

from examples.similarity import convolution
from mmdeploy_parity.graph.parts import FixedGraph
from mmdeploy_parity.runtimes.rknn.explain.trace import _is_traced
from tests.tensor_cases import Net, export, images, op

GATED = dict(silu=nn.SiLU(), mish=nn.Mish(), gelu=nn.GELU(), hard=op(lambda x: x * (x + 3).clamp(0, 6) / 6))


def traced_operators(activation, folder, quantised):
    net = Net(lambda net, x: net.b(net.act(net.a(x))), a=convolution(3, 4), act=activation, b=convolution(4, 4))
    (sample,) = images(1)
    graph = FixedGraph(onnx.load(export(net, sample, folder / 'model.onnx')), list(sample.values()))
    return [node.op_type for key, node in graph.nodes.items() if _is_traced(graph, key, quantised)]


@pytest.mark.parametrize('name', GATED)
def test_no_gate_of_an_activation_is_exposed_since_the_toolkit_would_hang(name, tmp_path):
    assert traced_operators(GATED[name], tmp_path, quantised=False)[:2] == ['Conv', 'Mul']
    assert traced_operators(GATED[name], tmp_path, quantised=True)[0] in ('Mul', 'Div')


def test_a_gate_that_is_computed_from_other_values_is_a_layer(tmp_path):
    attention = op(lambda x: x * torch.sigmoid(x.mean((2, 3), keepdim=True)))
    assert 'Sigmoid' in traced_operators(attention, tmp_path, quantised=True)


def test_nor_is_the_inside_of_a_layer_norm(tmp_path):
    assert traced_operators(nn.LayerNorm(48), tmp_path, quantised=False) == ['Conv', 'Div', 'Mul', 'Add', 'Conv']


def test_a_scale_and_a_shift_stay_with_their_layer_in_int8(tmp_path):
    """With those of PP-OCR exposed, the toolkit's optimiser runs without end."""
    assert traced_operators(op(lambda x: (x * 2 + 1).tanh()), tmp_path, quantised=True)[0] == 'Add'
