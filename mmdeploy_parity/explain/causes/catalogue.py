"""Every cause, by its id. Those of any model are here; importing `registered` adds the ones that need OpenMMLab."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from mmdeploy_parity.errors import InputError, suggest
from mmdeploy_parity.explain.causes import application, frozen, general, graph
from mmdeploy_parity.explain.causes.base import Cause

GENERAL_CAUSES: dict[str, Cause] = {
    kind.id: kind()
    for module in (graph, frozen, general, application)
    for kind in vars(module).values()
    if isinstance(kind, type) and issubclass(kind, Cause) and hasattr(kind, 'id')
}

_registries: list[Mapping[str, type[Cause]]] = []


def include(registry: Mapping[str, type[Cause]]) -> None:
    """Add the causes of a registry, those that it gains later too."""
    _registries.append(registry)


def all_causes() -> list[Cause]:
    registered = {kind.id: kind() for registry in _registries for kind in registry.values()}
    return list({**registered, **GENERAL_CAUSES}.values())


def find_cause(cause_id: str) -> Cause:
    return GENERAL_CAUSES.get(cause_id) or next(cause for cause in all_causes() if cause.id == cause_id)


def check_ids(ids: Iterable[str], *, detectors: bool = True) -> None:
    """Refuse an accepted id that no cause has. Without ``detectors``, only the causes of any model count."""
    known = [cause.id for cause in all_causes()] if detectors else list(GENERAL_CAUSES)
    for cause_id in ids:
        if cause_id not in known:
            scope = '' if detectors else ' for tensors'
            raise InputError(f'accept: there is no cause {cause_id!r}{scope}. {suggest(cause_id, known)}')
