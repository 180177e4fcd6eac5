"""The base of the causes that the reference detector can imitate, and their repairs."""

from __future__ import annotations

import functools
import inspect
from abc import abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, ClassVar

from mmdeploy_parity.explain.causes.base import NoRepair, Repair
from mmdeploy_parity.explain.causes.export import HOST_NMS, MMYOLO_HEAD, SOLO_HEADS, ExportedDetector, Head
from mmdeploy_parity.explain.causes.imitated import ImitatedCause
from mmdeploy_parity.explain.causes.letterbox import with_marked_bars
from mmdeploy_parity.explain.causes.padding import padding_is_recognisable, padding_marker
from mmdeploy_parity.models.preprocessing import deployed_steps, pipeline_changes, reference_steps
from mmdeploy_parity.models.reference import Imitation
from mmdeploy_parity.upstream.patching import replaced

MMDET_REWRITERS = 'mmdeploy/codebase/mmdet/models'
# A count that no detector reaches, for the settings in which mmdet reads -1 as "all but the last".
UNLIMITED = 1 << 30
_BLIND_TO_PADDING = ('YOLOV3Head', 'YOLOXHead', MMYOLO_HEAD, *SOLO_HEADS)


FAITHFUL_EXPORT = Repair(deploy_cfg={'codebase_config.faithful': True})
OUTSIDE_THE_GRAPH = NoRepair("It happens in mmdeploy's Python wrapper, outside the model file.")


class DetectorCause(ImitatedCause):
    """A cause of a detector's gap, with one imitation. Users derive their own causes from this class.

    Attributes:
        nesting: Where two imitations wrap one function, the higher number is the outer one.
    """

    nesting: ClassVar[int] = 0

    @abstractmethod
    def imitate(self, export: ExportedDetector) -> Imitation:
        """Return the change that gives the reference this behaviour."""

    def imitations(self, export: ExportedDetector) -> list[Imitation]:
        return [self.imitate(export)]

    def config_warning(self, export: ExportedDetector) -> str | None:
        return self.foretell(export)

    def foretell(self, export: ExportedDetector) -> str | None:
        """Another name for `config_warning`. A subclass may override either."""
        return self.warning or None

    def repair(self, export: ExportedDetector) -> Repair | NoRepair:
        """Return the config changes that rid a conversion of this cause."""
        return OUTSIDE_THE_GRAPH if self.step == 'host post-processing' else NoRepair('No repair for it is known.')

    def rewritten_function(self, export: ExportedDetector) -> str | None:
        """Name the function whose rewriter behaves this way."""
        head = next((head for head in export.heads if head.path == self.locate(export)), None)
        return f'{head.kind}.predict_by_feat' if head else None


class HeadCause(DetectorCause):
    """A cause in the post-processing of one head."""

    @abstractmethod
    def find_head(self, export: ExportedDetector) -> Head | None:
        """Return the head that the cause applies to."""

    @abstractmethod
    def patch(self, head: Head, export: ExportedDetector) -> AbstractContextManager:
        """Change the head for the length of a ``with`` block."""

    def warn(self, head: Head, export: ExportedDetector) -> str | None:
        return None

    def locate(self, export: ExportedDetector) -> str | None:
        head = self.find_head(export)
        return head.path if head else None

    def imitate(self, export: ExportedDetector) -> Imitation:
        head = self.find_head(export)
        return Imitation(self.id, patch=(lambda _: self.patch(head, export)) if head else None)

    def config_warning(self, export: ExportedDetector) -> str | None:
        head = self.find_head(export)
        return self.warn(head, export) if head else None


class RestoredCause(HeadCause):
    """A cause that the faithful rewriters do not have."""

    def repair(self, export: ExportedDetector) -> Repair | NoRepair:
        return faithful_repair(export, self.find_head(export))


def faithful_repair(export: ExportedDetector, head: Head | None) -> Repair | NoRepair:
    """Return the change to a faithful export, with all that such an export needs to be exact."""
    if head and head.kind == HOST_NMS:
        return _cut_at_raw_outputs(head)
    if head is None or not head.restorable:
        return NoRepair('The faithful rewriters do not serve this head on this backend.')
    deploy_cfg, model_cfg = dict(FAITHFUL_EXPORT.deploy_cfg), {}
    if export.module('roi_head') is not None:
        deploy_cfg.update(exact_roi_align(export))
    preprocessor = export.deployment.model_cfg.model.get('data_preprocessor') or {}
    if not padding_is_recognisable(preprocessor) and head.kind not in _BLIND_TO_PADDING:
        model_cfg['model.data_preprocessor.pad_value'] = padding_marker(preprocessor)
    if head.kind == MMYOLO_HEAD and (marked := marked_letterbox(export)):
        return Repair({**deploy_cfg, **marked.deploy_cfg}, marked.model_cfg)
    return Repair(deploy_cfg, model_cfg)


def marked_letterbox(export: ExportedDetector) -> Repair | None:
    """Return the changes that let a faithful export find the image between a letterbox's bars, if any can."""
    deployment = export.deployment
    marked = with_marked_bars(reference_steps(deployment))
    if marked is None or with_marked_bars(deployed_steps(deployment)) is None:
        return None
    steps, colour = marked
    return Repair({'codebase_config.letterbox_colour': colour}, pipeline_changes(deployment, steps))


def _cut_at_raw_outputs(head: Head) -> Repair:
    levels = range(head.module.prior_generator.num_levels)
    part = dict(
        save_file='model.onnx',
        start=['detector_forward:input'],
        end=['BaseDenseHead:output'],
        output_names=[f'BaseDenseHead.{kind}.{level}' for kind in ('cls', 'loc') for level in levels],
    )
    return Repair({'partition_config': dict(type='rknn', apply_marks=True, partition_cfg=[part])})


def exact_roi_align(export: ExportedDetector) -> dict[str, int]:
    return {
        f'{export.deployment.ir_section}.opset_version': max(16, export.deployment.ir_config.get('opset_version', 11))
    }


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
