"""See what a program passes to ONNX Runtime. It is loaded by its path, in the program's own process."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any


def watch_sessions(tell: Callable[[Any, dict, dict, list], None]) -> None:
    """After each ``run`` of a session, call ``tell(session, feed, outputs by name, stack)``. No result changes."""
    try:
        from onnxruntime import InferenceSession
    except ImportError:
        return
    stock = InferenceSession.run

    @functools.wraps(stock)
    def run(self: Any, output_names: Any, input_feed: dict, *args: Any, **kwargs: Any) -> Any:
        outputs = stock(self, output_names, input_feed, *args, **kwargs)
        names = output_names or [output.name for output in self.get_outputs()]
        tell(self, input_feed, dict(zip(names, outputs)), inspect.stack(0)[1:])
        return outputs

    InferenceSession.run = run
