"""Watch what a script passes to ONNX Runtime."""

from __future__ import annotations

import os
from typing import Any

from .link import ask
from .onnxruntime_watch import watch_sessions


def _tell(session: Any, feed: dict, outputs: dict, stack: list) -> None:
    import numpy as np

    if not hasattr(session, '_parity_file'):
        content = [] if session._model_path else [np.frombuffer(session._model_bytes, np.uint8)]
        session._parity_file = os.path.abspath(session._model_path or ask('model_in_memory', content)[0])
    fed = (feed.get(value.name, ()) for value in session.get_inputs())
    arrays = [np.asarray(value.numpy() if hasattr(value, 'numpy') else value) for value in fed]
    if all(array.dtype.kind in 'biuf' for array in arrays):
        ask('session_run', arrays, model=session._parity_file)


WATCHERS = {'onnxruntime': lambda module: watch_sessions(_tell)}
