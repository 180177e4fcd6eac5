"""Train a tiny version of an mmdet or mmyolo detector on synthetic shapes: seeded, one CPU thread, no downloads."""

from __future__ import annotations

import argparse
import importlib
from pathlib import Path

import cv2
import numpy as np
import torch
from families import FAMILIES, Family, as_list
from mmdet.structures import DetDataSample
from mmdet.structures.mask import BitmapMasks
from mmengine import Config, MessageHub
from mmengine.registry import MODELS, init_default_scope
from mmengine.structures import InstanceData, PixelData
from scenes import CLASSES, draw_scene, write_test_set

from mmdeploy_parity.upstream import mmyolo_import

ZOO = Path(__file__).resolve().parent.parent


def train_from_scratch(node: object) -> None:
    """Set the number of classes and drop all pretrained weights, throughout a model config."""
    if isinstance(node, dict):
        for key in node:
            if key in ('init_cfg', 'pretrained'):
                node[key] = None
            elif key in ('num_classes', 'num_things_classes'):
                node[key] = len(CLASSES)
            elif key == 'num_stuff_classes':
                node[key] = 1
            elif key == 'class_weight' and isinstance(node[key], list):
                node[key] = [1.0] * (len(CLASSES) + 1) + node[key][-1:]
            else:
                train_from_scratch(node[key])
    elif isinstance(node, (list, tuple)):
        for item in node:
            train_from_scratch(item)


def make_config(family: Family) -> Config:
    package = Path(importlib.import_module(family.package).__path__[0])
    stock = Config.fromfile(package / '.mim' / 'configs' / family.stock_config)
    family.shrink(stock.model)
    train_from_scratch(stock.model)
    pipeline = stock.test_dataloader.dataset.pipeline
    for step in pipeline:
        if step['type'].endswith('Resize'):
            step['scale'] = family.test_scale
        elif step['type'] == 'Pad' and 'size' in step:
            step['size'] = family.test_scale
    dataset = dict(
        type=stock.test_dataloader.dataset.type,
        metainfo=dict(classes=CLASSES),
        ann_file='annotations.json',
        data_prefix=dict(img='images/'),
        test_mode=True,
        pipeline=pipeline,
    )
    batch_shapes = stock.test_dataloader.dataset.get('batch_shapes_cfg')
    if batch_shapes:
        dataset['batch_shapes_cfg'] = dict(batch_shapes, img_size=family.test_scale[0])
    evaluator = as_list(stock.test_evaluator)[-1]
    loader = dict(batch_size=1, num_workers=0, sampler=dict(type='DefaultSampler', shuffle=False), dataset=dataset)
    return Config(
        dict(
            default_scope=family.package,
            model=stock.model,
            test_pipeline=pipeline,
            test_dataloader=loader,
            test_evaluator=dict(
                type=evaluator.type, ann_file='annotations.json', metric=evaluator.get('metric', 'segm')
            ),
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
        # The background is the one class of stuff.
        classes = np.full((1, height, width), len(CLASSES))
        for label, mask in zip(scene.labels, scene.masks):
            classes[0, mask > 0] = label
        sample.gt_sem_seg = PixelData(sem_seg=torch.tensor(classes))
        inputs.append(torch.tensor(scene.image).permute(2, 0, 1))
        samples.append(sample)
    return dict(inputs=inputs, data_samples=samples)


def prepare(model: torch.nn.Module, family: Family, batch: dict) -> dict:
    if family.package == 'mmdet':
        return model.data_preprocessor(batch, True)
    # mmyolo's losses take one table of boxes for the batch: image, label and corners.
    data = model.data_preprocessor(batch, False)
    truths = [sample.gt_instances for sample in data['data_samples']]
    rows = [
        torch.column_stack([torch.full_like(truth.labels, index), truth.labels, truth.bboxes])
        for index, truth in enumerate(truths)
    ]
    metas = [sample.metainfo for sample in data['data_samples']]
    return dict(inputs=data['inputs'], data_samples=dict(bboxes_labels=torch.cat(rows), img_metas=metas))


def train(name: str, out: Path) -> None:
    family, folder = FAMILIES[name], out / name
    init_default_scope(family.package)
    MessageHub.get_current_instance().update_info('epoch', 0)
    torch.manual_seed(0)
    np.random.seed(0)
    rng = np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    make_config(family).dump(str(folder / 'model.py'))
    model = MODELS.build(Config.fromfile(folder / 'model.py').model)
    model.init_weights()
    model.train()
    optimiser = torch.optim.AdamW(model.parameters(), family.learning_rate, foreach=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, family.learning_rate, family.steps, pct_start=0.15)
    for step in range(family.steps):
        data = prepare(model, family, make_batch(family, rng))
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
    parser.add_argument('--out', type=Path, default=ZOO, help='the folder to write into (default: the zoo)')
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    cv2.setNumThreads(1)
    mmyolo_import.install()
    for name in arguments.names:
        if name == 'images':
            write_test_set(arguments.out)
        else:
            train(name, arguments.out)


if __name__ == '__main__':
    main()
