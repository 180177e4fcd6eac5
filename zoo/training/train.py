"""Train a tiny version of one of mmdet's detectors on synthetic shapes: seeded, one CPU thread, no downloads."""

from __future__ import annotations

import argparse
from pathlib import Path

import cv2
import mmdet
import numpy as np
import torch
from families import FAMILIES, Family
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmdet.structures.mask import BitmapMasks
from mmdet.utils import register_all_modules
from mmengine import Config
from mmengine.structures import InstanceData
from scenes import CLASSES, draw_scene, write_test_set

ZOO = Path(__file__).resolve().parent.parent
STOCK_CONFIGS = Path(mmdet.__file__).parent / '.mim' / 'configs'


def train_from_scratch(node: object) -> None:
    """Set the number of classes and drop all pretrained weights, throughout a model config."""
    if isinstance(node, dict):
        for key in node:
            if key in ('init_cfg', 'pretrained'):
                node[key] = None
            elif key == 'num_classes':
                node[key] = len(CLASSES)
            else:
                train_from_scratch(node[key])
    elif isinstance(node, (list, tuple)):
        for item in node:
            train_from_scratch(item)


def make_config(family: Family) -> Config:
    stock = Config.fromfile(STOCK_CONFIGS / family.stock_config)
    family.shrink(stock.model)
    train_from_scratch(stock.model)
    pipeline = stock.test_dataloader.dataset.pipeline
    for step in pipeline:
        if step['type'] == 'Resize':
            step['scale'] = family.test_scale
        elif step['type'] == 'Pad' and 'size' in step:
            step['size'] = family.test_scale
    dataset = dict(
        type='CocoDataset',
        metainfo=dict(classes=CLASSES),
        ann_file='annotations.json',
        data_prefix=dict(img='images/'),
        test_mode=True,
        pipeline=pipeline,
    )
    loader = dict(batch_size=1, num_workers=0, sampler=dict(type='DefaultSampler', shuffle=False), dataset=dataset)
    return Config(
        dict(
            default_scope='mmdet',
            model=stock.model,
            test_pipeline=pipeline,
            test_dataloader=loader,
            test_evaluator=dict(type='CocoMetric', ann_file='annotations.json', metric=stock.test_evaluator.metric),
            test_cfg=stock.test_cfg,
            visualizer=stock.visualizer,
        )
    )


def make_batch(family: Family, rng: np.random.Generator) -> dict:
    if family.train_side:
        height = width = family.train_side
    else:
        short, long = int(rng.integers(120, 161)), int(rng.integers(180, 225))
        height, width = (short, long) if rng.random() < 0.5 else (long, short)
    inputs, samples = [], []
    for _ in range(family.batch_size):
        scene = draw_scene(rng, height, width, family.shape_sizes, count=(2, 6))
        sample = DetDataSample(metainfo=dict(img_shape=(height, width), ori_shape=(height, width), scale_factor=(1, 1)))
        sample.gt_instances = InstanceData(
            bboxes=torch.tensor(scene.boxes),
            labels=torch.tensor(scene.labels),
            masks=BitmapMasks(scene.masks, height, width),
        )
        inputs.append(torch.tensor(scene.image).permute(2, 0, 1))
        samples.append(sample)
    return dict(inputs=inputs, data_samples=samples)


def train(name: str) -> None:
    family, folder = FAMILIES[name], ZOO / name
    torch.manual_seed(0)
    np.random.seed(0)
    rng = np.random.default_rng(0)
    folder.mkdir(exist_ok=True)
    make_config(family).dump(str(folder / 'model.py'))
    model = MODELS.build(Config.fromfile(folder / 'model.py').model)
    model.init_weights()
    model.train()
    optimiser = torch.optim.AdamW(model.parameters(), family.learning_rate, foreach=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, family.learning_rate, family.steps, pct_start=0.15)
    for step in range(family.steps):
        data = model.data_preprocessor(make_batch(family, rng), True)
        loss, _ = model.parse_losses(model(**data, mode='loss'))
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 10)
        optimiser.step()
        schedule.step()
        if (step + 1) % 100 == 0:
            print(f'{name}: step {step + 1}, loss {loss.item():.3f}', flush=True)
    # Half precision halves what the repository holds. The weights are fp32 again once loaded.
    weights = model.half().state_dict()
    torch.save(dict(state_dict=weights, meta=dict(dataset_meta=dict(classes=CLASSES))), folder / 'model.pth')


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('names', nargs='+', choices=['images', *FAMILIES], help='"images" redraws the test set')
    names = parser.parse_args().names
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    cv2.setNumThreads(1)
    register_all_modules()
    for name in names:
        if name == 'images':
            write_test_set(ZOO)
        else:
            train(name)


if __name__ == '__main__':
    main()
