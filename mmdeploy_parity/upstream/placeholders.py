"""mmdeploy's operators for TensorRT and ncnn that return random numbers in PyTorch, since a trace needs only shapes."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from mmdeploy.core import FUNCTION_REWRITER

from mmdeploy_parity.errors import PlaceholderError
from mmdeploy_parity.upstream.patching import replaced

# Without a rewriter that calls one of these, the model computes what the backend's operator stands for.
ATTENTION = ('MultiHeadAttentionop',)
# These too, but the number of rows then follows the image.
NMS = ('TRTBatchedNMSop', 'TRTBatchedRotatedNMSop')


def rewriters_calling(operators: tuple[str, ...]) -> list[Callable]:
    functions = [one['_object'] for records in FUNCTION_REWRITER._registry._rewrite_records.values() for one in records]
    return [one for one in functions if hasattr(one, '__code__') and set(operators) & set(one.__code__.co_names)]


@contextmanager
def placeholders_refused(backend: str) -> Iterator[None]:
    """Raise `PlaceholderError` where mmdeploy's own code draws random numbers."""

    def guarded(draw: Callable) -> Callable:
        def refuse_or_draw(*args: Any, **kwargs: Any) -> torch.Tensor:
            caller = sys._getframe(1).f_globals.get('__name__', '')
            if caller.startswith('mmdeploy.'):
                raise PlaceholderError(
                    f"PyTorch cannot run this model under mmdeploy's rewriters for {backend}: {caller} returns random "
                    "numbers in the place of the backend's operator. Only the final results can be compared."
                )
            return draw(*args, **kwargs)

        return refuse_or_draw

    with ExitStack() as stack:
        for name in ('rand', 'rand_like', 'randint'):
            stack.enter_context(replaced(torch, name, guarded(getattr(torch, name))))
        yield
