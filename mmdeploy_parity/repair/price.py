"""What a repaired ONNX model costs beside the original."""

from __future__ import annotations

import statistics
import time
from collections.abc import Sequence

import numpy as np

from mmdeploy_parity.models.engine import Engine

_MAX_ROUNDS = 15
_SECONDS = 3.0


def latency_ms(runs: Sequence[tuple[Engine, Sequence[np.ndarray]]]) -> list[float]:
    """Return each engine's median time on its inputs. They take turns, so a busy machine slows them alike."""
    times: list[list[float]] = [[] for _ in runs]
    for engine, inputs in runs:
        engine(inputs)
    deadline = time.perf_counter() + _SECONDS
    while len(times[0]) < 3 or (len(times[0]) < _MAX_ROUNDS and time.perf_counter() < deadline):
        for (engine, inputs), taken in zip(runs, times):
            start = time.perf_counter()
            engine(inputs)
            taken.append(1000 * (time.perf_counter() - start))
    return [statistics.median(taken) for taken in times]
