"""Shrink a stock config of mmseg, mmpose or mmpretrain, and give the model seeded weights.

Widths, depths and the input size shrink. The types of the modules, ``test_cfg``, the data preprocessor and the steps of
the test pipeline stay stock, since they are what a conversion gets wrong.
"""

from __future__ import annotations

import importlib
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import torch
from mmengine import Config
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import MODELS

from mmdeploy_parity.tasks.codebases.steps import Normalisation
from mmdeploy_parity.upstream.patching import replaced

_CLASSES = 8
_NARROWER = 8
_WIDTHS = ('channels', 'embed_dims', 'hidden_dim', 'hidden_dims')
_OUTPUT_LAYER = re.compile(r'(decode_)?head\.(.*\.)?(conv_seg|fc|head|\w+_head)')
_PERSON_BIAS = re.compile(r'out_cls\.\d\.bias')
_IGNORED = 255
_STEPS, _BATCH = 80, 4


class Stock(NamedTuple):
    """A stock config, and how it is shrunk.

    Attributes:
        config: Its path under the package's configs, without the suffix.
        changes: New values for dotted keys under ``model``. They are set after the narrowing.
        narrows: The parts of the model whose numbers of channels are all divided by 8.
        crop: The edge of a classifier's input.
        is_trained: Whether it is trained briefly on the zoo's scenes.
        people: What is added to the logits of a one-stage pose estimator, so that only some anchors are people.
    """

    package: str
    config: str
    changes: Mapping[str, Any] = {}
    narrows: tuple[str, ...] = ()
    crop: int = 64
    is_trained: bool = False
    people: float = -1.5


def write_model(stock: Stock, zoo: Path, folder: Path) -> None:
    """Write ``model.py`` and ``model.pth``."""
    importlib.import_module(f'{stock.package}.utils').register_all_modules()
    config = _shrunk(stock)
    folder.mkdir(parents=True, exist_ok=True)
    config.dump(folder / 'model.py')
    torch.manual_seed(0)
    model = revert_sync_batchnorm(MODELS.build(config.model))
    size, normalisation = _input_size(config), Normalisation.of_preprocessor(model.data_preprocessor)
    pictures = _read(zoo / 'images', size, cv2.INTER_LINEAR).permute(0, 3, 1, 2)
    inputs = torch.stack([normalisation.apply(picture) for picture in pictures]).float()
    with torch.no_grad():
        _open_branches(model)
        _fit_statistics(model, inputs)
        for name, parameter in model.named_parameters():
            if _PERSON_BIAS.search(name):
                parameter += stock.people
    if stock.is_trained:
        _train(model, inputs, _read(zoo / 'label_maps', size, cv2.INTER_NEAREST)[..., 0].long())
    torch.save(dict(state_dict=model.state_dict(), meta={}), folder / 'model.pth')


def _shrunk(stock: Stock) -> Config:
    configs = Path(importlib.import_module(stock.package).__path__[0]) / '.mim' / 'configs'
    config = Config(Config.fromfile(configs / f'{stock.config}.py').to_dict())
    for part in stock.narrows:
        _narrow(config.model.get(part))
    config.model.pop('auxiliary_head', None)
    if stock.package == 'mmpretrain':
        config.model.pop('train_cfg', None)
    for node in _dicts(config.model):
        for key in node.keys() & {'init_cfg', 'pretrained'}:
            node[key] = None
        if node.get('num_classes', 0) > _CLASSES:
            node['num_classes'] = _CLASSES
    for steps in (config.get('test_pipeline'), config.test_dataloader.dataset.pipeline):
        for step in _dicts(steps):
            _shrink_step(step, stock)
    config.merge_from_dict({f'model.{key}': value for key, value in stock.changes.items()})
    return config


def _dicts(node: Any) -> Iterator[dict]:
    if isinstance(node, dict):
        yield node
    if isinstance(node, (dict, list, tuple)):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _dicts(child)


