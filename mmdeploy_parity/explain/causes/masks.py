"""Causes that change an instance's mask and leave its box alone."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import functional

from mmdeploy_parity.explain.causes.base import NoRepair, Repair
from mmdeploy_parity.explain.causes.detector import (
    MMDET_REWRITERS,
    DetectorCause,
    faithful_repair,
    intercept,
)
from mmdeploy_parity.explain.causes.export import ExportedDetector, last_stage
from mmdeploy_parity.explain.causes.seams import with_settings
from mmdeploy_parity.registry import CAUSES
from mmdeploy_parity.runners.reference import Imitation

_HOST = 'mmdeploy/codebase/mmdet/deploy/object_detection_model.py'


def _exports_masks(export: ExportedDetector) -> bool:
    return len(export.deployment.ir_config.get('output_names', ())) > 2


def _roi_mask_head(export: ExportedDetector) -> Any:
    """Return the mask head that pastes the masks, which in a cascade is the last."""
    return last_stage(export.module('roi_head.mask_head')) if _exports_masks(export) else None


def _pastes_in_graph(export: ExportedDetector) -> bool:
    return _roi_mask_head(export) is not None and export.post_processing.get('export_postprocess_mask', False)


@CAUSES.register_module('mask_thr_fixed')
class MaskThrFixed(DetectorCause):
    id = 'mask_thr_fixed'
    description = "mmdeploy's Python wrapper cuts masks at 0.5, whatever the model's mask_thr_binary says."
    source = _HOST
    advice = "Cut the model's mask output at mask_thr_binary in your application, or accept the difference."
    step = 'host post-processing'

    def locate(self, export: ExportedDetector) -> str | None:
        differs = export.heads and export.heads[-1].test_cfg.get('mask_thr_binary', 0.5) != 0.5
        return 'End2EndModel' if differs and _exports_masks(export) and not _pastes_in_graph(export) else None

    def imitate(self, export: ExportedDetector) -> Imitation:
        return Imitation(self.id, patch=lambda _: with_settings(export.heads[-1].live_cfg, mask_thr_binary=0.5))

    def foretell(self, export: ExportedDetector) -> str | None:
        return f'mmdeploy cuts masks at 0.5, not at mask_thr_binary={export.heads[-1].test_cfg.mask_thr_binary:g}'


@CAUSES.register_module('mask_resized_nearest')
class MaskResizedNearest(DetectorCause):
    id = 'mask_resized_nearest'
    description = (
        "The export makes masks at the size of its input, and mmdeploy's Python wrapper enlarges them by repeating "
        "pixels. mmdet draws them smoothly at the image's own size."
    )
    source = _HOST
    advice = 'For an R-CNN, set export_postprocess_mask=False. Otherwise resize bilinearly yourself, or accept it.'
    step = 'host post-processing'

    def locate(self, export: ExportedDetector) -> str | None:
        whole_image_masks = _exports_masks(export) and export.head('RTMDetInsHead')
        return 'End2EndModel' if whole_image_masks or _pastes_in_graph(export) else None

    def imitate(self, export: ExportedDetector) -> Imitation:
        # The wrapper cuts the padding off only those masks that the graph pasted.
        crops = _pastes_in_graph(export)

        def around(predict: Callable, batch_inputs: Any, batch_data_samples: list, **_: Any) -> list:
            samples = predict(batch_inputs, batch_data_samples, rescale=False)
            for sample in samples:
                instances, (scale_x, scale_y) = sample.pred_instances, sample.scale_factor
                instances.bboxes = instances.bboxes / instances.bboxes.new_tensor([scale_x, scale_y] * 2)
                masks = instances.masks[:, : sample.img_shape[0], : sample.img_shape[1]] if crops else instances.masks
                if len(masks):
                    size = math.ceil(masks.shape[1] / scale_y), math.ceil(masks.shape[2] / scale_x)
                    instances.masks = functional.interpolate(masks[None].float(), size=size)[0].bool()
            return samples

        return Imitation(self.id, patch=lambda model: intercept(model, 'predict', around))


@CAUSES.register_module('cascade_mask_logit_mean')
class CascadeMaskLogitMean(DetectorCause):
    id = 'cascade_mask_logit_mean'
    description = "The export averages the cascade stages' mask logits. mmdet averages their probabilities."
    source = f'{MMDET_REWRITERS}/roi_heads/cascade_roi_head.py'
    advice = 'Run with --fix, which averages the probabilities.'

    def locate(self, export: ExportedDetector) -> str | None:
        from mmdet.models.roi_heads import CascadeRoIHead

        predict_mask = getattr(type(export.module('roi_head')), 'predict_mask', None)
        applies = predict_mask is CascadeRoIHead.predict_mask and _roi_mask_head(export) is not None
        return 'roi_head.mask_head' if applies and export.nms_head else None

    def repair(self, export: ExportedDetector) -> Repair | NoRepair:
        return faithful_repair(export, export.nms_head)

    def rewritten_function(self, export: ExportedDetector) -> str | None:
        return 'CascadeRoIHead.predict_mask'

    def imitate(self, export: ExportedDetector) -> Imitation:
        @contextmanager
        def patch(model: Any) -> Iterator[None]:
            logits: list[torch.Tensor] = []

            def keep_logits(forward: Callable, **arguments: Any) -> dict:
                results = forward(**arguments)
                logits.append(results['mask_preds'])
                return results

            def paste_their_mean(predict: Callable, **arguments: Any) -> list:
                return predict(**{**arguments, 'mask_preds': [torch.stack(logits).mean(0)], 'activate_map': False})

            forward = intercept(model.roi_head, '_mask_forward', keep_logits)
            with forward, intercept(_roi_mask_head(export), 'predict_by_feat', paste_their_mean):
                yield

        return Imitation(self.id, patch=patch)
