"""Sliding windows with no loop over them, so that a traced graph serves every image size."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch

from mmdeploy_parity.repair.codebases.common import at_most, divided, length


def slide(network: Callable, crop: Sequence[int], stride: Sequence[int], images: torch.Tensor) -> torch.Tensor:
    """Return the network's scores, averaged over the windows that cover each pixel."""
    rows, columns = _Axis(images, 2, crop[0], stride[0]), _Axis(images, 3, crop[1], stride[1])
    batch, channels = images.shape[0], images.shape[1]
    tiled = images.index_select(2, rows.pixels()).index_select(3, columns.pixels())
    tiled = tiled.reshape(batch, channels, rows.count, rows.window, columns.count, columns.window)
    scores = network(tiled.permute(0, 2, 4, 1, 3, 5).reshape(-1, int(channels), rows.window, columns.window))
    classes = int(scores.shape[1])
    scores = scores.reshape(batch, rows.count, columns.count, classes, rows.window, columns.window)
    tiled = scores.permute(0, 3, 1, 4, 2, 5).reshape(batch, classes, rows.count * rows.window, -1)
    return columns.average(rows.average(tiled))


class _Axis:
    """The windows along one axis. They start a stride apart, and the last one ends at the image's edge."""

    def __init__(self, images: torch.Tensor, axis: int, crop: int, stride: int):
        self._axis, self._stride, self._device = axis, stride, images.device
        self._overlap = math.ceil(crop / stride)
        self._edge = length(images, axis)
        self.window = at_most(self._edge, crop)
        self._last_start = self._edge - self.window
        self.count = divided(self._last_start + stride - 1, stride) + 1

    def pixels(self) -> torch.Tensor:
        """Return the image's positions, window after window."""
        starts = at_most(self._range(self.count) * self._stride, self._last_start)
        return (starts[:, None] + self._range(self.window)[None]).reshape(-1)

    def average(self, tiled: torch.Tensor) -> torch.Tensor:
        """Undo `pixels`: give each position the mean of its copies."""
        positions, last = self._range(self._edge), self.count - 1
        copies = [(last, positions - self._last_start, positions >= self._last_start)]
        for back in range(self._overlap):
            number = divided(positions, self._stride) - back
            offset = positions - number * self._stride
            copies.append((number, offset, (number >= 0) & (number < last) & (offset < self.window)))
        shape = (-1, 1) if self._axis == 2 else (-1,)
        total, count = 0, 0
        for number, offset, exists in copies:
            weight = exists.to(tiled.dtype).reshape(shape)
            total = total + weight * tiled.index_select(self._axis, (number * self.window + offset) * exists.long())
            count = count + weight
        return total / count

    def _range(self, end: torch.Tensor) -> torch.Tensor:
        return torch.arange(end, device=self._device)
