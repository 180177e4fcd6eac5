"""Causes in the exported NMS, which has settings and limits of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from mmengine import ConfigDict

from mmdeploy_parity.explain.causes.base import NoRepair, Repair
from mmdeploy_parity.explain.causes.detector import (
    MMDET_REWRITERS,
    UNLIMITED,
    DetectorCause,
    RestoredCause,
    intercept,
)
from mmdeploy_parity.explain.causes.export import DEAF_TO_NMS_TYPE, HOST_NMS, MMYOLO_HEAD, ExportedDetector, Head
from mmdeploy_parity.explain.causes.seams import Instances, after_nms, before_nms, top_indices, with_settings
from mmdeploy_parity.models.reference import Imitation

_SOURCE = 'mmdeploy/mmcv/ops/nms.py'
_SETTINGS = 'codebase_config.post_processing'
_NO_CLASS_CAP = 100_000


def _capped_head(export: ExportedDetector) -> Head | None:
    """Return the last head, if its NMS obeys the deploy config's caps."""
    head = export.nms_head
    return head if head and head.kind != HOST_NMS else None


class _NmsCause(RestoredCause):
    source = _SOURCE

    def find_head(self, export: ExportedDetector) -> Head | None:
        return export.nms_head


class ClassAgnosticIgnored(_NmsCause):
    id = 'class_agnostic_ignored'
    summary = 'NMS runs within each class, not over all classes'
    description = (
        'The model asks for one NMS over all classes. The export suppresses within each class, so an object can get '
        'a box for each of several classes.'
    )
    advice = 'Run with --fix, which exports a class-agnostic NMS.'

    def find_head(self, export: ExportedDetector) -> Head | None:
        head = export.nms_head
        return head if head and head.test_cfg.get('nms', {}).get('class_agnostic') else None

    def patch(self, head: Head, export: ExportedDetector) -> AbstractContextManager:
        return with_settings(head.live_cfg.nms, class_agnostic=False)

    def warn(self, head: Head, export: ExportedDetector) -> str | None:
        return 'the export ignores class_agnostic=True'


class NmsOptionsIgnored(_NmsCause):
    id = 'nms_options_ignored'
    summary = 'NMS ignores all settings but iou_threshold'
    description = 'Of the NMS settings the export reads only iou_threshold: not offset, score_threshold or max_num.'
    advice = 'Run with --fix, or express the setting through score_thr and max_per_img.'
    _NEUTRAL = dict(offset=0, score_threshold=0, max_num=-1)

    def find_head(self, export: ExportedDetector) -> Head | None:
        head = export.nms_head
        return head if head and self._ignored(head) else None

    def patch(self, head: Head, export: ExportedDetector) -> AbstractContextManager:
        return with_settings(head.live_cfg.nms, **self._NEUTRAL)

    def warn(self, head: Head, export: ExportedDetector) -> str | None:
        return f"the export ignores the NMS's {' and '.join(self._ignored(head))}"

    def _ignored(self, head: Head) -> list[str]:
        return [
            key for key, neutral in self._NEUTRAL.items() if head.test_cfg.get('nms', {}).get(key, neutral) != neutral
        ]


class NmsTypeIgnored(_NmsCause):
    id = 'nms_type_ignored'
    summary = "Plain NMS replaces the model's own kind"
    description = 'The model asks for another kind of NMS, such as soft_nms. The export runs the plain one.'
    advice = "Accept it, or set type='nms' in the test_cfg and measure the accuracy again."
    nesting = -1
    _OF_PLAIN_NMS = ('iou_threshold', 'class_agnostic', 'offset', 'score_threshold', 'max_num')

    def find_head(self, export: ExportedDetector) -> Head | None:
        head = export.head(*DEAF_TO_NMS_TYPE)
        return head if head and head.test_cfg.get('nms', {}).get('type', 'nms') != 'nms' else None

    def repair(self, export: ExportedDetector) -> Repair | NoRepair:
        head = self.find_head(export)
        return super().repair(export) if head and head.kind == HOST_NMS else NoRepair('ONNX has only plain NMS.')

    def patch(self, head: Head, export: ExportedDetector) -> AbstractContextManager:
        kept = {key: value for key, value in head.live_cfg.nms.items() if key in self._OF_PLAIN_NMS}
        return with_settings(head.live_cfg, nms=ConfigDict(type='nms', **kept))

    def warn(self, head: Head, export: ExportedDetector) -> str | None:
        return f'the export runs plain NMS in place of {head.test_cfg.nms.type}'