def _narrow(part: Any) -> None:
    def divided(width: Any) -> Any:
        if isinstance(width, (list, tuple)):
            return type(width)(map(divided, width))
        return width if width in (None, 3) else max(width // _NARROWER, 2)

    for node in _dicts(part):
        node.update({key: divided(value) for key, value in node.items() if key.endswith(_WIDTHS)})
        if node.get('type') in ('ResNet', 'ResNetV1c', 'SEResNet'):
            node.update(stem_channels=64 // _NARROWER, base_channels=64 // _NARROWER)


def _shrink_step(step: dict, stock: Stock) -> None:
    crop = stock.crop
    if step.get('type') == 'Resize':
        step['scale'] = (256, 96) if stock.package == 'mmseg' else crop
    elif step.get('type') == 'ResizeEdge':
        step['scale'] = step['scale'] * crop // 224
    elif 'crop_size' in step:
        step['crop_size'] = crop
    elif step.get('type') == 'BottomupResize':
        step['input_size'] = (128, 128)


def _input_size(config: Config) -> tuple[int, int]:
    for step in config.test_dataloader.dataset.pipeline:
        if 'input_size' in step:
            return tuple(step['input_size'])
        if 'crop_size' in step:
            return step['crop_size'], step['crop_size']
    return 128, 96


def _read(folder: Path, size: tuple[int, int], interpolation: int) -> torch.Tensor:
    images = [cv2.imread(str(file)) for file in sorted(folder.iterdir())]
    return torch.stack([torch.from_numpy(cv2.resize(image, size, interpolation=interpolation)) for image in images])


def _open_branches(model: torch.nn.Module) -> None:
    """A branch that starts at zero, as attention often does, would hide every fault in it."""
    for name, parameter in model.named_parameters():
        if not parameter.any() and not name.endswith('bias'):
            parameter.normal_(std=0.1)


def _fit_statistics(model: Any, inputs: torch.Tensor) -> None:
    """Give each batch norm the statistics of the pictures, and each class an even share of them."""
    model.eval()
    with ExitStack() as stack:
        for name, module in model.named_modules():
            if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
                stack.enter_context(replaced(module.train(), 'momentum', 1.0))
            if _OUTPUT_LAYER.fullmatch(name) and getattr(module, 'bias', None) is not None:
                stack.enter_context(module.register_forward_hook(_standardise))
        _scores(model, inputs)


def _scores(model: Any, inputs: torch.Tensor) -> torch.Tensor:
    if hasattr(model, 'encode_decode'):
        return model.encode_decode(inputs, [dict(img_shape=inputs.shape[2:])] * len(inputs))
    return model(inputs, None, mode='tensor')


def _train(model: Any, inputs: torch.Tensor, labels: torch.Tensor) -> None:
    """A deep network with random weights amplifies the rounding of fp16 as no trained one does."""
    optimiser = torch.optim.AdamW(model.train().parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, total_steps=_STEPS)
    for _ in range(_STEPS):
        batch = torch.randperm(len(inputs))[:_BATCH]
        pictures, truth = inputs[batch], labels[batch]
        if hasattr(model, 'encode_decode'):
            _pad_at_random(pictures, truth)
        else:  # A classifier learns the class of the shapes that cover most of the picture.
            truth = torch.nn.functional.one_hot(truth, _CLASSES).sum((1, 2))[:, 1:].argmax(1)
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(_scores(model, pictures), truth, ignore_index=_IGNORED).backward()
        optimiser.step()
        schedule.step()


def _pad_at_random(pictures: torch.Tensor, labels: torch.Tensor) -> None:
    """mmseg's stock training rescales at random, and pads what is smaller than the crop with zeros."""
    for picture, truth in zip(pictures, labels):
        height, width = (int(edge * torch.empty(()).uniform_(0.6, 1.4)) for edge in truth.shape)
        picture[:, height:], picture[:, :, width:] = 0, 0
        truth[height:], truth[:, width:] = _IGNORED, _IGNORED


def _standardise(layer: Any, _: Any, scores: torch.Tensor) -> torch.Tensor:
    by_class = scores.transpose(0, 1).flatten(1)
    mean, std = by_class.mean(1), by_class.std(1)
    layer.weight /= std.view(-1, *[1] * (layer.weight.ndim - 1))
    layer.bias.sub_(mean).div_(std)
    shape = (1, -1, *[1] * (scores.ndim - 2))
    return (scores - mean.view(shape)) / std.view(shape)
