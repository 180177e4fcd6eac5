"""Causes that change an instance's mask and leave its box alone."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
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
from mmdeploy_parity.explain.causes.export import ExportedDetector, head_kind, last_stage
from mmdeploy_parity.explain.causes.seams import with_settings
from mmdeploy_parity.models.reference import Imitation

HOST = 'mmdeploy/codebase/mmdet/deploy/object_detection_model.py'


def _exports_masks(export: ExportedDetector) -> bool:
    return len(export.deployment.ir_config.get('output_names', ())) > 2


def _roi_mask_head(export: ExportedDetector) -> Any:
    """Return the mask head that pastes the masks, which in a cascade is the last."""
    return last_stage(export.module('roi_head.mask_head')) if _exports_masks(export) else None


def _pastes_in_graph(export: ExportedDetector) -> bool:
    return _roi_mask_head(export) is not None and export.post_processing.get('export_postprocess_mask', False)


def nearest_to_image(masks: torch.Tensor, scale_factor: tuple[float, float]) -> torch.Tensor:
    """Undo the pipeline's resize of (n, height, width) masks by repeating pixels, as mmdeploy's wrapper does."""
    size = math.ceil(masks.shape[1] / scale_factor[1]), math.ceil(masks.shape[2] / scale_factor[0])
    return functional.interpolate(masks[None], size=size)[0]


def _uncropped_condinst(model: Any) -> AbstractContextManager:
    """CondInst cuts the padding off its masks. The export leaves it on, so the wrapper repeats other pixels."""
    if head_kind(getattr(model, 'bbox_head', None)) != 'CondInstBboxHead':
        return nullcontext()

    def around(predict: Callable, img_meta: dict, **others: Any) -> torch.Tensor:
        return predict(img_meta={**img_meta, 'img_shape': img_meta['batch_input_shape']}, **others)

    return intercept(model.mask_head, '_predict_by_feat_single', around)


class MaskThrFixed(DetectorCause):
    id = 'mask_thr_fixed'
    summary = 'Masks are cut at 0.5, not at mask_thr_binary'
    description = "mmdeploy's Python wrapper cuts masks at 0.5, whatever the model's mask_thr_binary says."
    source = HOST
    advice = "Cut the model's mask output at mask_thr_binary in your application, or accept the difference."
    step = 'host post-processing'

    def locate(self, export: ExportedDetector) -> str | None:
        differs = export.heads and export.heads[-1].test_cfg.get('mask_thr_binary', 0.5) != 0.5
        return 'End2EndModel' if differs and _exports_masks(export) and not _pastes_in_graph(export) else None

    def imitate(self, export: ExportedDetector) -> Imitation:
        return Imitation(self.id, patch=lambda _: with_settings(export.heads[-1].live_cfg, mask_thr_binary=0.5))

    def config_warning(self, export: ExportedDetector) -> str | None:
        return f'mmdeploy cuts masks at 0.5, not at mask_thr_binary={export.heads[-1].test_cfg.mask_thr_binary:g}'


class MaskResizedNearest(DetectorCause):
    id = 'mask_resized_nearest'
    summary = 'Masks are enlarged by repeating pixels'
    description = (
        "The export makes masks at the size of its input, and mmdeploy's Python wrapper enlarges them by repeating "
        "pixels. mmdet draws them smoothly at the image's own size."
    )
    source = HOST
    advice = 'For an R-CNN, set export_postprocess_mask=False. Otherwise resize bilinearly yourself, or accept it.'
    step = 'host post-processing'

    def locate(self, export: ExportedDetector) -> str | None:
        kinds = {head.kind for head in export.heads}
        whole_image_masks = _exports_masks(export) and kinds & {'CondInstBboxHead', 'RTMDetInsHead'}
        return 'End2EndModel' if whole_image_masks or _pastes_in_graph(export) else None

    def imitate(self, export: ExportedDetector) -> Imitation:
        # The wrapper cuts the padding off only those masks that the graph pasted.
        crops = _pastes_in_graph(export)

        def around(predict: Callable, batch_inputs: Any, batch_data_samples: list, **_: Any) -> list:
            with _uncropped_condinst(export.model):
                samples = predict(batch_inputs, batch_data_samples, rescale=False)
            for sample in samples:
                instances, (scale_x, scale_y) = sample.pred_instances, sample.scale_factor
                instances.bboxes = instances.bboxes / instances.bboxes.new_tensor([scale_x, scale_y] * 2)
                masks = instances.masks[:, : sample.img_shape[0], : sample.img_shape[1]] if crops else instances.masks
                if len(masks):
                    instances.masks = nearest_to_image(masks.float(), sample.scale_factor).bool()
            return samples

        return Imitation(self.id, patch=lambda model: intercept(model, 'predict', around))


class EmptyBoxMask(DetectorCause):
    id = 'empty_box_mask'
    summary = 'The mask of an empty box covers the whole image'
    description = (
        "For a box with no width or no height, mmdeploy's Python wrapper spreads the mask across the whole image. On "
        'the CPU, mmdet keeps it within a pixel of the box.'
    )
    source = HOST
    advice = 'Drop the boxes that have no area in your application, or accept it.'
    step = 'host post-processing'

    def locate(self, export: ExportedDetector) -> str | None:
        return 'End2EndModel' if _roi_mask_head(export) is not None and not _pastes_in_graph(export) else None

    def imitate(self, export: ExportedDetector) -> Imitation:
        from mmdet.models.roi_heads.mask_heads import fcn_mask_head

        def paste(original: Callable, boxes: torch.Tensor, **others: Any) -> Any:
            if (boxes[:, :2] == boxes[:, 2:]).any():
                others['skip_empty'] = False
            return original(boxes=boxes, **others)

        return Imitation(self.id, patch=lambda _: intercept(fcn_mask_head, '_do_paste_mask', paste))


class CascadeMaskLogitMean(DetectorCause):
    id = 'cascade_mask_logit_mean'
    summary = 'Mask logits are averaged, not probabilities'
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
