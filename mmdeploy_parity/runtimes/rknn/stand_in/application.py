"""The stand-in for a function that is checked as an application: the user's ``--app``, or our ``infer.py``."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mmdeploy_parity.check.interfaces import ConvertedModel
from mmdeploy_parity.check.run import Run
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.models.onnx import OnnxEngine
from mmdeploy_parity.programs.listener import Reply, Request
from mmdeploy_parity.programs.process import SessionCall, StandIn
from mmdeploy_parity.runtimes.rknn.simulated import SimulatedModel
from mmdeploy_parity.runtimes.rknn.stand_in.calls import ToolkitCalls
from mmdeploy_parity.runtimes.rknn.stand_in.served import ServedModel


class RknnStandIn(StandIn):
    """Serves a file from its record, and the file of ``shipped`` from that model's live build."""

    def __init__(self, run: Run, python: Path | None, shipped: ConvertedModel | None = None):
        self.calls = []
        self._toolkit = ToolkitCalls(run, python, self._observe)
        if isinstance(shipped, SimulatedModel):
            self._toolkit.offer(self._served(shipped))

    def answer(self, request: Request) -> Reply:
        return self._toolkit.answer(request)

    def close(self) -> None:
        self._toolkit.close()

    def _served(self, shipped: SimulatedModel) -> ServedModel:
        return ServedModel(shipped.built, shipped.simulator, shipped.files[0])

    def _observe(
        self, request: Request, model: ServedModel, fed: Arrays, options: Mapping[str, Any], outputs: Arrays
    ) -> None:
        built, line = model.built, request.lines[0].number if request.lines else None
        if built.build.batch_size == 1:
            inputs = dict(zip(built.input_names, model.seen(fed, options)))
            named = dict(zip(built.output_names, outputs))
            self.calls.append(SessionCall(model.file, line, inputs, named, built.precision))


class ExactStandIn(RknnStandIn):
    """Reads the arrays as the runtime does, and answers with the ONNX model, so that no rounding hides a fault."""

    def _served(self, shipped: SimulatedModel) -> ServedModel:
        return _AnsweredByOnnx(shipped.built, shipped.simulator, shipped.files[0])


def stand_in_for_script(run: Run, model: ConvertedModel) -> ExactStandIn | None:
    """Return the stand-in with which a model's ``infer.py`` is checked, if it needs one."""
    return ExactStandIn(run, None, model) if isinstance(model, SimulatedModel) else None


class _AnsweredByOnnx(ServedModel):
    _engine: OnnxEngine | None = None

    def infer(self, fed: Arrays, options: Mapping[str, Any]) -> list[np.ndarray]:
        self._engine = self._engine or OnnxEngine(self.built.onnx)
        return list(self._engine(self.seen(fed, options)))