class PerClassCap(_NmsCause):
    id = 'per_class_cap'
    summary = 'Each class keeps at most max_output_boxes_per_class'
    description = "The export keeps at most the deploy config's max_output_boxes_per_class. mmdet has no such cap."
    advice = 'Run with --fix, or raise max_output_boxes_per_class under codebase_config.post_processing.'

    def find_head(self, export: ExportedDetector) -> Head | None:
        head = _capped_head(export)
        if head is None or head.kind == 'RPNHead':
            return None
        return head if self._cap(export) < min(model_cap(head), _NO_CLASS_CAP) else None

    @contextmanager
    def patch(self, head: Head, export: ExportedDetector) -> Iterator[None]:
        total = model_cap(head)

        def cap(boxes: Instances) -> Instances:
            rank_in_class = torch.zeros_like(boxes.labels)
            for label in boxes.labels.unique():
                members = boxes.labels == label
                rank_in_class[members] = members.cumsum(0)[members]
            return boxes[rank_in_class <= self._cap(export)][:total]

        with after_nms(head, cap), with_settings(head.live_cfg, max_per_img=UNLIMITED):
            yield

    def warn(self, head: Head, export: ExportedDetector) -> str | None:
        if model_cap(head) == UNLIMITED:
            return None
        return f'max_output_boxes_per_class={self._cap(export)} is below max_per_img={model_cap(head)}'

    def repair(self, export: ExportedDetector) -> Repair:
        cap = min(model_cap(export.heads[-1]), _NO_CLASS_CAP)
        return Repair({f'{_SETTINGS}.max_output_boxes_per_class': cap})

    @staticmethod
    def _cap(export: ExportedDetector) -> int:
        return export.post_processing.get('max_output_boxes_per_class', UNLIMITED)


def model_cap(head: Head) -> int:
    """Return the most boxes that mmdet returns for an image. YOLOX's head never reads ``max_per_img``."""
    cap = head.test_cfg.get('max_per_img', -1)
    is_yolox = head.kind == 'YOLOXHead' or head.test_cfg.get('yolox_style', False)
    return cap if cap > 0 and not is_yolox else UNLIMITED


class KeepTopK(_NmsCause):
    id = 'keep_top_k'
    summary = 'An image keeps at most keep_top_k boxes'
    description = "mmdet returns all of this model's boxes. The export returns at most the deploy config's keep_top_k."
    advice = 'Run with --fix, or set keep_top_k=-1 under codebase_config.post_processing.'
    nesting = 1

    def find_head(self, export: ExportedDetector) -> Head | None:
        head = _capped_head(export)
        return head if head and 0 < self._cap(head, export) < model_cap(head) else None

    def patch(self, head: Head, export: ExportedDetector) -> AbstractContextManager:
        cap = self._cap(head, export)
        return after_nms(head, lambda boxes: boxes[:cap])

    def warn(self, head: Head, export: ExportedDetector) -> str | None:
        return f'the export returns at most {self._cap(head, export)} boxes an image, and the model has no such cap'

    def repair(self, export: ExportedDetector) -> Repair | NoRepair:
        # The export prefers max_per_img, even for a head that ignores it in mmdet.
        is_overruled = 'max_per_img' in export.heads[-1].test_cfg
        return super().repair(export) if is_overruled else Repair({f'{_SETTINGS}.keep_top_k': -1})

    @staticmethod
    def _cap(head: Head, export: ExportedDetector) -> int:
        return head.test_cfg.get('max_per_img', export.post_processing.get('keep_top_k', -1))


