"""Trials on small random networks in the RKNN simulator."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
import torchvision
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn

from benchmarks.score.trial import Trial
from examples.similarity import convolution, pictures
from tests.tensor_cases import IMAGENET, CeilPool, Net, TensorCase, each, nhwc, op, two_way
from tests.zoo import Outcome
from tools.coco_detr import PHOTOGRAPHS

_WIDTH = 8


def _network(seed: int, depth: int, position: int = -1, planted: Callable[[], nn.Module] | None = None) -> nn.Module:
    """Return ``depth`` convolutions, with a module named "planted" after the one at ``position``."""
    torch.manual_seed(seed)
    layers: dict[str, nn.Module] = {}
    for number in range(depth):
        layers[f'block{number}'] = nn.Sequential(convolution(_WIDTH if number else 3, _WIDTH), nn.ReLU())
        if planted and number == position:
            layers['planted'] = planted()
    layers['head'] = convolution(_WIDTH, 4)
    return Net(lambda net, x: nn.Sequential(*net.children()).forward(x), **layers)


def _run(make: Callable[[], nn.Module], options: dict[str, Any], folder: Path) -> Outcome:
    return TensorCase.write(folder, make, **options).check()


def _setting(rng: np.random.Generator) -> tuple[int, int, list[dict], list[np.ndarray]]:
    """Draw a seed, a depth, test samples and calibration images."""
    seed = int(rng.integers(1 << 16))
    samples = [dict(x=picture) for picture in pictures(3, seed=seed)]
    return seed, int(rng.integers(2, 5)), samples, [255 * picture for picture in pictures(10, seed=seed + 1)]


def _outlier_channel(gain: float) -> nn.Module:
    """Two layers, between which one channel is huge."""
    up, down = convolution(_WIDTH, _WIDTH), convolution(_WIDTH, _WIDTH)
    up.weight.data[0] *= gain
    down.weight.data[:, 0] /= gain
    return nn.Sequential(up, down)


def _fused_head(seed: int, depth: int, scale: float) -> nn.Module:
    def forward(net: Any, x: torch.Tensor) -> torch.Tensor:
        boxes, scores = (part.flatten(2).transpose(1, 2) for part in net.body(x).sigmoid().chunk(2, 1))
        return net.planted(boxes * scale, scores)

    return Net(forward, body=_network(seed, depth), planted=op(lambda *parts: torch.cat(parts, 2)))


def _kind(cause: str) -> str:
    kinds = dict(
        input='a wrong call', fp16='a limit of fp16', operator='a faulty RKNN operator', calibration='calibration'
    )
    return kinds.get(cause.partition('_')[0], 'a limit of int8')


def _swapped_inputs(rng: np.random.Generator) -> Trial:
    seed, _, samples, _ = _setting(rng)
    samples = [dict(sample, y=other) for sample, other in zip(samples, pictures(3, seed=seed + 2))]
    options = dict(samples=samples, feed=lambda sample: dict(x=nhwc(sample['y'] * 255), y=nhwc(sample['x'] * 255)))
    return Trial(_kind('input_order'), partial(_run, two_way, options), {'input_order': 'x'})


def faults(rng: np.random.Generator) -> Iterator[Trial]:
    def trial(
        cause: str, place: str, planted: Any = None, *, int8: Any = None, make: Any = None, **options: Any
    ) -> Trial:
        seed, depth, samples, calibration = _setting(rng)
        if int8:
            options['calibration'] = int8(calibration)
        build = partial(make, seed, depth) if make else partial(_network, seed, depth, rng.integers(depth), planted)
        return Trial(_kind(cause), partial(_run, build, dict(options, samples=samples)), {cause: place})

    gain, guard, dimness = rng.uniform(300, 3000), 10 ** rng.uniform(-14, -9), rng.uniform(0.15, 0.4)
    offset, outlier, scale = rng.uniform(30, 80), rng.uniform(100, 400), rng.uniform(300, 1300)
    yield trial('input_normalized_twice', 'x', feed=each(nhwc))
    yield trial('input_not_normalized', 'x', feed=each(lambda x: nhwc(x * 255)), std=None)
    yield trial('input_channel_order', 'x', feed=each(lambda x: nhwc(x[:, ::-1] * 255)))
    yield _swapped_inputs(rng)
    yield trial('input_layout', 'x', feed=each(lambda x: (x * 255).reshape(1, *x.shape[2:], 3)))
    yield trial(
        'fp16_overflow',
        'planted',
        lambda: op(lambda x: x * gain / (((x * gain) ** 2).sum(1, keepdim=True) + 1e4) * gain),
    )
    yield trial(
        'fp16_underflow',
        'planted',
        lambda: op(lambda x: (x - 0.9).relu() / ((x - 0.9).relu().sum(1, keepdim=True) + guard)),
    )
    yield trial(
        'fp16_cancellation',
        'planted',
        lambda: op(
            lambda x: (
                x
                / (((x + offset) ** 2).mean(1, keepdim=True) - (x + offset).mean(1, keepdim=True) ** 2).abs().add(0.05)
            )
        ),
    )
    yield trial('operator_mismatch', 'planted', CeilPool)
    yield trial('calibration_range_mismatch', 'x', int8=lambda images: [image / 255 for image in images])
    yield trial('calibration_channel_order', 'x', int8=lambda images: [image[:, ::-1] for image in images])
    yield trial('calibration_too_small', 'x', int8=lambda images: [images[0] * dimness])
    yield trial('quant_sensitive_layer', 'planted', partial(_outlier_channel, outlier), int8=list)
    yield trial('shared_quant_scale', 'planted', int8=list, make=partial(_fused_head, scale=scale))


def _resnet18() -> nn.Module:
    model = torchvision.models.resnet18()
    model.load_state_dict(load_file(hf_hub_download('timm/resnet18.a1_in1k', 'model.safetensors')))
    return model


def _photographs(rng: np.random.Generator, count: int) -> list[np.ndarray]:
    """Return random crops as RGB in NCHW."""
    crops = []
    for number in range(count):
        pixels = cv2.imread(str(PHOTOGRAPHS[number % len(PHOTOGRAPHS)]))
        top, left = (int(rng.integers(side // 3)) for side in pixels.shape[:2])
        crops.append(np.float32(cv2.resize(pixels[top:, left:], (224, 224))[None, ..., ::-1].transpose(0, 3, 1, 2)))
    return crops


def healthy(rng: np.random.Generator, count: int) -> Iterator[Trial]:
    for number in range(count):
        seed, depth, samples, calibration = _setting(rng)
        options = dict(samples=samples, calibration=calibration if number % 2 else ())
        yield Trial('healthy network', partial(_run, partial(_network, seed, depth), options))
    mean, std = (np.float32(IMAGENET[key]).reshape(3, 1, 1) for key in ('mean', 'std'))
    samples = [dict(x=(crop - mean) / std) for crop in _photographs(rng, 5)]
    for calibration in ((), _photographs(rng, 20)):
        options = dict(samples=samples, calibration=calibration, **IMAGENET)
        yield Trial('healthy ResNet-18', partial(_run, _resnet18, options))
