"""Small models with the uneven channels that make int8 fail on trained depthwise networks."""

import torch
from torch import nn
from torch.nn import functional

from tests.tensor_cases import Net, op

SPELT_OUT = op(lambda x: x * (x + 3).clamp(0, 6) / 6)


def conv(c_in, c_out, size=1, **options):
    layer = nn.Conv2d(c_in, c_out, size, padding=size // 2, **options)
    nn.init.kaiming_normal_(layer.weight)
    return layer


def uneven_stem(c_in=3, factor=100):
    """Return a convolution with one loud channel, and a depthwise one that takes that back."""
    stem, depthwise = conv(c_in, 8, 3), conv(8, 8, 3, groups=8)
    stem.weight.data[0] = factor * stem.weight.data[0].abs() / 4
    depthwise.weight.data[0] /= factor
    return stem, depthwise


def uneven(activation=nn.SiLU, between=nn.Identity):
    stem, depthwise = uneven_stem()
    return nn.Sequential(stem, activation(), between(), depthwise, nn.ReLU(), conv(8, 4))


def squeeze_excite():
    return Net(lambda net, x: x * net.gate(x.mean((2, 3), keepdim=True) / 300).sigmoid(), gate=conv(8, 8))


def residual():
    def forward(net, x):
        return x + functional.silu(net.branch(x / 300))

    return Net(forward, branch=conv(8, 8))


def split_and_joined():
    def forward(_, x):
        first, second = x.chunk(2, 1)
        return torch.cat([functional.max_pool2d(first, 3, 1, 1), second], 1)

    return Net(forward)


def normalised():
    norm = nn.BatchNorm2d(8)
    norm.running_mean.uniform_(-1, 1)
    return Net(lambda net, x: net.norm(0.5 * x + 0.25), norm=norm)


def focus(x):
    return torch.cat([x[..., ::2, ::2], x[..., 1::2, ::2], x[..., ::2, 1::2], x[..., 1::2, 1::2]], 1)


def with_focus():
    stem, depthwise = uneven_stem(12, factor=300)
    rest = conv(8, 96), nn.ReLU(), conv(96, 96, 3), nn.ReLU(), conv(96, 4)
    return nn.Sequential(op(focus), stem, nn.SiLU(), depthwise, nn.ReLU(), *rest)


def spp(window=13, stride=1, size=(10, 10)):
    def forward(net, x):
        x = net.before(functional.interpolate(x, size))
        return net.after(functional.max_pool2d(x, window, stride, window // 2))

    return Net(forward, before=conv(3, 8), after=conv(8, 4))
