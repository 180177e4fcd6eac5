"""Causes in the export of SOLO and SOLOv2, which predict masks and no boxes."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.nn import functional

from mmdeploy_parity.explain.causes.detector import MMDET_REWRITERS, HeadCause, RestoredCause, intercept
from mmdeploy_parity.explain.causes.export import SOLO_HEADS, ExportedDetector, Head
from mmdeploy_parity.explain.causes.masks import HOST, nearest_to_image
from mmdeploy_parity.explain.causes.seams import Instances


class BestClassOnly(RestoredCause):
    id = 'best_class_only'
    summary = 'A grid cell proposes only its best class'
    description = 'In the export a cell of the grid proposes only its best class. In mmdet each class over score_thr.'
    source = f'{MMDET_REWRITERS}/dense_heads/solo_head.py and solov2_head.py'
    advice = 'Run with --fix, which selects candidates as mmdet does.'

    def find_head(self, export: ExportedDetector) -> Head | None:
        head = export.head(*SOLO_HEADS)
        return head if head and head.module.num_classes > 1 else None

    def patch(self, head: Head, export: ExportedDetector) -> AbstractContextManager:
        def around(predict: Callable, cls_scores: torch.Tensor, **others: Any) -> Instances:
            best, labels = cls_scores.max(1, keepdim=True)
            return predict(cls_scores=torch.zeros_like(cls_scores).scatter(1, labels, best), **others)

        return intercept(head.module, '_predict_by_feat_single', around)


class MaskResizedOnHost(HeadCause):
    id = 'mask_resized_on_host'
    summary = 'Masks are resized and cut in another way'
    description = (
        "mmdeploy's Python wrapper brings SOLO's masks to the image's size in its own way, and cuts them at 0.5. mmdet "
        'resizes them bilinearly to the input, then to the image, and cuts them at mask_thr.'
    )
    source = HOST
    advice = "Resize the masks in those two steps yourself, or accept it: it moves pixels of a mask's outline."
    step = 'host post-processing'

    def find_head(self, export: ExportedDetector) -> Head | None:
        return next((head for head in export.heads if head.kind in SOLO_HEADS), None)

    def patch(self, head: Head, export: ExportedDetector) -> AbstractContextManager:
        def around(predict: Callable, img_meta: dict, **others: Any) -> Instances:
            sizes = []

            def note(resize: Callable, **arguments: Any) -> torch.Tensor:
                resized = resize(**arguments)
                sizes.append((arguments['input'][0], resized[0]))
                return resized

            with intercept(functional, 'interpolate', note):
                instances = predict(img_meta=img_meta, **others)
            if len(instances):
                instances.masks = _as_on_host(export, *sizes[0], img_meta) >= 0.5
            return instances

        return intercept(head.module, '_predict_by_feat_single', around)


def _as_on_host(export: ExportedDetector, small: torch.Tensor, enlarged: torch.Tensor, meta: dict) -> torch.Tensor:
    """Return the probabilities in the image's pixels, from those at the head's size and at the input's."""
    from mmdeploy.codebase.mmdet.deploy.object_detection_model import End2EndModel

    if export.post_processing.get('export_postprocess_mask'):
        height, width = meta['img_shape'][:2]
        return nearest_to_image(enlarged[:, :height, :width], meta['scale_factor'])
    (height, width), (scale_x, scale_y) = meta['batch_input_shape'], meta['scale_factor']
    boxes = small.new_tensor([0, 0, width, height]) / small.new_tensor([scale_x, scale_y] * 2)
    image_height, image_width = meta['ori_shape'][:2]
    return End2EndModel.postprocessing_masks(boxes.repeat(len(small), 1), small, image_width, image_height)
