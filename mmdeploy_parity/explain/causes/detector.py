"""The base of the causes that the reference detector can imitate, and what they may look at."""

from __future__ import annotations

import copy
import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from mmengine import ConfigDict

from mmdeploy_parity.explain.causes.base import Cause
from mmdeploy_parity.explain.causes.padding import padding_is_recognisable, padding_marker
from mmdeploy_parity.runners.deployment import Deployment
from mmdeploy_parity.runners.reference import Imitation
from mmdeploy_parity.upstream.patching import replaced

LadderStepName = Literal['preprocessing', 'rewritten functions', 'exporter or runtime', 'host post-processing']
MMDET_REWRITERS = 'mmdeploy/codebase/mmdet/models'
# A count that no detector reaches, for the settings in which mmdet reads -1 as "all but the last".
UNLIMITED = 1 << 30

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
class Repair:
    """New values for dotted keys of the two configs. With none, converting again is the repair."""

    deploy_cfg: Mapping[str, Any] = field(default_factory=dict)
    model_cfg: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class NoRepair:
    """Why a conversion cannot be rid of a cause."""

    reason: str


FAITHFUL_EXPORT = Repair(deploy_cfg={'codebase_config.faithful': True})
OUTSIDE_THE_GRAPH = NoRepair("It happens in mmdeploy's Python wrapper, outside the model file.")


@dataclass(frozen=True)
class Export:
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


class DetectorCause(Cause, ABC):
    """A cause that is proven by making PyTorch behave as the converted model does.

    Attributes:
        step: The step between PyTorch and the converted model that it belongs to.
        nesting: Where two imitations wrap one function, the higher number is the outer one.
    """

    step: ClassVar[LadderStepName] = 'rewritten functions'
    nesting: ClassVar[int] = 0

    @abstractmethod
    def locate(self, export: Export) -> str | None:
        """Return the module path at which the cause acts, or None if it cannot apply to this export."""

    @abstractmethod
    def imitate(self, export: Export) -> Imitation:
        """Return the change that gives the reference this behaviour."""

    def foretell(self, export: Export) -> str | None:
        """Return a warning if the configs alone show that the export will ignore a setting."""
        return None

    def repair(self, export: Export) -> Repair | NoRepair:
        """Return the config changes that rid a conversion of this cause."""
        return OUTSIDE_THE_GRAPH if self.step == 'host post-processing' else NoRepair('No repair for it is known.')

    def rewritten_function(self, export: Export) -> str | None:
        """Name the function whose rewriter behaves this way."""
        head = next((head for head in export.heads if head.path == self.locate(export)), None)
        return f'{head.kind}.predict_by_feat' if head else None


class HeadCause(DetectorCause):
    """A cause in the post-processing of one head."""

    @abstractmethod
    def find_head(self, export: Export) -> Head | None:
        """Return the head that the cause applies to."""

    @abstractmethod
    def patch(self, head: Head, export: Export) -> AbstractContextManager:
        """Change the head for the length of a ``with`` block."""

    def warn(self, head: Head, export: Export) -> str | None:
        return None

    def locate(self, export: Export) -> str | None:
        head = self.find_head(export)
        return head.path if head else None

    def imitate(self, export: Export) -> Imitation:
        head = self.find_head(export)
        return Imitation(self.id, patch=(lambda _: self.patch(head, export)) if head else None)

    def foretell(self, export: Export) -> str | None:
        head = self.find_head(export)
        return self.warn(head, export) if head else None


class RestoredCause(HeadCause):
    """A cause that the faithful rewriters do not have."""

    def repair(self, export: Export) -> Repair | NoRepair:
        return faithful_repair(export, self.find_head(export))


def faithful_repair(export: Export, head: Head | None) -> Repair | NoRepair:
    """Return the change to a faithful export, with all that such an export needs to be exact."""
    if head is None or not head.restorable:
        return NoRepair('The faithful rewriters do not serve this head on this backend.')
    deploy_cfg, model_cfg = dict(FAITHFUL_EXPORT.deploy_cfg), {}
    if export.module('roi_head') is not None:
        deploy_cfg.update(exact_roi_align(export))
    preprocessor = export.deployment.model_cfg.model.get('data_preprocessor') or {}
    if not padding_is_recognisable(preprocessor) and head.kind not in ('YOLOV3Head', 'YOLOXHead'):
        model_cfg['model.data_preprocessor.pad_value'] = padding_marker(preprocessor)
    return Repair(deploy_cfg, model_cfg)


def exact_roi_align(export: Export) -> dict[str, int]:
    section = 'ir_config' if 'ir_config' in export.deployment.deploy_cfg else 'onnx_config'
    return {f'{section}.opset_version': max(16, export.deployment.ir_config.get('opset_version', 11))}


def intercept(owner: Any, name: str, around: Callable[..., Any]) -> AbstractContextManager:
    """Route calls of ``owner.name`` through ``around(original, **arguments)``, with every argument by its name."""
    original = getattr(owner, name)
    signature = inspect.signature(original)

    @functools.wraps(original)
    def routed(*args: Any, **kwargs: Any) -> Any:
        arguments: dict[str, Any] = {}
        for key, value in signature.bind(*args, **kwargs).arguments.items():
            arguments.update(value if signature.parameters[key].kind is inspect.Parameter.VAR_KEYWORD else {key: value})
        return around(original, **arguments)

    return replaced(owner, name, routed)
