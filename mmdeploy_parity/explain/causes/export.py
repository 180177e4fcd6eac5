"""What a cause may look at: the detector, its heads, and the way it is deployed."""

from __future__ import annotations

import copy
import functools
from dataclasses import dataclass
from typing import Any

from mmengine import ConfigDict

from mmdeploy_parity.runners.deployment import Deployment

# The classes whose predict_by_feat mmdeploy rewrites. A head is exported as the first of them that it inherits from.
_REWRITTEN_HEADS = frozenset(
    {
        *('BaseDenseHead', 'CenterNetHead', 'CondInstBboxHead', 'DETRHead', 'FoveaHead', 'GFLHead', 'RPNHead'),
        *('RTMDetHead', 'RTMDetInsHead', 'RepPointsHead', 'YOLOV3Head', 'YOLOXHead', 'BBoxHead'),
    }
)
_RESTORABLE_HEADS = ('BaseDenseHead', 'BBoxHead', 'GFLHead', 'RPNHead', 'RTMDetHead', 'YOLOV3Head', 'YOLOXHead')
_WITHOUT_NMS = ('CenterNetHead', 'DETRHead')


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
    return next((base.__name__ for base in type(head).__mro__ if base.__name__ in _REWRITTEN_HEADS), None)


def is_restorable(owner: Any) -> bool:
    """Whether the faithful rewriters serve this dense head, or this RoI head."""
    is_roi_head = hasattr(owner, 'bbox_roi_extractor')
    head = last_stage(owner.bbox_head) if is_roi_head else owner

    def defined_by(name: str) -> str:
        return next((base.__name__ for base in type(owner).__mro__ if name in vars(base)), '')

    return (
        head_kind(head) in _RESTORABLE_HEADS
        and defined_by('predict') in ('BaseDenseHead', 'BaseRoIHead')
        and (not is_roi_head or defined_by('predict_bbox') in ('CascadeRoIHead', 'StandardRoIHead'))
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
    """

    deployment: Deployment
    model: Any

    @property
    def post_processing(self) -> ConfigDict:
        """The deploy config's NMS settings."""
        return self.deployment.deploy_cfg.codebase_config.get('post_processing') or ConfigDict()

    @functools.cached_property
    def heads(self) -> list[Head]:
        """The rewritten heads in the order in which they run. There are none if the host post-processes."""
        if self.deployment.decodes_on_host:
            return []
        found = []
        for path, owner in (('rpn_head', 'rpn_head'), ('bbox_head', 'bbox_head'), ('roi_head.bbox_head', 'roi_head')):
            module = self.module(path)
            if module is not last_stage(module):
                path, module = f'{path}.{len(module) - 1}', module[-1]
            kind = head_kind(module)
            if kind:
                live_cfg = self.module(owner).test_cfg or ConfigDict()
                restorable = self.deployment.backend == 'onnxruntime' and is_restorable(self.module(owner))
                found.append(Head(path, module, kind, copy.deepcopy(live_cfg), live_cfg, restorable))
        return found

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
