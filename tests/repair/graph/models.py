"""Small models with a known fault, and the means to export and simulate them."""

import io

import numpy as np
import onnx
import torch
from torch import nn
from torch.nn import functional

from mmdeploy_parity.repair.extents import run
from mmdeploy_parity.runtimes.rknn.toolkit.build import RknnBuild
from mmdeploy_parity.runtimes.rknn.toolkit.simulator import Simulator


class Formula(nn.Module):
    """A model from a function, which takes the layers and then the inputs."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(*self.layers, *inputs)


def conv(c_in, c_out, gain=1.0, bias=True, size=3):
    layer = nn.Conv2d(c_in, c_out, size, padding=size // 2, bias=bias)
    nn.init.kaiming_normal_(layer.weight)
    layer.weight.data *= gain
    return layer


class Similarity(nn.Module):
    """Compares the means and covariances of two images' features, as DISTS does."""

    def __init__(self, gain, widths=(3, 8, 16, 24)):
        super().__init__()
        self.stages = nn.ModuleList(
            nn.Sequential(conv(a, b, gain), nn.ReLU(), conv(b, b, gain), nn.ReLU()) for a, b in zip(widths, widths[1:])
        )
        self.terms = 2 * sum(widths[1:])

    def features(self, x):
        x = (x - 0.45) / 0.225
        for stage in self.stages:
            x = stage(x)
            yield x
            x = (functional.avg_pool2d(x**2, 2) + 1e-12).sqrt()

    def forward(self, x, y):
        def mean(values):
            return values.mean([2, 3], keepdim=True)

        total = 0
        for a, b in zip(self.features(x), self.features(y)):
            ma, mb = mean(a), mean(b)
            texture = (2 * ma * mb + 1e-6) / (ma**2 + mb**2 + 1e-6)
            structure = (2 * (mean(a * b) - ma * mb) + 1e-6) / (mean((a - ma) ** 2) + mean((b - mb) ** 2) + 1e-6)
            total = total + (texture + structure).sum(1, keepdim=True)
        return 1 - total / self.terms


def pictures(count, names='x', seed=0):
    """Smooth images in 0..1 with a black corner. The inputs of one sample resemble each other."""
    generator = torch.Generator().manual_seed(seed)
    samples = []
    for _ in range(count):
        coarse = torch.rand(1, 3, 6, 8, generator=generator)
        sample = {}
        for name in names:
            varied = 0.7 * coarse + 0.3 * torch.rand(coarse.shape, generator=generator)
            sample[name] = functional.interpolate(varied, (24, 32), mode='bilinear').numpy()
            sample[name][..., :5, :5] = 0
        samples.append(sample)
    return samples


def export(make, sample, *, seed=0, opset=12, **options):
    torch.manual_seed(seed)
    file = io.BytesIO()
    inputs = tuple(map(torch.from_numpy, sample.values()))
    torch.onnx.export(make().eval(), inputs, file, input_names=list(sample), opset_version=opset, **options)
    return onnx.load_from_string(file.getvalue())


def fp32(model, sample):
    return next(run(model, [sample]))


def build_of(model, folder, calibration=()):
    """An fp16 build, or an int8 one if there are calibration samples."""
    onnx.save(model, folder / 'model.onnx')
    rows = [[folder / f'{name}_{number}.npy' for name in sample] for number, sample in enumerate(calibration)]
    for row, sample in zip(rows, calibration):
        for file, array in zip(row, sample.values()):
            np.save(file, array)
    return RknnBuild(
        onnx_file=folder / 'model.onnx',
        config=dict(target_platform='rk3588'),
        build=dict(do_quantization=bool(rows)),
        calibration=rows,
    )


def simulate(worker, build, samples):
    simulator = Simulator(worker, build)
    return [simulator(list(sample.values())) for sample in samples]


def relative_l2(expected, actual):
    error = np.linalg.norm(actual.reshape(expected.shape) - expected.astype(float)) / np.linalg.norm(expected)
    return error if np.isfinite(error) else np.inf


def _tokens(layer, x):
    return layer(functional.avg_pool2d(x, 4) - 0.5).flatten(2)


def _heads(gain):
    return conv(3, 16, gain), conv(3, 16, gain)


def _logits(query, key, x):
    return _tokens(query, x).transpose(1, 2) @ _tokens(key, x)


def attention(gain, scale, mask=None):
    def attend(query, key, value, x):
        logits = _logits(query, key, x) * scale
        return (logits + mask(x) if mask else logits).softmax(-1) @ _tokens(value, x).transpose(1, 2)

    return Formula(attend, *_heads(gain), conv(3, 16))


def after_conv(function, gain, bias=True):
    return Formula(lambda layer, x: function(layer(x)), conv(3, 16, gain, bias))


