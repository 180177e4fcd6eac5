"""The settings on which stock mmdeploy's export is known to crash."""

from __future__ import annotations

from typing import NamedTuple

import torch

from mmdeploy_parity.explain.causes.base import NoRepair, Repair
from mmdeploy_parity.explain.causes.export import DEAF_TO_NMS_TYPE, ExportedDetector, Head

_EXPORTABLE_NMS = ('nms', 'nms_match', 'nms_rotated')


class Crash(NamedTuple):
    """Why the export will raise, with the id of the cause where `repair`, or else a faithful export, ends it."""

    message: str
    cause: str | None = None
    repair: Repair | NoRepair | None = None


def expected_crash(export: ExportedDetector) -> Crash | None:
    """Say why the export will raise, and what to do about it."""
    for head in export.stock_heads:
        kind = head.test_cfg.get('nms', {}).get('type', 'nms')
        if kind not in _EXPORTABLE_NMS and head.kind not in DEAF_TO_NMS_TYPE:
            return Crash(
                f"mmdeploy cannot export {kind}, which {head.path} uses: ONNX has only plain NMS. Set type='nms' in "
                'the test_cfg of the model config; that changes the results, so measure the accuracy again.'
            )
        is_softmax = head.kind == 'BaseDenseHead' and not getattr(head.module, 'use_sigmoid_cls', True)
        if is_softmax and head.module.num_classes == 1 and head.test_cfg.get('nms_pre', -1) > 0:
            message = (
                'mmdeploy cannot export a softmax head with one class: it drops the background column twice, which '
                'leaves nothing to rank for nms_pre (softmax_double_slice).'
            )
            return _with_cure(message, head, 'softmax_double_slice', 'Set nms_pre=-1 in the test_cfg.')
    stages = export.module('roi_head.bbox_head')
    is_stock_cascade = export.nms_head and hasattr(stages, '__getitem__')
    if is_stock_cascade and not all(stage.reg_class_agnostic for stage in stages[:-1]):
        message = 'mmdeploy cannot export a cascade with a box for each class.'
        return _with_cure(message, export.heads[-1], 'argmax_class_box', 'Train it with reg_class_agnostic=True.')
    return None


def _with_cure(message: str, head: Head, cause: str, otherwise: str) -> Crash:
    if head.restorable:
        return Crash(f'{message} Run with --fix, which exports it.', cause)
    return Crash(f'{message} {otherwise}')


def mended_crash(export: ExportedDetector) -> str | None:
    """Name a crash that stock mmdeploy would have here, and that this package has taken away."""
    if export.head('RTMDetInsHead') and not torch.cuda.is_available():
        return (
            'Stock mmdeploy cannot export RTMDet-Ins without CUDA: its rewriter omits device=. That is mended here, '
            'and changes nothing in the file.'
        )
    return None
