"""DETR-R50 with its authors' COCO weights as an mmdet model, and photographs in which it finds objects.

The weights are ``facebook/detr-resnet-50`` on Hugging Face, which holds the same network under other names.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import mmdet
import skimage
import torch
from huggingface_hub import hf_hub_download
from mmdet.registry import MODELS
from mmdet.utils import register_all_modules
from mmengine import Config
from safetensors.torch import load_file

from mmdeploy_parity.files import replacing, write_text

REPOSITORY = 'facebook/detr-resnet-50'
PHOTOGRAPHS = [
    Path(skimage.__file__).parent / 'data' / f'{name}.png'
    for name in ('astronaut', 'camera', 'chelsea', 'coffee', 'motorcycle_left')
]
# COCO's category ids, with their gaps.
_CLASS_COUNT = 91
# Applied in order, from the hub's names to mmdet's.
_RENAMES = (
    (r'^model\.', ''),
    (r'^backbone\.conv_encoder\.model\.', 'backbone.'),
    (r'^input_projection\.', 'neck.convs.0.conv.'),
    (r'^query_position_embeddings\.', 'query_embedding.'),
    (r'^decoder\.layernorm\.', 'decoder.post_norm.'),
    (r'\.self_attn_layer_norm\.', '.norms.0.'),
    (r'\.encoder_attn_layer_norm\.', '.norms.1.'),
    (r'^(encoder\..*)\.final_layer_norm\.', r'\1.norms.1.'),
    (r'^(decoder\..*)\.final_layer_norm\.', r'\1.norms.2.'),
    (r'\.self_attn\.', '.self_attn.attn.'),
    (r'\.encoder_attn\.', '.cross_attn.attn.'),
    (r'\.fc1\.', '.ffn.layers.0.0.'),
    (r'\.fc2\.', '.ffn.layers.1.'),
    (r'^class_labels_classifier\.', 'bbox_head.fc_cls.'),
    (r'^bbox_predictor\.layers\.0\.', 'bbox_head.reg_ffn.layers.0.0.'),
    (r'^bbox_predictor\.layers\.1\.', 'bbox_head.reg_ffn.layers.1.'),
    (r'^bbox_predictor\.layers\.2\.', 'bbox_head.fc_reg.'),
)


class ModelFiles(NamedTuple):
    model_cfg: Path
    checkpoint: Path


def to_mmdet_weights(weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Rename the tensors, and join each attention's query, key and value projections as PyTorch keeps them."""
    renamed = {}
    for key, tensor in weights.items():
        for pattern, replacement in _RENAMES:
            key = re.sub(pattern, replacement, key)
        renamed[key] = tensor
    for key in [key for key in renamed if '.q_proj.' in key]:
        attention, kind = key.split('.q_proj.')
        parts = [renamed.pop(f'{attention}.{part}_proj.{kind}') for part in 'qkv']
        renamed[f'{attention}.in_proj_{kind}'] = torch.cat(parts)
    return renamed


def model_config(scale: tuple[int, int]) -> Config:
    """Return mmdet's own config, for these weights and this test scale."""
    config = Config.fromfile(Path(mmdet.__file__).parent / '.mim/configs/detr/detr_r50_8xb2-150e_coco.py')
    config.model.backbone.init_cfg = None
    config.model.bbox_head.num_classes = _CLASS_COUNT
    for pipeline in (config.test_pipeline, config.test_dataloader.dataset.pipeline):
        next(step for step in pipeline if step.type == 'Resize').scale = scale
    return config


def prepare(folder: Path, scale: tuple[int, int] = (640, 480)) -> ModelFiles:
    """Write the model config and, unless it is there already, the checkpoint."""
    files, config = ModelFiles(folder / 'detr_r50.py', folder / 'detr_r50.pth'), model_config(scale)
    write_text(files.model_cfg, config.pretty_text)
    if files.checkpoint.exists():
        return files
    names = json.loads(Path(hf_hub_download(REPOSITORY, 'config.json')).read_bytes())['id2label']
    classes = [names.get(str(index), 'N/A') for index in range(_CLASS_COUNT)]
    register_all_modules()
    model = MODELS.build(config.model)
    # Strict, so that a tensor with no place, or a place with no tensor, is an error.
    model.load_state_dict(to_mmdet_weights(load_file(hf_hub_download(REPOSITORY, 'model.safetensors'))))
    with replacing(files.checkpoint) as partial, open(partial, 'wb') as stream:
        torch.save(dict(state_dict=model.state_dict(), meta=dict(dataset_meta=dict(classes=classes))), stream)
    return files
