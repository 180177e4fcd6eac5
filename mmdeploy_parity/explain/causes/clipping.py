"""Causes that give boxes another extent than mmdet gives them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from mmdeploy_parity.explain.causes.base import NoRepair, Repair
from mmdeploy_parity.explain.causes.detector import (
    MMDET_REWRITERS,
    DetectorCause,
    RestoredCause,
    faithful_repair,
    intercept,
)
from mmdeploy_parity.explain.causes.export import ExportedDetector, Head
from mmdeploy_parity.explain.causes.padding import padding_is_recognisable
from mmdeploy_parity.registry import CAUSES
from mmdeploy_parity.runners.reference import Imitation
from mmdeploy_parity.upstream.patching import replaced

_NEVER_CLIPPED_IN_EXPORT = ('CenterNetHead', 'RTMDetHead', 'RTMDetInsHead', 'YOLOV3Head', 'YOLOXHead')
_REWRITTEN_DETECTORS = (
    'DetectionTransformer',
    'SingleStageDetector',
    'SingleStageInstanceSegmentor',
    'TwoStageDetector',
)


@CAUSES.register_module('clip_to_padded')
class ClipToPadded(DetectorCause):
    id = 'clip_to_padded'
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
            for sample in batch_data_samples:
                sample.set_metainfo({'img_shape': tuple(batch_inputs.shape[2:])})
            return predict(batch_inputs, batch_data_samples, **others)

        def paste(original: Callable, boxes: Any, img_h: int, img_w: int, **others: Any) -> Any:
            # mmdet's shortcut raises for a box that lies wholly in the padding.
            if (boxes[:, 0] >= img_w).any() or (boxes[:, 1] >= img_h).any():
                others['skip_empty'] = False
            return original(boxes=boxes, img_h=img_h, img_w=img_w, **others)

        with intercept(model, 'predict', see_padding_as_image), intercept(fcn_mask_head, '_do_paste_mask', paste):
            yield


@CAUSES.register_module('boxes_not_clipped')
class BoxesNotClipped(RestoredCause):
    id = 'boxes_not_clipped'
    description = (
        'The export does not clip boxes to the image, as mmdet does. Boxes at an edge are larger, and so overlap '
        'differently in NMS, which keeps some that mmdet removes.'
    )
    source = f'{MMDET_REWRITERS}/dense_heads/rtmdet_head.py'
    advice = 'Run with --fix. Clipping the results afterwards does not undo what NMS did.'

    def find_head(self, export: ExportedDetector) -> Head | None:
        return export.head('RTMDetHead', 'RTMDetInsHead')

    def patch(self, head: Head, export: ExportedDetector) -> AbstractContextManager:
        return replaced(head.module.bbox_coder, 'clip_border', False)


@CAUSES.register_module('clamp_negative_coords')
class ClampNegativeCoords(DetectorCause):
    id = 'clamp_negative_coords'
    description = (
        "Where the pipeline pads an image on all sides, mmdeploy's Python wrapper sets negative coordinates to 0. "
        'mmdet leaves them.'
    )
    source = 'mmdeploy/codebase/mmdet/deploy/object_detection_model.py'
    advice = 'Accept it: it happens outside the model file, and only moves corners onto the image.'
    step = 'host post-processing'

    def locate(self, export: ExportedDetector) -> str | None:
        packed = export.deployment.model_cfg.test_pipeline[-1].get('meta_keys', ())
        return 'End2EndModel' if export.heads and {'border', 'pad_param'} & set(packed) else None

    def imitate(self, export: ExportedDetector) -> Imitation:
        def clamp(predict: Callable, **arguments: Any) -> list:
            samples = predict(**arguments)
            for sample in samples:
                if {'border', 'pad_param'} & set(sample.metainfo_keys()):
                    sample.pred_instances.bboxes = sample.pred_instances.bboxes.clamp(min=0)
            return samples

        return Imitation(self.id, patch=lambda model: intercept(model, 'predict', clamp))
