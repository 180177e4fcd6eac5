"""Steps that imitations put into a test pipeline. Their text stands for what they do, in the keys of caches."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import mmcv
import numpy as np
import torch

from mmdeploy_parity.models.reference import Imitation
from mmdeploy_parity.tasks.deployed import SWAP_FLAGS


@dataclass(frozen=True)
class Normalisation:
    """What turns BGR pixels into a model's input. The mean and the std apply after the swap."""

    swaps: bool
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def of(cls, swaps: Any, mean: Any, std: Any) -> Normalisation:
        shift = np.float32(0 if mean is None else mean)
        scale = np.float32(1 if std is None else std)
        return cls(bool(swaps), *(tuple(np.resize(values, 3).tolist()) for values in (shift, scale)))

    @classmethod
    def of_preprocessor(cls, preprocessor: Any) -> Normalisation:
        mean, std = (getattr(preprocessor, name, None) for name in ('mean', 'std'))
        swaps = any(getattr(preprocessor, name, False) for name in SWAP_FLAGS)
        return cls.of(swaps, None if mean is None else mean.cpu().numpy(), None if std is None else std.cpu().numpy())

    @classmethod
    def of_settings(cls, settings: Mapping[str, Any]) -> Normalisation:
        return cls.of(settings.get('to_rgb'), settings.get('mean'), settings.get('std'))

    def apply(self, pixels: torch.Tensor) -> torch.Tensor:
        swapped = pixels.flip(0) if self.swaps else pixels
        return (swapped - _by_channel(self.mean)) / _by_channel(self.std)

    def undo(self, tensor: torch.Tensor) -> torch.Tensor:
        pixels = tensor * _by_channel(self.std) + _by_channel(self.mean)
        return pixels.flip(0) if self.swaps else pixels


def _by_channel(values: tuple[float, ...]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float64).view(-1, 1, 1)


@dataclass(frozen=True)
class Renormalise:
    """Follows the packing. Changes the pixels so that the model's own normalisation gives what ``other`` would.

    Attributes:
        reshapes: Whether memory in the order HWC is then read as CHW.
    """

    own: Normalisation
    other: Normalisation
    reshapes: bool = False

    def __call__(self, packed: dict[str, Any]) -> dict[str, Any]:
        tensor = self.other.apply(packed['inputs'].double())
        if self.reshapes:
            tensor = tensor.permute(1, 2, 0).reshape(tensor.shape)
        return {**packed, 'inputs': self.own.undo(tensor).float()}

    def imitation(self, cause_id: str) -> Imitation:
        return Imitation(cause_id, edit_steps=lambda steps: [*steps, self])  # type: ignore[list-item]


@dataclass(frozen=True)
class SdkResize:
    """The SDK's choice of a size. With -1 as the second number of ``scale``, the first is the shorter edge."""

    scale: tuple[int, int]
    keep_ratio: bool
    interpolation: str
    backend: str

    @classmethod
    def like(cls, step: Mapping[str, Any], scale: Any, *, keep_ratio: bool) -> SdkResize:
        first, second = np.resize(scale, 2).tolist()
        return cls((first, second), keep_ratio, step.get('interpolation', 'bilinear'), step.get('backend', 'cv2'))

    def __call__(self, results: dict[str, Any]) -> dict[str, Any]:
        edges = results['img'].shape[1::-1]
        size = self.scale
        if size[1] == -1:
            size = size[0] * edges[0] // min(edges), size[0] * edges[1] // min(edges)
        if self.keep_ratio:
            factor = np.float32(min(max(size) / max(edges), min(size) / min(edges)))
            width, height = (int(float(np.float32(edge) * factor) + 0.5) for edge in edges)
            size = width, height
        image = mmcv.imresize(results['img'], size, interpolation=self.interpolation, backend=self.backend)
        return {**results, 'img': image, 'img_shape': image.shape[:2]}


@dataclass(frozen=True)
class SdkCenterCrop:
    """Where the margin is odd, the larger half comes first. The SDK reads a pair as height and width."""

    size: tuple[int, int]

    def __call__(self, results: dict[str, Any]) -> dict[str, Any]:
        top, left = (max(edge - kept + 1, 0) // 2 for edge, kept in zip(results['img'].shape, self.size))
        image = results['img'][top : top + self.size[0], left : left + self.size[1]]
        return {**results, 'img': image, 'img_shape': image.shape[:2]}
