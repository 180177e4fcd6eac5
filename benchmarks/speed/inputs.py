"""Make the images and the models that the jobs run on: ``python -m benchmarks.speed.inputs KIND FOLDER [COUNT]``.

It is a process of its own, since a child's peak memory starts from its parent's.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path

import cv2
import mmdet
import numpy as np
import torch
from mmdet.registry import MODELS
from mmdet.utils import register_all_modules
from mmengine import Config

from mmdeploy_parity.files import write_text
from tests.test_real_models import ocr_case, written
from tools import coco_detr
from zoo.training.scenes import write_test_set

# Common sizes of COCO's photographs, as (width, height).
_SIZES = ((640, 480), (640, 427), (480, 640))
_CLASS_GAIN = 10


def scenes(folder: Path, count: str) -> None:
    write_test_set(folder, seed=11, count=int(count))


def detr(folder: Path, count: str) -> None:
    """Write the model, and crops of the photographs, half of them mirrored."""
    coco_detr.prepare(folder)
    _write_crops(folder, count)


def hrnet(folder: Path, count: str) -> None:
    """Write mmdet's Faster R-CNN HRNet-w18 with seeded weights, set so that it finds some boxes in each photograph."""
    folder.mkdir(parents=True)
    _write_crops(folder, count)
    stock = Path(mmdet.__file__).parent / '.mim/configs/hrnet/faster-rcnn_hrnetv2p-w18-1x_coco.py'
    write_text(folder / 'model.py', f'_base_ = [{str(stock)!r}]\n')
    config = Config.fromfile(folder / 'model.py')
    register_all_modules()
    torch.manual_seed(0)
    model = MODELS.build(config.model)
    # Without statistics of real pixels, the signal explodes over so many layers.
    pixels = torch.from_numpy(cv2.imread(str(folder / 'images/00.jpg'))).permute(2, 0, 1)
    for norm in model.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.momentum, norm.training = 1.0, True
    with torch.no_grad():
        model.extract_feat(model.data_preprocessor(dict(inputs=[pixels]))['inputs'])
        model.roi_head.bbox_head.fc_cls.weight.mul_(_CLASS_GAIN)
    torch.save(dict(state_dict=model.state_dict()), folder / 'model.pth')


def ocr(folder: Path, count: str) -> None:
    """Write PP-OCRv4's recogniser, which int8 harms, with lines of text to test and to calibrate on."""
    folder.mkdir(parents=True)
    lines = [written(number, 48, 320) for number in range(int(count) + 20)]
    ocr_case(folder, 'rec', lines[20:], lines[:20])


def _write_crops(folder: Path, count: str) -> None:
    (folder / 'images').mkdir()
    rng = np.random.default_rng(0)
    for number in range(int(count)):
        photograph = cv2.imread(str(coco_detr.PHOTOGRAPHS[number % len(coco_detr.PHOTOGRAPHS)]))
        top, left = (int(rng.integers(side // 5)) for side in photograph.shape[:2])
        crop = cv2.resize(photograph[top:, left:], _SIZES[number % len(_SIZES)])
        cv2.imwrite(str(folder / 'images' / f'{number:02d}.jpg'), cv2.flip(crop, 1) if number % 2 else crop)


def tensors(folder: Path, count: str) -> None:
    """Write a model with 3 MB of outputs for an image, crops of the photographs, and those with reversed channels."""
    for name in ('images', 'reversed'):
        (folder / name).mkdir(parents=True)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3, 2, 1), torch.nn.ReLU(), torch.nn.Conv2d(8, 8, 1))
    torch.onnx.export(model, torch.zeros(1, 3, 640, 640), str(folder / 'model.onnx'))
    config = dict(target_platform='rk3588', mean_values=[[0] * 3], std_values=[[255] * 3])
    (folder / 'rknn.json').write_text(json.dumps(dict(config=config)), encoding='utf-8')
    for number in range(int(count)):
        photograph = cv2.imread(str(coco_detr.PHOTOGRAPHS[number % len(coco_detr.PHOTOGRAPHS)]))
        crop = cv2.resize(photograph[number // 2 :, number // 2 :], (640, 640))
        cv2.imwrite(str(folder / 'images' / f'{number:03d}.png'), crop)
        cv2.imwrite(str(folder / 'reversed' / f'{number:03d}.png'), crop[..., ::-1])


if __name__ == '__main__':
    globals()[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
