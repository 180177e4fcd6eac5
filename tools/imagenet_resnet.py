"""Save timm's ImageNet ResNet-18 as a checkpoint for zoo/resnet18/model.py: python tools/imagenet_resnet.py FILE.pth"""

from __future__ import annotations

import sys
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file


def save_checkpoint(path: Path) -> Path:
    weights = load_file(hf_hub_download('timm/resnet18.a1_in1k', 'model.safetensors'))
    renamed = {f'head.{key}' if key.startswith('fc.') else f'backbone.{key}': value for key, value in weights.items()}
    torch.save(dict(state_dict=renamed), path)
    return path


if __name__ == '__main__':
    save_checkpoint(Path(sys.argv[1]))
