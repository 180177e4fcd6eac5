"""The settings on which stock mmdeploy's export is known to crash."""

from __future__ import annotations

from typing import NamedTuple

from mmdeploy_parity.explain.causes.export import ExportedDetector

_EXPORTABLE_NMS = ('nms', 'nms_match', 'nms_rotated')


class Crash(NamedTuple):
    """Why the export will raise, with the id of the cause where a faithful export is rid of it."""

    message: str
    cause: str | None = None


def foretell_crash(export: ExportedDetector) -> Crash | None:
    """Say why the export will raise, and what to do about it."""
    for head in export.stock_heads:
        kind = head.test_cfg.get('nms', {}).get('type', 'nms')
        if kind not in _EXPORTABLE_NMS:
            return Crash(
                f"mmdeploy cannot export {kind}, which {head.path} uses: ONNX has only plain NMS. Set type='nms' in "
                'the test_cfg of the model config; that changes the results, so measure the accuracy again.'
            )
        is_softmax = head.kind == 'BaseDenseHead' and not getattr(head.module, 'use_sigmoid_cls', True)
        if is_softmax and head.module.num_classes == 1 and head.test_cfg.get('nms_pre', -1) > 0:
            return Crash(
                'mmdeploy cannot export a softmax head with one class: it drops the background column twice, which '
                'leaves nothing to rank for nms_pre (softmax_double_slice). Run with --fix, which exports it.',
                'softmax_double_slice',
            )
    stages = export.module('roi_head.bbox_head')
    is_stock_cascade = export.nms_head and hasattr(stages, '__getitem__')
    if is_stock_cascade and not all(stage.reg_class_agnostic for stage in stages[:-1]):
        message = 'mmdeploy cannot export a cascade with a box for each class. Run with --fix, which exports it.'
        return Crash(message, 'argmax_class_box')
    return None
