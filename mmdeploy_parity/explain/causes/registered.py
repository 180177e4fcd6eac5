"""Importing this module puts the causes of OpenMMLab's detectors, and the user's in `CAUSES`, into the catalogue."""

from __future__ import annotations

import inspect

from mmdeploy_parity.explain.causes import (
    candidates,
    catalogue,
    clipping,
    fixed_shape,
    masks,
    nms,
    preprocessing,
    programs,  # noqa: F401 - it registers its own
    proposals,
    rknn_host,
    solo,
)
from mmdeploy_parity.explain.causes.base import Cause
from mmdeploy_parity.explain.causes.detector import DetectorCause
from mmdeploy_parity.explain.causes.export import ExportedDetector
from mmdeploy_parity.registry import CAUSES

# Among causes of equal nesting, imitations are applied and findings are listed in this order.
for _module in (candidates, clipping, preprocessing, fixed_shape, masks, nms, proposals, rknn_host, solo):
    for _kind in vars(_module).values():
        _is_cause = inspect.isclass(_kind) and issubclass(_kind, Cause) and hasattr(_kind, 'id')
        if _is_cause and not inspect.isabstract(_kind):
            CAUSES.register_module(_kind.id, module=_kind)
for _cause in catalogue.GENERAL_CAUSES.values():
    CAUSES.register_module(_cause.id, module=type(_cause))
catalogue.include(CAUSES.module_dict)


def applicable_causes(export: ExportedDetector) -> list[DetectorCause]:
    """Return the causes that can apply to an export, in the order in which their imitations are applied."""
    found = [cause for cause in catalogue.all_causes() if isinstance(cause, DetectorCause) and cause.applies(export)]
    return sorted(found, key=lambda cause: cause.nesting)
