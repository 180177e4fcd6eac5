"""Train the zoo's segmentor or a pose model, and write their labels: python zoo/training/train_codebases.py NAME"""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
import torch
from mmcv.transforms import Compose
from mmengine import Config
from mmengine.dataset import pseudo_collate
from mmengine.registry import MODELS, init_default_scope
from pycocotools.coco import COCO
from scenes import draw_scene

ZOO = Path(__file__).resolve().parent.parent
STEPS, BATCH = 400, 16


def keypoints_of(x: float, y: float, width: float, height: float) -> np.ndarray:
    return np.array([(0.5, 0), (0, 1), (1, 1), (0.5, 0.5)]) * (width, height) + (x, y)


def write_labels() -> None:
    """Derive label maps and keypoints from the test scenes' annotations. Only wedges get keypoints."""
    coco, wedges = COCO(ZOO / 'annotations.json'), []
    (ZOO / 'label_maps').mkdir(exist_ok=True)
    for image in coco.imgs.values():
        labels = np.zeros((image['height'], image['width']), np.uint8)
        for shape in coco.imgToAnns[image['id']]:
            labels[coco.annToMask(shape) > 0] = shape['category_id']
            if shape['category_id'] == 3:
                points = np.c_[keypoints_of(*shape['bbox']), np.full(4, 2)].ravel().tolist()
                kept = {key: shape[key] for key in ('id', 'image_id', 'iscrowd', 'bbox', 'area')}
                wedges.append(dict(kept, category_id=1, keypoints=points, num_keypoints=4))
        file = ZOO / 'label_maps' / Path(image['file_name']).with_suffix('.png')
        cv2.imwrite(str(file), labels, [cv2.IMWRITE_PNG_COMPRESSION, 9])
    content = dict(images=coco.dataset['images'], annotations=wedges, categories=[dict(id=1, name='wedge')])
    (ZOO / 'keypoints.json').write_text(json.dumps(content), encoding='utf-8')


def segmentation_items(config: Config, rng: np.random.Generator) -> Iterator[dict]:
    config.model.data_preprocessor.size = (64, 80)
    pack = Compose([dict(type='PackSegInputs')])
    while True:
        scene = draw_scene(rng, 64, 80, (16, 44), count=(1, 4))
        labels = np.zeros((64, 80), np.uint8)
        for mask, label in zip(scene.masks, scene.labels):
            labels[mask > 0] = label + 1
        yield pack(dict(img=scene.image, gt_seg_map=labels, img_shape=labels.shape))


def pose_items(config: Config, rng: np.random.Generator) -> Iterator[dict]:
    steps = config.test_dataloader.dataset.pipeline
    pipeline = Compose([*steps[:-1], dict(type='GenerateTarget', encoder=config.codec), steps[-1]])
    while True:
        scene = draw_scene(rng, 96, 128, (20, 48))
        for box in scene.boxes:
            size = box[2:] - box[:2]
            jittered = box + np.tile(size, 2) * rng.uniform(-0.15, 0.15, 4)
            points = keypoints_of(*box[:2], *size)[None].astype(np.float32)
            yield pipeline(
                dict(img=scene.image, bbox=jittered[None], keypoints=points, keypoints_visible=np.ones((1, 4)))
            )


def train(name: str) -> None:
    torch.manual_seed(0)
    config = Config.fromfile(ZOO / name / 'model.py')
    init_default_scope(config.default_scope)
    items = (segmentation_items if config.default_scope == 'mmseg' else pose_items)(config, np.random.default_rng(0))
    pool = [next(items) for _ in range(STEPS * BATCH // 4)]
    model = MODELS.build(config.model).train()
    optimiser = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, total_steps=STEPS)
    for _ in range(STEPS):
        batch = pseudo_collate([pool[index] for index in torch.randint(len(pool), (BATCH,))])
        loss, figures = model.parse_losses(model(**model.data_preprocessor(batch, True), mode='loss'))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
    print(figures)
    torch.save(dict(state_dict=model.state_dict()), ZOO / name / 'model.pth')


if __name__ == '__main__':
    write_labels()
    train(sys.argv[1])
