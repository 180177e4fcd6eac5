"""Write the real DISTS image metric as a case for ``tensors``: ``python -m benchmarks.speed.dists FOLDER [GUARD]``.

It needs ``pip install DISTS-pytorch``, and downloads VGG16. GUARD takes the place of the model's guards of 1e-6.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import cv2
import DISTS_pytorch
import numpy as np
import onnx
import torch
from huggingface_hub import hf_hub_download
from onnx import numpy_helper
from safetensors import safe_open
from torchvision.models import vgg

from tools.coco_detr import PHOTOGRAPHS

_INPUTS = ('x', 'y')
_SIDE = 256
_OWN_GUARD = np.float32(1e-6)


def _trained_model() -> torch.nn.Module:
    """The package would download VGG16 from another host, and look for its own weights under ``sys.prefix``."""
    features = vgg.make_layers(vgg.cfgs['D'])
    with safe_open(hf_hub_download('timm/vgg16.tv_in1k', 'model.safetensors'), 'pt') as weights:
        features.load_state_dict({name: weights.get_tensor(f'features.{name}') for name in features.state_dict()})
    with mock.patch('torchvision.models.vgg16', return_value=SimpleNamespace(features=features)):
        model = DISTS_pytorch.DISTS(load_weights=False)
    learnt = torch.load(Path(DISTS_pytorch.__file__).with_name('weights.pt'), map_location='cpu', weights_only=True)
    model.alpha.data, model.beta.data = learnt['alpha'], learnt['beta']
    return model.eval()


def _pairs() -> list[tuple[np.ndarray, np.ndarray]]:
    """Return three photographs in BGR, with a compressed, a blurred and a noisy copy."""
    first, second, third = (cv2.resize(cv2.imread(str(file)), (_SIDE, _SIDE)) for file in PHOTOGRAPHS[-3:])
    compressed = cv2.imdecode(cv2.imencode('.jpg', first, [cv2.IMWRITE_JPEG_QUALITY, 5])[1], cv2.IMREAD_COLOR)
    noisy = np.uint8((third + np.random.default_rng(0).normal(0, 20, third.shape)).clip(0, 255))
    return [(first, compressed), (second, cv2.GaussianBlur(second, (0, 0), 2)), (third, noisy)]


def _replace_guards(file: Path, guard: float) -> None:
    model = onnx.load(file)
    for tensor in (node.attribute[0].t for node in model.graph.node if node.op_type == 'Constant'):
        if np.array_equal(numpy_helper.to_array(tensor), _OWN_GUARD):
            tensor.CopyFrom(numpy_helper.from_array(np.array(guard, np.float32)))
    onnx.save(model, file)


def main(folder: Path, guard: str = '1e-6') -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for number, pair in enumerate(_pairs()):
        # The application passes BGR that it has divided by 255. The model takes RGB from 0 to 1.
        fed = [np.float32(image[None] / 255) for image in pair]
        inputs = [np.ascontiguousarray(array[..., ::-1].transpose(0, 3, 1, 2)) for array in fed]
        np.savez(folder / f'fed_{number}.npz', **dict(zip(_INPUTS, fed)))
        np.savez(folder / f'input_{number}.npz', **dict(zip(_INPUTS, inputs)))
    arguments, file = tuple(map(torch.from_numpy, inputs)), folder / 'model.onnx'
    torch.onnx.export(_trained_model(), arguments, str(file), opset_version=10, input_names=list(_INPUTS))
    _replace_guards(file, float(guard))
    config = dict(target_platform='rk3588', mean_values=[[0] * 3] * 2, std_values=[[255] * 3] * 2)
    settings = dict(config=config, build=dict(do_quantization=False))
    (folder / 'rknn.json').write_text(json.dumps(settings), encoding='utf-8')


if __name__ == '__main__':
    main(Path(sys.argv[1]), *sys.argv[2:])
