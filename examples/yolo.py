"""Write a small trained detector in the form of Ultralytics' YOLOv8 export: python examples/yolo.py FOLDER

The folder gets model.onnx, int8 settings in rknn.json, and three programs as people write them: convert.py, a board's
demo.py with two mistakes, and app.py, which forgets to turn BGR into RGB.
The weights are those of the zoo's YOLOX, so this script needs mmdet. Checking its files does not.
"""

from __future__ import annotations

import json
import shutil
import sys
from pathlib import Path

import onnx
import torch

ZOO = Path(__file__).resolve().parents[1] / 'zoo'
SIDE, STRIDES, CLASSES = 192, (8, 16, 32), ('box', 'disc', 'wedge')


class Detector(torch.nn.Module):
    """Takes RGB from 0 to 1, and gives a column for each cell: the centre, the size and a score for each class."""

    def __init__(self) -> None:
        from mmdet.apis import init_detector

        super().__init__()
        self.model = init_detector(str(ZOO / 'yolox/model.py'), str(ZOO / 'yolox/model.pth'), device='cpu')
        # It was trained on BGR from 0 to 255, which its first convolution can make up for.
        weight = self.model.backbone.stem.conv.conv.weight
        weight.data = weight.data.unflatten(1, (4, 3)).flip(2).flatten(1, 2) * 255

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        levels = []
        for stride, classes, boxes, objectness in zip(STRIDES, *self.model(images)):
            steps = torch.arange(SIDE // stride, dtype=torch.float32)
            cells = torch.stack(torch.meshgrid(steps, steps, indexing='xy'))
            centres, sizes = (boxes[:, :2] + cells) * stride, boxes[:, 2:].clamp(max=4).exp() * stride
            levels.append([part.flatten(2) for part in (centres, sizes, classes.sigmoid() * objectness.sigmoid())])
        return torch.cat([torch.cat(parts, 2) for parts in zip(*levels)], 1)


def write(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    file, names = str(folder / 'model.onnx'), dict(input_names=['images'], output_names=['output0'])
    torch.onnx.export(Detector().eval(), torch.zeros(1, 3, SIDE, SIDE), file, opset_version=13, **names)
    model = onnx.load(file)
    onnx.helper.set_model_props(model, dict(task='detect', names=str(dict(enumerate(CLASSES))), imgsz=str([SIDE] * 2)))
    onnx.save(model, file)
    images = ''.join(f'{image}\n' for image in sorted((ZOO / 'calibration').iterdir()))
    (folder / 'calibration.txt').write_text(images, encoding='utf-8')
    config = dict(target_platform='rk3588', mean_values=[[0, 0, 0]], std_values=[[255, 255, 255]])
    settings = dict(config=config, build=dict(do_quantization=True, dataset='calibration.txt'))
    (folder / 'rknn.json').write_text(json.dumps(settings, indent=2), encoding='utf-8')
    for name in ('convert.py', 'demo.py', 'app.py'):
        shutil.copyfile(Path(__file__).with_name(f'yolo_{name}'), folder / name)


if __name__ == '__main__':
    write(Path(sys.argv[1]))
