"""Causes that change which of a dense head's predictions reach NMS."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import MethodType
from typing import Any

import torch

from mmdeploy_parity.explain.causes.detector import MMDET_REWRITERS, UNLIMITED, HeadCause, RestoredCause, intercept
from mmdeploy_parity.explain.causes.export import HOST_NMS, MMYOLO_HEAD, ExportedDetector, Head
from mmdeploy_parity.explain.causes.seams import Instances, before_nms, top_indices, with_settings
from mmdeploy_parity.upstream.patching import replaced

_DENSE_HEADS = f'{MMDET_REWRITERS}/dense_heads'
# A logit whose probability is exactly 0, and that softmax can still subtract from itself.
_NEVER = -1e30


class _CandidateCause(RestoredCause):
    source = f'{_DENSE_HEADS}/base_dense_head.py'
    advice = 'Run with --fix, which selects candidates as mmdet does.'


def _keep_best_anchors(head: Head, count: int, ranked_classes: slice) -> AbstractContextManager:
    """Silence all but the ``count`` anchors of each level that score best in ``ranked_classes``."""
    module = head.module

    def silence_rest(logits: torch.Tensor, factor: torch.Tensor | None) -> torch.Tensor:
        rows = logits.permute(1, 2, 0).reshape(-1, module.cls_out_channels).clone()
        scores = rows.sigmoid() if module.use_sigmoid_cls else rows.softmax(-1)[:, :-1]
        best = scores[:, ranked_classes].amax(1)
        if factor is not None:
            best = best * factor.permute(1, 2, 0).flatten().sigmoid()
        dropped = torch.ones_like(best, dtype=torch.bool)
        dropped[top_indices(best, count)] = False
        rows[dropped, : scores.shape[1]] = _NEVER
        return rows.view(*logits.shape[1:], -1).permute(2, 0, 1)

    def around(predict: Callable, cls_score_list: list, score_factor_list: list, **others: Any) -> Instances:
        silenced = list(map(silence_rest, cls_score_list, score_factor_list))
        return predict(cls_score_list=silenced, score_factor_list=score_factor_list, **others)

    return intercept(module, '_predict_by_feat_single', around)


class NmsPrePerAnchor(_CandidateCause):
    id = 'nms_pre_per_anchor'
    summary = 'nms_pre counts anchors, not pairs of anchor and class'
    description = (
        'In the export nms_pre counts anchors, ranked by their final score, and all their classes go on. In mmdet it '
        'counts pairs of an anchor and a class, ranked by the class score.'
    )

    def find_head(self, export: ExportedDetector) -> Head | None:
        head = export.head('BaseDenseHead', 'GFLHead', 'RepPointsHead')
        return head if head and head.test_cfg.get('nms_pre', -1) > 0 else None

    @contextmanager
    def patch(self, head: Head, export: ExportedDetector) -> Iterator[None]:
        count = head.test_cfg.nms_pre
        with _keep_best_anchors(head, count, slice(None)), with_settings(head.live_cfg, nms_pre=UNLIMITED):
            yield


class SoftmaxDoubleSlice(_CandidateCause):
    id = 'softmax_double_slice'
    summary = 'The last class is left out when anchors are ranked'
    description = (
        'For a softmax head the export drops the background column twice, so the last class has no say in which '
        'anchors pass nms_pre. With one class nothing is left, and the export crashes.'
    )
    nesting = 1

    def find_head(self, export: ExportedDetector) -> Head | None:
        head = export.head('BaseDenseHead')
        is_softmax = head and not getattr(head.module, 'use_sigmoid_cls', True) and head.module.num_classes > 1
        return head if head and is_softmax and head.test_cfg.get('nms_pre', -1) > 0 else None

    def patch(self, head: Head, export: ExportedDetector) -> AbstractContextManager:
        return _keep_best_anchors(head, head.test_cfg.nms_pre, slice(-1))


class NmsPreIgnored(_CandidateCause):
    id = 'nms_pre_ignored'
    summary = 'nms_pre is ignored, so more boxes reach NMS'
    description = 'The export ignores nms_pre, so candidates reach NMS that mmdet has dropped by then.'
    source = f'{_DENSE_HEADS}/rtmdet_head.py, rtmdet_ins_head.py, fovea_head.py and others'

    def find_head(self, export: ExportedDetector) -> Head | None:
        return export.head('CondInstBboxHead', 'FoveaHead', 'RTMDetHead', 'RTMDetInsHead', MMYOLO_HEAD, HOST_NMS)

    def patch(self, head: Head, export: ExportedDetector) -> AbstractContextManager:
        return with_settings(head.live_cfg, nms_pre=UNLIMITED)


class Yolov3NmsPreIgnored(NmsPreIgnored):
    id = 'yolov3_nms_pre_ignored'
    summary = 'nms_pre is ignored, so more boxes reach NMS'
    source = f'{_DENSE_HEADS}/yolo_head.py'

    def find_head(self, export: ExportedDetector) -> Head | None:
        return export.head('YOLOV3Head')


class Yolov3ThresholdsIgnored(_CandidateCause):
    id = 'yolov3_thresholds_ignored'
    summary = 'score_thr and conf_thr are ignored'
    description = 'The export ignores score_thr and conf_thr, and so returns boxes that mmdet drops.'
    source = f'{_DENSE_HEADS}/yolo_head.py'

    def find_head(self, export: ExportedDetector) -> Head | None:
        return export.head('YOLOV3Head')

    def patch(self, head: Head, export: ExportedDetector) -> AbstractContextManager:
        return with_settings(head.live_cfg, score_thr=0, conf_thr=-1)

    def warn(self, head: Head, export: ExportedDetector) -> str | None:
        ignored = [
            f'{key}={head.test_cfg[key]:g}' for key in ('score_thr', 'conf_thr') if head.test_cfg.get(key, 0) > 0
        ]
        return f'the export ignores {" and ".join(ignored)}' if ignored else None


class ScoreThrAfterCenterness(_CandidateCause):
    id = 'score_thr_after_centerness'
    summary = 'score_thr is applied after centerness, not before'
    description = (
        'The export applies score_thr to the class score times centerness. mmdet applies it to the class score alone, '
        'and so keeps more boxes.'
    )

    def find_head(self, export: ExportedDetector) -> Head | None:
        head = export.head('BaseDenseHead', 'CondInstBboxHead')
        return head if head and head.test_cfg.get('score_thr', 0) > 0 else None

    def patch(self, head: Head, export: ExportedDetector) -> AbstractContextManager:
        return before_nms(head, lambda candidates: candidates[candidates.scores > head.test_cfg.score_thr])


class MultiLabel(_CandidateCause):
    id = 'multi_label'
    summary = 'Every class of an anchor is a candidate'
    description = 'In the export every class of an anchor is a candidate. mmdet takes only the best class.'
    source = f'{_DENSE_HEADS}/yolox_head.py'

    def find_head(self, export: ExportedDetector) -> Head | None:
        head = export.head('YOLOXHead', MMYOLO_HEAD)
        if head and head.kind == MMYOLO_HEAD and head.test_cfg.get('multi_label'):
            return None
        return head if head and head.module.num_classes > 1 else None

    def patch(self, head: Head, export: ExportedDetector) -> AbstractContextManager:
        if head.kind == MMYOLO_HEAD:
            return with_settings(head.live_cfg, multi_label=True)

        def around(predict: Callable, cls_scores: list, batch_img_metas: list, rescale: bool, **others: Any) -> list:
            # Each pass takes the best class of every anchor, and silences it for the next.
            found: list[Instances] = []
            with replaced(head.module, '_bbox_post_process', lambda results, **_: results):
                while len(found) < head.module.num_classes and (not found or len(found[-1])):
                    found += predict(cls_scores=cls_scores, batch_img_metas=batch_img_metas, **others)
                    cls_scores = [level.scatter(1, level.argmax(1, keepdim=True), _NEVER) for level in cls_scores]
            candidates = type(found[0]).cat(found)
            arguments = dict(cfg=head.live_cfg, rescale=rescale, img_meta=batch_img_metas[0])
            return [head.module._bbox_post_process(results=candidates, **arguments)]

        return intercept(head.module, 'predict_by_feat', around)


class CustomActivationIgnored(_CandidateCause):
    id = 'custom_activation_ignored'
    summary = "Scores skip the loss's own activation"
    description = (
        "The head's loss has its own way from logits to scores (custom_cls_channels). The export takes a plain "
        'sigmoid or softmax.'
    )

    def find_head(self, export: ExportedDetector) -> Head | None:
        head = export.head('BaseDenseHead', HOST_NMS)
        return head if head and getattr(head.module.loss_cls, 'custom_cls_channels', False) else None

    def patch(self, head: Head, export: ExportedDetector) -> AbstractContextManager:
        return replaced(head.module.loss_cls, 'custom_cls_channels', False)

    def warn(self, head: Head, export: ExportedDetector) -> str | None:
        return f'the export never calls {type(head.module.loss_cls).__name__}.get_activation'


def _root_of_scores(candidates: Instances) -> Instances:
    candidates.scores = candidates.scores.sqrt()
    return candidates


class HeadOverrideIgnored(HeadCause):
    id = 'head_override_ignored'
    summary = "The head's own post-processing is left out"
    description = (
        "The head has post-processing of its own, such as PAA's score voting. The export replaces the function that "
        "calls it, and so runs the base class's."
    )
    source = _CandidateCause.source
    advice = "Register a rewriter for this head's predict_by_feat, or accept the difference."
    nesting = -1
    _METHODS = ('_predict_by_feat_single', '_bbox_post_process')

    def find_head(self, export: ExportedDetector) -> Head | None:
        return next((head for head in export.heads if self._overridden(head)), None)

    @contextmanager
    def patch(self, head: Head, export: ExportedDetector) -> Iterator[None]:
        with ExitStack() as stack:
            for name, inherited in self._overridden(head).items():
                stack.enter_context(replaced(head.module, name, MethodType(inherited, head.module)))
            if any(base.__name__ == 'PAAHead' for base in type(head.module).__mro__):
                stack.enter_context(before_nms(head, _root_of_scores))  # The one part of it that the export has.
            yield

    def warn(self, head: Head, export: ExportedDetector) -> str | None:
        return f'the export never calls {type(head.module).__name__}.{next(iter(self._overridden(head)))}'

    def _overridden(self, head: Head) -> dict[str, Callable]:
        own = type(head.module)
        kind = 'BaseDenseHead' if head.kind == HOST_NMS else head.kind
        base = next(base for base in own.__mro__ if base.__name__ == kind)
        inherited = {name: getattr(base, name) for name in self._METHODS if hasattr(base, name)}
        return {name: method for name, method in inherited.items() if getattr(own, name) is not method}
