"""What a cause may look at: the detector, its heads, and the way it is deployed."""

from __future__ import annotations

import copy
import functools
from dataclasses import dataclass
from typing import Any

from mmengine import ConfigDict

from mmdeploy_parity.models.deployment import Deployment

SOLO_HEADS = ('SOLOHead', 'SOLOV2Head')
# All of mmyolo's box heads are exported as this one, whatever names they share with mmdet's.
MMYOLO_HEAD = 'YOLOv5Head'
# The kind of a dense head in an RKNN model with no partition. Its graph decodes the boxes, and the host runs NMS.
HOST_NMS = 'RKNNModel'
# The rewriters of these export plain NMS whatever its type. The others raise on one that ONNX lacks.
DEAF_TO_NMS_TYPE = ('CondInstBboxHead', 'RTMDetInsHead', MMYOLO_HEAD, HOST_NMS)
# The classes whose predict_by_feat mmdeploy rewrites. A head is exported as the first of them that it inherits from.
_REWRITTEN_HEADS = frozenset(
    {
        *('BaseDenseHead', 'CenterNetHead', 'CondInstBboxHead', 'DETRHead', 'FoveaHead', 'GFLHead', 'RPNHead'),
        *('RTMDetHead', 'RTMDetInsHead', 'RepPointsHead', 'YOLOV3Head', 'YOLOXHead', 'BBoxHead'),
        *SOLO_HEADS,
    }
)
_WITHOUT_NMS = ('CenterNetHead', 'DETRHead', *SOLO_HEADS)
_UNRESTORABLE_HEADS = (None, 'CenterNetHead', 'DETRHead')
_SERVED_PREDICTS = ('BaseDenseHead', 'BaseMaskHead', 'BaseRoIHead', 'HybridTaskCascadeRoIHead')
_HEAD_OWNERS = dict(rpn_head='rpn_head', bbox_head='bbox_head', roi_head='roi_head.bbox_head', mask_head='mask_head')


@dataclass(frozen=True)
class Head:
    """A head whose post-processing is part of the exported graph.

    Attributes:
        kind: The class whose rewriter exports it.
        test_cfg: The settings that mmdet post-processes it with, as the model config has them.
        live_cfg: The object that the model reads those settings from, which imitations change while they last.
        restorable: Whether this package's faithful rewriters can export it.
    """

    path: str
    module: Any
    kind: str
    test_cfg: ConfigDict
    live_cfg: ConfigDict
    restorable: bool


def head_kind(head: Any) -> str | None:
    """Return the name of the class whose rewriter exports a head."""
    bases = [base.__name__ for base in type(head).__mro__]
    if MMYOLO_HEAD in bases:
        return MMYOLO_HEAD if _defined_by(head, 'predict_by_feat') == MMYOLO_HEAD else None
    kind = next((name for name in bases if name in _REWRITTEN_HEADS), None)
    return None if kind in SOLO_HEADS and _defined_by(head, 'predict_by_feat') != kind else kind


def _defined_by(module: Any, method: str) -> str:
    return next((base.__name__ for base in type(module).__mro__ if method in vars(base)), '')


def is_restorable(owner: Any) -> bool:
    """Whether the faithful rewriters serve this dense head, or this RoI head."""
    is_roi_head = hasattr(owner, 'bbox_roi_extractor')
    head = last_stage(owner.bbox_head) if is_roi_head else owner
    return (
        head_kind(head) not in _UNRESTORABLE_HEADS
        and _defined_by(owner, 'predict') in _SERVED_PREDICTS
        and (not is_roi_head or _defined_by(owner, 'predict_bbox') in ('CascadeRoIHead', 'StandardRoIHead'))
        and (not is_roi_head or head.with_reg)
        and (owner.test_cfg or {}).get('nms', {}).get('type', 'nms') == 'nms'
    )


def last_stage(head: Any) -> Any:
    """Return the head itself, or the last of a cascade's."""
    return head[-1] if hasattr(head, '__getitem__') else head


@dataclass(frozen=True)
class ExportedDetector:
    """A detector and the way it is deployed.

    Attributes:
        model: The PyTorch model.
        original: The deployment that this one repairs, whose pipeline the reference runs.
    """

    deployment: Deployment
    model: Any
    original: Deployment | None = None

    @property
    def post_processing(self) -> ConfigDict:
        """The deploy config's NMS settings."""
        return self.deployment.deploy_cfg.codebase_config.get('post_processing') or ConfigDict()

    @functools.cached_property
    def heads(self) -> list[Head]:
        """The rewritten heads in the order in which they run. There are none if the host runs the head's own code."""
        if self.deployment.decodes_on_host:
            return self._heads_before_host_nms()
        found = []
        for owner, path in _HEAD_OWNERS.items():
            module = self.module(path)
            if module is not last_stage(module):
                path, module = f'{path}.{len(module) - 1}', module[-1]
            kind = head_kind(module)
            if kind:
                live_cfg = self.module(owner).test_cfg or ConfigDict()
                restorable = self.deployment.backend == 'onnxruntime' and is_restorable(self.module(owner))
                found.append(Head(path, module, kind, copy.deepcopy(live_cfg), live_cfg, restorable))
        return found

    def _heads_before_host_nms(self) -> list[Head]:
        module = self.module('bbox_head')
        if self.deployment.is_partitioned or head_kind(module) != 'BaseDenseHead':
            return []
        return [Head('bbox_head', module, HOST_NMS, copy.deepcopy(module.test_cfg), module.test_cfg, False)]

    @property
    def stock_heads(self) -> list[Head]:
        """The heads that mmdeploy's own rewriters export."""
        is_faithful = self.deployment.deploy_cfg.codebase_config.get('faithful', False)
        return [head for head in self.heads if not (is_faithful and head.restorable)]

    def module(self, path: str) -> Any:
        """Return the submodule at a dotted path, or None."""
        try:
            return self.model.get_submodule(path)
        except AttributeError:
            return None

    def head(self, *kinds: str) -> Head | None:
        return next((head for head in self.stock_heads if head.kind in kinds), None)

    @property
    def nms_head(self) -> Head | None:
        """The head whose NMS gives the final boxes, if mmdeploy's own rewriter exports it."""
        return next(
            (head for head in self.heads[-1:] if head in self.stock_heads and head.kind not in _WITHOUT_NMS), None
        )
