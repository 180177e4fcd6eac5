"""Write an image-similarity model, and an application that has three faults, for docs/start.md.

Usage: python examples/similarity.py FOLDER

The model has the structure of DISTS, with a few narrow layers and random weights. Two of the faults are those of a
public bug report on DISTS: the application feeds BGR, and divides by 255 although the RKNN model does so too.
The third, an overflow in fp16, is planted by making the weights large. The real DISTS has none: see docs/board.md.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional


def convolution(inputs: int, outputs: int, *, gain: float = 1.0, stride: int = 1) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, 3, stride, padding=1)
    nn.init.normal_(layer.weight, std=gain * (2 / (9 * inputs)) ** 0.5)
    return layer


class L2Pool(nn.Module):
    """Halves the size by the root of the mean square."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (functional.avg_pool2d(x**2, 2) + 1e-12).sqrt()


class Similarity(nn.Module):
    """Takes two RGB images in 0..1, and returns their distance.

    Args:
        gain: How much each layer enlarges its values. From 256 on, a value's square overflows fp16.
    """

    def __init__(self, gain: float):
        super().__init__()
        self.stage1 = nn.Sequential(convolution(3, 12, gain=gain), nn.ReLU())
        self.stage2 = nn.Sequential(L2Pool(), convolution(12, 16, gain=gain), nn.ReLU())
        self.stage3 = nn.Sequential(L2Pool(), convolution(16, 16, gain=gain), nn.ReLU())

    def forward(self, image: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
        scores = list(map(_likeness, self._features(image), self._features(other)))
        return 1 - torch.cat(scores, 1).mean(1)

    def _features(self, image: torch.Tensor) -> list[torch.Tensor]:
        features = [(image - 0.45) / 0.225]
        for stage in (self.stage1, self.stage2, self.stage3):
            features.append(stage(features[-1]))
        return features[1:]


def _likeness(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    def mean(features: torch.Tensor) -> torch.Tensor:
        return features.mean((2, 3), keepdim=True)

    a, b = first - mean(first), second - mean(second)
    return (2 * mean(a * b) + 1e-3) / (mean(a**2) + mean(b**2) + 1e-3)


def pictures(count: int, *, seed: int = 0, size: tuple[int, int] = (32, 48)) -> list[np.ndarray]:
    """Return blotchy RGB pictures as NCHW in 0..1. Like most photographs, they hold more red than blue."""
    generator = torch.Generator().manual_seed(seed)
    coarse = torch.rand(count, 3, size[0] // 4, size[1] // 4, generator=generator)
    smooth = functional.interpolate(coarse, size, mode='bilinear') * torch.tensor([1.0, 0.7, 0.4]).view(3, 1, 1)
    return list(((smooth * 255).round() / 255).numpy()[:, None])


def pairs(count: int) -> list[dict[str, np.ndarray]]:
    """Return each picture with a copy into which another has been blended."""
    blended = zip(pictures(count), pictures(count, seed=1))
    return [dict(image=image, other=np.rint((image + noise) * 127.5) / np.float32(255)) for image, noise in blended]


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    samples = pairs(3)
    arguments = tuple(map(torch.from_numpy, samples[0].values()))
    names = dict(input_names=list(samples[0]), output_names=['distance'])
    torch.onnx.export(Similarity(gain=12).eval(), arguments, str(folder / 'model.onnx'), opset_version=12, **names)
    config = dict(target_platform='rk3588', mean_values=[[0, 0, 0]] * 2, std_values=[[255, 255, 255]] * 2)
    (folder / 'rknn.json').write_text(json.dumps(dict(config=config, build=dict(do_quantization=False))) + '\n')
    for number, sample in enumerate(samples):
        np.savez(folder / f'input_{number}.npz', **sample)
        # What cv2.imread(path)[None] / 255 gives: NHWC, BGR, and in 0..1.
        np.savez(
            folder / f'fed_{number}.npz', **{name: x.transpose(0, 2, 3, 1)[..., ::-1] for name, x in sample.items()}
        )


if __name__ == '__main__':
    main(Path(sys.argv[1]))