def _layer_norm(x):
    centred = x - x.mean(1, keepdim=True)
    return centred / (centred.pow(2).mean(1, keepdim=True) + 1e-5).sqrt()


def _cosine(layer, x, y):
    a, b = layer(x), layer(y)
    return (a * b).sum(1) / ((a * a).sum(1).sqrt() * (b * b).sum(1).sqrt()).clamp(min=1e-8)


def _deep():
    norm = nn.BatchNorm2d(8)
    norm.running_mean += 1e4
    grow = conv(3, 8, 300), nn.ReLU(), conv(8, 8, 600), nn.ReLU(), norm, nn.MaxPool2d(2)
    return nn.Sequential(*grow, conv(8, 8, 0.003), nn.ReLU(), conv(8, 4, 0.003), nn.Sigmoid())


def _bright(x):
    return (functional.avg_pool2d(x[:, :1], 4).flatten(2) * 1e4).clamp(0, 1)


# A name, then how to make the model and the names of its inputs.
FP16_FAULTS = {
    'similarity': (lambda: Similarity(3.0), 'xy'),
    'similarity_whose_features_overflow': (lambda: Similarity(7.0), 'xy'),
    'l2_norm': (lambda: after_conv(lambda x: x / (x.pow(2).sum(1, keepdim=True) + 1e-10).sqrt(), 400), 'x'),
    'rms_norm': (lambda: after_conv(lambda x: x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt(), 900), 'x'),
    'l2_norm_of_maps': (lambda: after_conv(lambda x: x / ((x * x).sum([2, 3], True).sqrt() + 1e-10), 400), 'x'),
    'rms_norm_of_channels': (lambda: after_conv(lambda x: x * ((x * x).mean(1, True) + 1e-6) ** -0.5, 900), 'x'),
    'attention_map': (lambda: Formula(lambda q, k, x: _logits(q, k, x).mul(2e-5).softmax(-1), *_heads(400)), 'x'),
    'hard_attention_map': (lambda: Formula(lambda q, k, x: _logits(q, k, x).softmax(-1), *_heads(400)), 'x'),
    'instance_norm': (lambda: nn.Sequential(conv(3, 8, 300), conv(8, 8, 600), nn.InstanceNorm2d(8)), 'x'),
    'gelu': (lambda: nn.Sequential(conv(3, 8, 300), conv(8, 8, 600), nn.GELU(), conv(8, 8, 0.001)), 'x'),
    'layer_norm': (lambda: after_conv(_layer_norm, 900), 'x'),
    'normalize_of_zero': (lambda: after_conv(functional.normalize, 1, bias=False), 'x'),
    'normalize_of_large': (lambda: after_conv(functional.normalize, 900), 'x'),
    'cosine': (lambda: Formula(_cosine, conv(3, 16, 300, bias=False)), 'xy'),
    'faint_squares': (lambda: after_conv(lambda x: (x * x).sum(1).sqrt() * 1e3, 1e-4, bias=False), 'x'),
    'share_of_zero': (lambda: after_conv(lambda x: x.abs() / (x.abs().sum(1, True) + 1e-12), 9, bias=False), 'x'),
    'log_of_zero': (lambda: Formula(lambda x: (x + 1e-8).log()), 'x'),
    'attention': (lambda: attention(400, 2e-5), 'x'),
    'hard_attention': (lambda: attention(400, 1.0), 'x'),
    'masked_attention': (lambda: attention(1, 0.25, lambda x: (1 - _bright(x)) * -1e9), 'x'),
    'deep_activations': (_deep, 'x'),
    'mean_of_many': (lambda: after_conv(lambda x: x.abs().mean([2, 3]), 900), 'x'),
    'variance': (lambda: Formula(lambda x: ((x + 4) ** 2).mean([2, 3]) - (x + 4).mean([2, 3]) ** 2), 'x'),
    'plain_softmax': (lambda: after_conv(lambda x: x.exp() / x.exp().sum(1, keepdim=True), 12), 'x'),
    'log_sum_exp': (lambda: after_conv(lambda x: x.exp().sum(1).log(), 12), 'x'),
    'plain_softplus': (lambda: after_conv(lambda x: (1 + x.exp()).log(), 12), 'x'),
}
# The simulator gets these right even unedited, since it computes the whole formula as one operator or moves the scale.
FUSED_BY_THE_TOOLKIT = {
    *('l2_norm', 'rms_norm', 'rms_norm_of_channels', 'layer_norm', 'normalize_of_zero', 'normalize_of_large'),
    *('attention', 'attention_map', 'hard_attention', 'mean_of_many', 'plain_softmax', 'plain_softplus'),
}
