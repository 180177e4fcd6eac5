"""Importing this module puts the causes of OpenMMLab's detectors, and the user's in `CAUSES`, into the catalogue."""

from __future__ import annotations

from mmdeploy_parity.explain.causes import (  # noqa: F401
    candidates,
    catalogue,
    clipping,
    fixed_shape,
    masks,
    nms,
    preprocessing,
    programs,
    proposals,
    rknn_host,
    solo,
)
from mmdeploy_parity.explain.causes.detector import DetectorCause
from mmdeploy_parity.explain.causes.export import ExportedDetector
from mmdeploy_parity.registry import CAUSES

for _cause in catalogue.GENERAL_CAUSES.values():
    CAUSES.register_module(_cause.id, module=type(_cause))
catalogue.include(CAUSES.module_dict)


def applicable_causes(export: ExportedDetector) -> list[DetectorCause]:
    """Return the causes that can apply to an export, in the order in which their imitations are applied."""
    found = [cause for cause in catalogue.all_causes() if isinstance(cause, DetectorCause) and cause.locate(export)]
    return sorted(found, key=lambda cause: cause.nesting)
