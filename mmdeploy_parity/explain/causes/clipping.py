"""Causes that give boxes another extent than mmdet gives them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from mmdeploy_parity.explain.causes.base import NoRepair, Repair
from mmdeploy_parity.explain.causes.detector import (
    MMDET_REWRITERS,
    DetectorCause,
    RestoredCause,
    faithful_repair,
    intercept,
    marked_letterbox,
)
from mmdeploy_parity.explain.causes.export import MMYOLO_HEAD, SOLO_HEADS, ExportedDetector, Head
from mmdeploy_parity.explain.causes.padding import padding_is_recognisable
from mmdeploy_parity.models.reference import Imitation
from mmdeploy_parity.upstream.patching import replaced

_UNCLIPPED_IN_EXPORT_ALONE = ('CondInstBboxHead', 'RTMDetHead', 'RTMDetInsHead')
_NEVER_CLIPPED_IN_EXPORT = (
    'CenterNetHead',
    'YOLOV3Head',
    'YOLOXHead',
    MMYOLO_HEAD,
    *SOLO_HEADS,
    *_UNCLIPPED_IN_EXPORT_ALONE,
)
_REWRITTEN_DETECTORS = (
    'DetectionTransformer',
    'SingleStageDetector',
    'SingleStageInstanceSegmentor',
    'TwoStageDetector',
)


class ClipToPadded(DetectorCause):
    id = 'clip_to_padded'
    summary = 'Boxes are clipped to the padded input, not the image'
    description = (
        'The export knows only the size of the padded input tensor, so it clips proposals and boxes to that, where '
        'mmdet clips them to the image. Boxes at the right and bottom edges reach into the padding.'
    )
    source = f'{MMDET_REWRITERS}/detectors/'
    advice = 'Run with --fix, which finds the edge of the image inside the graph.'

    def locate(self, export: ExportedDetector) -> str | None:
        head = self._last_clipping_head(export)
        return head.path if head else None

    def repair(self, export: ExportedDetector) -> Repair | NoRepair:
        return faithful_repair(export, self._last_clipping_head(export))

    @staticmethod
    def _last_clipping_head(export: ExportedDetector) -> Head | None:
        # A faithful export has it too, if its padding looks like a black border.
        padding_shows = padding_is_recognisable(export.deployment.model_cfg.model.get('data_preprocessor') or {})
        heads = export.stock_heads if padding_shows else export.heads
        return next((head for head in heads[::-1] if head.kind not in _NEVER_CLIPPED_IN_EXPORT), None)

    def rewritten_function(self, export: ExportedDetector) -> str | None:
        bases = (base.__name__ for base in type(export.model).__mro__)
        return next((f'{name}.forward' for name in bases if name in _REWRITTEN_DETECTORS), None)

    def imitate(self, export: ExportedDetector) -> Imitation:
        return Imitation(self.id, patch=self._patch)

    @contextmanager
    def _patch(self, model: Any) -> Iterator[None]:
        from mmdet.models.roi_heads.mask_heads import fcn_mask_head

        def see_padding_as_image(predict: Callable, batch_inputs: Any, batch_data_samples: list, **others: Any) -> Any:
            true_metas = [sample.metainfo for sample in batch_data_samples]
            for sample in batch_data_samples:
                sample.set_metainfo({'img_shape': tuple(batch_inputs.shape[2:])})

            def crop_to_image(segment: Callable, **arguments: Any) -> Any:
                return segment(**{**arguments, 'batch_img_metas': true_metas})

            with ExitStack() as stack:
                # The host crops a panoptic model's map of stuff, and it knows the image's size.
                if getattr(model, 'semantic_head', None) is not None:
                    stack.enter_context(intercept(model.semantic_head, 'predict', crop_to_image))
                return predict(batch_inputs, batch_data_samples, **others)

        def paste(original: Callable, boxes: Any, img_h: int, img_w: int, **others: Any) -> Any:
            # mmdet's shortcut raises for a box that lies wholly in the padding.
            if (boxes[:, 0] >= img_w).any() or (boxes[:, 1] >= img_h).any():
                others['skip_empty'] = False
            return original(boxes=boxes, img_h=img_h, img_w=img_w, **others)

        with intercept(model, 'predict', see_padding_as_image), intercept(fcn_mask_head, '_do_paste_mask', paste):
            yield


class BoxesNotClipped(RestoredCause):
    id = 'boxes_not_clipped'
    summary = 'Boxes are not clipped to the image'
    description = (
        'The export does not clip boxes to the image, as PyTorch does, so boxes at an edge are larger. mmdet clips '
        'before NMS, which then keeps other boxes too. mmyolo clips after it.'
    )
    source = f'{MMDET_REWRITERS}/dense_heads/rtmdet_head.py and others, and mmyolo/deploy/'
    advice = "Run with --fix. Clipping the results yourself is enough only for mmyolo's heads."

    def find_head(self, export: ExportedDetector) -> Head | None:
        # A faithful export of mmyolo has it too, unless it can tell the letterbox's bars.
        knows_bars = 'letterbox_colour' in export.deployment.deploy_cfg.codebase_config
        heads = export.stock_heads if knows_bars else export.heads
        of_mmyolo = next((head for head in heads if head.kind == MMYOLO_HEAD), None)
        return of_mmyolo or export.head(*_UNCLIPPED_IN_EXPORT_ALONE)

    def repair(self, export: ExportedDetector) -> Repair | NoRepair:
        head = self.find_head(export)
        if head and head.kind == MMYOLO_HEAD and marked_letterbox(export) is None:
            return NoRepair(
                'The graph cannot tell where the image ends: this pipeline resizes and pads in one step, so its bars '
                'cannot be marked. Clip the boxes in your application.'
            )
        return super().repair(export)

    def patch(self, head: Head, export: ExportedDetector) -> AbstractContextManager:
        if head.kind != MMYOLO_HEAD:
            return replaced(head.module.bbox_coder, 'clip_border', False)

        def around(predict: Callable, batch_img_metas: list, **others: Any) -> list:
            unclipped = []

            def keep_corners(post_process: Callable, **arguments: Any) -> Any:
                instances = post_process(**arguments)
                unclipped.append((instances, instances.bboxes.clone()))
                return instances

            with intercept(head.module, '_bbox_post_process', keep_corners):
                results = predict(batch_img_metas=batch_img_metas, **others)
            for instances, boxes in unclipped:
                # After a letterbox, mmdeploy's wrapper does clip at the left and the top.
                instances.bboxes = boxes.clamp(min=0) if 'pad_param' in batch_img_metas[0] else boxes
            return results

        return intercept(head.module, 'predict_by_feat', around)


class ClampNegativeCoords(DetectorCause):
    id = 'clamp_negative_coords'
    summary = 'Negative coordinates are set to 0'
    description = (
        "Where the pipeline pads an image on all sides, mmdeploy's Python wrapper sets negative coordinates to 0. "
        'mmdet leaves them.'
    )
    source = 'mmdeploy/codebase/mmdet/deploy/object_detection_model.py'
    advice = 'Accept it: it happens outside the model file, and only moves corners onto the image.'
    step = 'host post-processing'

    def locate(self, export: ExportedDetector) -> str | None:
        packed = export.deployment.model_cfg.test_pipeline[-1].get('meta_keys', ())
        if export.deployment.decodes_on_host or any(head.kind == MMYOLO_HEAD for head in export.heads):
            return None  # There the wrapper does not clamp, or PyTorch does too.
        return 'End2EndModel' if export.heads and {'border', 'pad_param'} & set(packed) else None

    def imitate(self, export: ExportedDetector) -> Imitation:
        def clamp(predict: Callable, **arguments: Any) -> list:
            samples = predict(**arguments)
            for sample in samples:
                if {'border', 'pad_param'} & set(sample.metainfo_keys()):
                    sample.pred_instances.bboxes = sample.pred_instances.bboxes.clamp(min=0)
            return samples

        return Imitation(self.id, patch=lambda model: intercept(model, 'predict', clamp))
