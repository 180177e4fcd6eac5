"""The NMS that mmdeploy runs on the host, after an RKNN model that decodes its own boxes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from mmdeploy_parity.explain.causes.detector import UNLIMITED, RestoredCause
from mmdeploy_parity.explain.causes.export import HOST_NMS, ExportedDetector, Head
from mmdeploy_parity.explain.causes.masks import HOST
from mmdeploy_parity.explain.causes.seams import with_settings

_IOU_THRESHOLD, _SCORE_THRESHOLD = 0.5, 0.05


class HostNmsDefaults(RestoredCause):
    id = 'host_nms_defaults'
    summary = "The host's NMS ignores the model's test_cfg"
    description = (
        'For an RKNN model with no partition, the host runs NMS at an IoU of 0.5 and a score of 0.05 and returns all '
        "boxes, whatever the model's test_cfg says."
    )
    source = HOST
    advice = "Run with --fix, which cuts the model at the head's raw outputs. The host then decodes as mmdet does."
    step = 'host post-processing'

    def find_head(self, export: ExportedDetector) -> Head | None:
        return export.head(HOST_NMS)

    @contextmanager
    def patch(self, head: Head, export: ExportedDetector) -> Iterator[None]:
        nms = with_settings(head.live_cfg.nms, iou_threshold=_IOU_THRESHOLD)
        with nms, with_settings(head.live_cfg, score_thr=_SCORE_THRESHOLD, max_per_img=UNLIMITED):
            yield
