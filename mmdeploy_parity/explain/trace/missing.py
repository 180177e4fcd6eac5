"""Find the modules that PyTorch calls and the file does not have."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import onnx
import torch

from mmdeploy_parity.errors import log_error
from mmdeploy_parity.explain.progress import Progress
from mmdeploy_parity.explain.trace.calls import record_calls
from mmdeploy_parity.explain.trace.tracer import Forward, Tracer
from mmdeploy_parity.upstream.patching import replaced

# Each costs a trace. What an export leaves out is nearly always at the end.
_MAX_CANDIDATES = 8


@contextmanager
def skipping(model: torch.nn.Module, paths: Collection[str]) -> Iterator[None]:
    """Make some modules hand on their first argument."""
    with ExitStack() as stack:
        for path in paths:
            stack.enter_context(replaced(model.get_submodule(path), 'forward', _first))
        yield


def missing_modules(
    model: torch.nn.Module, graph: onnx.ModelProto, forward: Forward, inputs: Sequence[np.ndarray], progress: Progress
) -> list[str]:
    """Return the modules that have no nodes, and without which layers stop departing while none begins to."""

    def departing(skipped: Collection[str]) -> set[str] | None:
        progress.check_time()
        try:
            with skipping(model, skipped):
                tracer = Tracer(model, graph, forward, inputs)
                tracer.add_sample(forward, inputs)
        except Exception as error:  # Without one of its modules, a model can raise anything.
            log_error(error)
            return None
        return {layer.stretch.target for layer in tracer.departures()}

    candidates = _unpaired(model, graph, forward, inputs)[-_MAX_CANDIDATES:]
    before = departing([]) if candidates else None
    if not before:
        return []
    missing = _fewest_to_skip(candidates, before, departing)
    return [path for path in candidates if path in missing]


def _fewest_to_skip(
    candidates: list[str], before: set[str], departing: Callable[[Collection[str]], set[str] | None]
) -> list[str]:
    """Skip modules for as long as fewer layers depart than ``before``, and then take back those that gain nothing."""
    # Several modules in a row, such as a decoder's, bring a gain only together.
    trials = [[path] for path in reversed(candidates)]
    trials += [candidates[start:] for start in reversed(range(len(candidates) - 1))]
    missing: list[str] = []
    for trial in trials:
        after = departing([*missing, *trial]) if before and not set(trial) <= set(missing) else None
        if after is not None and after < before:
            missing, before = list(dict.fromkeys([*missing, *trial])), after
    for path in list(missing) if missing[1:] else []:
        if departing([other for other in missing if other != path]) == before:
            missing.remove(path)
    return missing


def _unpaired(
    model: torch.nn.Module, graph: onnx.ModelProto, forward: Forward, inputs: Sequence[np.ndarray]
) -> list[str]:
    paired = {layer.port for layer in Tracer(model, graph, forward, inputs).layers}
    calls = record_calls(model, lambda: forward(inputs))
    paths = dict.fromkeys(call.module for call in calls if call.port() not in paired)
    return [path for path in paths if not isinstance(model.get_submodule(path), (torch.nn.Identity, torch.nn.Dropout))]


def _first(value: Any, *_: Any, **__: Any) -> Any:
    return value
