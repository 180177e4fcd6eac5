"""Look causes up. Importing this module registers the built-in ones."""

from __future__ import annotations

from collections.abc import Iterable

from mmdeploy_parity.errors import InputError, suggest
from mmdeploy_parity.explain.causes import preprocessing  # noqa: F401
from mmdeploy_parity.explain.causes.base import Cause
from mmdeploy_parity.explain.causes.detector import DetectorCause, Export
from mmdeploy_parity.registry import CAUSES


def all_causes() -> list[Cause]:
    """Return every registered cause, in the order in which their imitations are applied."""
    return [kind() for kind in CAUSES.module_dict.values()]


def check_ids(ids: Iterable[str]) -> None:
    known = [cause.id for cause in all_causes()]
    for cause_id in ids:
        if cause_id not in known:
            raise InputError(f'accept: there is no cause {cause_id!r}. {suggest(cause_id, known)}')


def applicable_causes(export: Export) -> list[DetectorCause]:
    return [cause for cause in all_causes() if isinstance(cause, DetectorCause) and cause.locate(export)]
