"""The emulation, and the ranking by it."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from mmdeploy_parity.explain.progress import Progress
from mmdeploy_parity.graph.parts import FixedGraph
from mmdeploy_parity.runtimes.rknn.int8.analysis import analyse
from mmdeploy_parity.runtimes.rknn.int8.emulation import Emulation
from mmdeploy_parity.runtimes.rknn.int8.errors import EmulationError
from mmdeploy_parity.runtimes.rknn.int8.layers import Layers
from mmdeploy_parity.runtimes.rknn.int8.objective import projection
from mmdeploy_parity.runtimes.rknn.repair.int8.mixed import growing_sets
from tests import tensor_cases, uneven
from tests.repair.graph.models import build_of, export, fp32, pictures, relative_l2, simulate
from tests.tensor_cases import Net, op
from tests.uneven import conv

SAMPLES = pictures(6)
ROWS = [[sample['x']] for sample in SAMPLES]


def layers_of(make, opset=14):
    return Layers(FixedGraph(export(make, SAMPLES[0], opset=opset), ROWS[0]))


def attention(x):
    tokens = x.flatten(2).transpose(1, 2)
    tokens = functional.layer_norm(tokens, (8,), torch.ones(8), torch.zeros(8))
    return ((tokens @ tokens.transpose(1, 2)).softmax(-1) @ tokens).transpose(1, 2).reshape(x.shape)


MIDDLES = dict(
    ceil_pool=lambda: nn.MaxPool2d(3, 2, ceil_mode=True),
    padded_mean=lambda: nn.AvgPool2d(3, 1, 1, count_include_pad=False),
    bilinear=lambda: nn.Upsample(scale_factor=2, mode='bilinear'),
    transposed=lambda: nn.ConvTranspose2d(8, 8, 3, 2, 1, 1),
    same_padding=lambda: nn.Conv2d(8, 8, (2, 4), padding='same'),
    reflected=lambda: nn.ReflectionPad2d((1, 2, 0, 1)),
    activations=lambda: nn.Sequential(nn.PReLU(8), nn.GELU(), nn.Mish(), nn.ReLU6(), nn.Hardsigmoid(), nn.ELU()),
    norms=lambda: nn.Sequential(nn.GroupNorm(2, 8), uneven.normalised()),
    shuffled=lambda: op(lambda x: x[:, [3, 1, 0, 2, 7, 6, 5, 4], 1::2, :-3]),
    attention=lambda: op(attention),
)


@pytest.mark.parametrize('opset', [11, 17])
@pytest.mark.parametrize('middle', MIDDLES)
def test_in_fp32_it_gives_the_results_of_onnx_runtime(middle, opset):
    layers = layers_of(lambda: nn.Sequential(conv(3, 8), MIDDLES[middle](), conv(8, 4)), opset)
    (found,) = Emulation(layers, ROWS[0]).engine({}, layers.body)(ROWS[1])
    assert relative_l2(layers.graph.values(ROWS[1])[layers.graph.outputs[0]], found) < 1e-5


@pytest.mark.parametrize(
    ('middle', 'reason'),
    [(lambda: op(torch.sin), 'the operator Sin'), (lambda: nn.Upsample(scale_factor=1.3), 'not that of ONNX Runtime')],
)
def test_a_graph_that_it_cannot_run_is_refused(middle, reason):
    with pytest.raises(EmulationError, match=reason):
        Emulation(layers_of(lambda: nn.Sequential(conv(3, 8), middle(), conv(8, 4))), ROWS[0])


def test_only_the_ends_of_layers_are_rounded_and_decoding_is_the_tail():
    layers = layers_of(uneven.uneven)
    assert list(map(layers.kind, layers.rounded)) == ['', 'Mul', 'Relu', 'Conv']
    layers = layers_of(tensor_cases.fused_head)
    assert layers.heads == ['/box/Conv_output_0', '/score/Conv_output_0']
    assert layers.share_of_arithmetic(layers.tail) == 0


def test_the_mean_of_a_distribution_is_decoding_too():
    def forward(net, x):
        return net.mean(net.bins(x).softmax(1))

    assert layers_of(lambda: Net(forward, bins=conv(3, 16), mean=conv(16, 1))).heads == ['/bins/Conv_output_0']


def test_the_uneven_tensor_ranks_first_and_its_layers_are_the_first_in_fp16():
    def deep():
        return nn.Sequential(uneven.uneven(), *(conv(*sizes, 3) for sizes in [(4, 32), (32, 32), (32, 4)]))

    analysis = analyse(layers_of(deep), ROWS, 'tensors', Progress())
    worst, error = next(iter(analysis.ranking.tensors.items()))
    assert (worst, error > 0.9 * analysis.ranking.total) == ('/0/0.1/Mul_output_0', True)
    assert analysis.layers.around(worst) <= next(growing_sets(analysis))


def test_a_detectors_boxes_count_only_where_it_finds_something():
    logits, boxes = torch.full((1, 2, 4, 4), -9.0), torch.rand(1, 4, 4, 4, requires_grad=True)
    logits[0, 1, 2, 3] = 1
    (slopes,) = torch.autograd.grad(projection([logits, boxes], 'detections', torch.Generator()), boxes)
    weights = slopes.abs().sum((0, 1))
    assert weights[2, 3] > 0.99 * weights.sum()


@pytest.mark.slow
def test_it_is_as_far_from_fp32_as_the_simulator(worker, tmp_path):
    model = export(uneven.uneven, SAMPLES[0])
    analysis = analyse(Layers(FixedGraph(model, ROWS[0])), ROWS[:4], 'tensors', Progress())
    (simulated,) = simulate(worker, build_of(model, tmp_path, SAMPLES[:4]), SAMPLES[4:5])[0]
    (emulated,), (exact,) = analysis.emulation.engine(analysis.defaults)(ROWS[4]), fp32(model, SAMPLES[4])
    assert relative_l2(exact, simulated) > 0.1
    assert np.isclose(relative_l2(exact, emulated), relative_l2(exact, simulated), rtol=0.1)
