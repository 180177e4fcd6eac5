"""The keys of a result that a user's code returns as a dict."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np


def refuse_misnamed(
    result: Mapping[Any, Any], known: Collection[str], optional: str, fits: Callable[[tuple[int, ...]], bool]
) -> None:
    """Raise `ValueError` if an optional key is absent, and an unknown one holds what it would.

    Args:
        fits: Tells whether a shape is one that the optional key's value could have.
    """
    if result.get(optional) is not None:
        return
    for key, value in result.items():
        if key not in known and fits(_shape(value)):
            raise ValueError(f'it has no {optional!r}, and its key {key!r} is not read. Rename that, or leave it out')


def _shape(value: Any) -> tuple[int, ...]:
    """A list may be ragged, so its first item speaks for the others."""
    if isinstance(value, list):
        return (len(value), *_shape(value[0])) if value else (0,)
    return tuple(value.shape) if hasattr(value, 'shape') else ()


def holds(count: int) -> Callable[[tuple[int, ...]], bool]:
    """Return the test for one value for each of ``count`` things."""
    return lambda shape: bool(shape) and 0 < count == np.prod(shape)
