"""Patches of torch."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from mmdeploy_parity.upstream.patching import replaced


@contextmanager
def indexing_through_modes() -> Iterator[None]:
    """Show a ``TorchFunctionMode`` all indexing. In torch 2.1, ``x[0]`` and ``x[mask]`` go past it."""
    with (
        replaced(torch.Tensor, '__getitem__', _overridable(torch.Tensor.__getitem__)),
        replaced(torch.Tensor, '__setitem__', _overridable(torch.Tensor.__setitem__)),
    ):
        yield


def _overridable(method: Callable) -> Callable:
    def indexing(tensor: torch.Tensor, *arguments: Any) -> Any:
        if torch.overrides.has_torch_function_unary(tensor):
            return torch.overrides.handle_torch_function(method, (tensor,), tensor, *arguments)
        return method(tensor, *arguments)

    return indexing