class PreTopK(DetectorCause):
    id = 'pre_top_k'
    summary = 'At most pre_top_k anchors reach NMS'
    description = "The export sends at most the deploy config's pre_top_k anchors into NMS. mmdet has no such cap."
    source = _SOURCE
    advice = 'Run with --fix, or set pre_top_k=-1 under codebase_config.post_processing.'
    nesting = 2

    def locate(self, export: ExportedDetector) -> str | None:
        head = _capped_head(export)
        capped = export.post_processing.get('pre_top_k', -1) > 0
        return head.path if head and capped and head.kind != 'FoveaHead' else None

    def config_warning(self, export: ExportedDetector) -> str | None:
        cap = export.post_processing.pre_top_k
        wanted = max((model_cap(head) for head in export.heads if model_cap(head) != UNLIMITED), default=0)
        return f'pre_top_k={cap} is below max_per_img={wanted}' if cap < wanted else None

    def repair(self, export: ExportedDetector) -> Repair:
        return Repair({f'{_SETTINGS}.pre_top_k': -1})

    def imitate(self, export: ExportedDetector) -> Imitation:
        cap = export.post_processing.pre_top_k

        def cap_anchors(candidates: Instances) -> Instances:
            if len(candidates) <= cap:
                return candidates
            # The classes of one anchor share its box.
            boxes, anchors = candidates.bboxes.unique(dim=0, return_inverse=True)
            best = candidates.scores.new_zeros(len(boxes)).scatter_reduce(0, anchors, candidates.scores, 'amax')
            return candidates[torch.isin(anchors, top_indices(best, cap))]

        def cap_proposals(predict: Callable, roi: Any, cls_score: Any, bbox_pred: Any, **others: Any) -> Instances:
            kept = top_indices(cls_score.softmax(-1)[:, :-1].amax(1), cap) if len(roi) > cap else slice(None)
            return predict(roi=roi[kept], cls_score=cls_score[kept], bbox_pred=bbox_pred[kept], **others)

        @contextmanager
        def patch(_: Any) -> Iterator[None]:
            with ExitStack() as stack:
                for head in export.stock_heads:
                    if head.kind == 'BBoxHead':
                        stack.enter_context(intercept(head.module, '_predict_by_feat_single', cap_proposals))
                    else:
                        stack.enter_context(before_nms(head, cap_anchors))
                yield

        return Imitation(self.id, patch=patch)


class MinBboxSizeIgnored(RestoredCause):
    id = 'min_bbox_size_ignored'
    summary = 'Boxes under min_bbox_size are kept'
    description = 'The export ignores min_bbox_size, and keeps small boxes, even those with no area, that mmdet drops.'
    source = f'{MMDET_REWRITERS}/dense_heads/'
    advice = 'Drop the small boxes in your application, or run with --fix where the setting is 0 or that of an RPN.'
    _FILTERING_HEADS = (
        *('BaseDenseHead', 'CondInstBboxHead', 'FoveaHead', 'GFLHead', 'RPNHead', 'RTMDetHead', 'RTMDetInsHead'),
        *('RepPointsHead', 'YOLOV3Head', MMYOLO_HEAD, HOST_NMS),
    )

    def find_head(self, export: ExportedDetector) -> Head | None:
        for head in export.heads:
            filters = head.kind in self._FILTERING_HEADS and head.test_cfg.get('min_bbox_size', -1) >= 0
            if filters and (head in export.stock_heads or self._needs_image_scale(head)):
                return head
        return None

    def repair(self, export: ExportedDetector) -> Repair | NoRepair:
        head = self.find_head(export)
        if head and self._needs_image_scale(head):
            return NoRepair("mmdet measures the size in the original image's pixels, which the graph does not know.")
        return super().repair(export)

    @staticmethod
    def _needs_image_scale(head: Head) -> bool:
        """The first two filter in the input's pixels, and the host knows the image's."""
        return head.kind not in ('CondInstBboxHead', 'RPNHead', HOST_NMS) and head.test_cfg.min_bbox_size > 0

    def patch(self, head: Head, export: ExportedDetector) -> AbstractContextManager:
        return with_settings(head.live_cfg, min_bbox_size=-1)

    def warn(self, head: Head, export: ExportedDetector) -> str | None:
        size = head.test_cfg.min_bbox_size
        return f'the export ignores min_bbox_size={size:g}' if size > 0 else None
