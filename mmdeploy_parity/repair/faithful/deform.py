"""Deformable convolution in standard operators: one GridSample and one Conv. It needs opset 16."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional
from torch.nn.modules.utils import _pair


class _GridSample(torch.autograd.Function):
    """mmdeploy exports ``grid_sample`` as an operator of its own, whatever the opset."""

    @staticmethod
    def forward(_: Any, features: torch.Tensor, grid: torch.Tensor) -> torch.Tensor:
        return functional.grid_sample(features, grid, align_corners=False)

    @staticmethod
    def symbolic(graph: Any, features: Any, grid: Any) -> Any:
        sampled = graph.op('GridSample', features, grid, mode_s='bilinear', padding_mode_s='zeros', align_corners_i=0)
        return sampled.setType(features.type().with_sizes([None] * 4))


def deform_conv(
    features: torch.Tensor,
    offsets: torch.Tensor,
    weight: torch.Tensor,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    deform_groups: int = 1,
) -> torch.Tensor:
    """Compute mmcv's ``deform_conv2d``. ``offsets`` holds a (y, x) pair for each group and tap of the kernel."""
    out_channels, group_channels, *kernel = map(int, weight.shape)
    taps, channels = kernel[0] * kernel[1], group_channels * groups
    height, width = offsets.shape[2], offsets.shape[3]
    offsets = offsets.reshape(-1, taps, 2, height, width)
    tap_places = torch.cartesian_prod(torch.arange(kernel[0]), torch.arange(kernel[1])).tolist()
    coordinates = []
    for axis in (1, 0):
        step, pad, spread = (_pair(setting)[axis] for setting in (stride, padding, dilation))
        shifts = offsets[:, :, axis]
        cells = torch.ones_like(shifts[:1, :1]).cumsum(2 + axis) - 1
        starts = torch.tensor([place[axis] * spread - pad for place in tap_places]).to(shifts).view(1, taps, 1, 1)
        pixels = cells * step + starts + shifts
        coordinates.append((2 * pixels + 1) / features.shape[2 + axis] - 1)
    grid = torch.stack(coordinates, 4).reshape(-1, taps * height, width, 2)
    grouped = features.reshape(-1, channels // deform_groups, features.shape[2], features.shape[3])
    sampled = _GridSample.apply(grouped, grid).reshape(-1, channels * taps, height, width)
    return functional.conv2d(sampled, weight.reshape(out_channels, group_channels * taps, 1, 1), groups=groups)
