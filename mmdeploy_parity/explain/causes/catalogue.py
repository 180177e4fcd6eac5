"""Look causes up. Importing this module registers the built-in ones."""

from __future__ import annotations

from collections.abc import Iterable

from mmdeploy_parity.errors import InputError, suggest
from mmdeploy_parity.explain.causes import candidates, clipping, masks, nms, preprocessing, proposals  # noqa: F401
from mmdeploy_parity.explain.causes.base import Cause
from mmdeploy_parity.explain.causes.detector import DetectorCause
from mmdeploy_parity.explain.causes.export import ExportedDetector
from mmdeploy_parity.explain.causes.general import RKNN_CAUSES
from mmdeploy_parity.explain.causes.graph import BatchCrosstalk, CheckpointMismatch, SigmoidTail, TracedShapeConstant
from mmdeploy_parity.registry import CAUSES

# These serve users who have no mmengine too, so their own modules cannot register them.
_PLAIN_CAUSES: list[type[Cause]] = [CheckpointMismatch, TracedShapeConstant, BatchCrosstalk, SigmoidTail, *RKNN_CAUSES]
for _cause in _PLAIN_CAUSES:
    CAUSES.register_module(_cause.id, module=_cause)


def all_causes() -> list[Cause]:
    return [kind() for kind in CAUSES.module_dict.values()]


def check_ids(ids: Iterable[str]) -> None:
    known = [cause.id for cause in all_causes()]
    for cause_id in ids:
        if cause_id not in known:
            raise InputError(f'accept: there is no cause {cause_id!r}. {suggest(cause_id, known)}')


def applicable_causes(export: ExportedDetector) -> list[DetectorCause]:
    """Return the causes that can apply to an export, in the order in which their imitations are applied."""
    found = [cause for cause in all_causes() if isinstance(cause, DetectorCause) and cause.locate(export)]
    return sorted(found, key=lambda cause: cause.nesting)
