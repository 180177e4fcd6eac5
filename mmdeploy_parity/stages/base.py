"""What a stage is, and what it is given."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmdeploy_parity.results.base import Verdict
from mmdeploy_parity.results.report import StageResult
from mmdeploy_parity.runners.engine import Engine
from mmdeploy_parity.runners.onnx import OnnxEngine
from mmdeploy_parity.runtimes.rknn.toolkit.simulator import Simulator
from mmdeploy_parity.settings import Precision, Step, Tolerance

if TYPE_CHECKING:
    from mmdeploy_parity.runners.host import HostModel
    from mmdeploy_parity.stages.job import Job

ONNX_RUNTIME = 'onnxruntime'


@dataclass(frozen=True)
class ConvertedModel:
    """What a conversion step produced.

    Attributes:
        files: The model files that ship.
        onnx_file: The ONNX model that is this one, or that this one was made from.
        simulator: The live build, for an RKNN model.
        rebuilt: Whether that build is another than the one that wrote ``files``.
        host_normalises: Whether mean and std are applied before the model, not inside it.
    """

    runtime: str
    precision: Precision
    files: Sequence[Path]
    onnx_file: Path | None = None
    simulator: Simulator | None = None
    rebuilt: bool = False
    host_normalises: bool = True

    @property
    def is_onnx_export(self) -> bool:
        """Whether this is the exporter's own result, not a backend's."""
        return self.runtime == ONNX_RUNTIME and self.precision == 'fp32'

    def open(self, host: HostModel) -> Engine:
        if self.simulator:
            return self.simulator
        if self.runtime == ONNX_RUNTIME:
            return OnnxEngine(self.files[0], host.onnx_output_names)
        return host.open_backend(self.files)


class Stage(ABC):
    """Compares a converted model with PyTorch. Register a subclass in `mmdeploy_parity.registry.STAGES`.

    Args:
        after: The conversion step whose result it checks.
        tolerance: The fields that replace the defaults of the model's precision.
    """

    def __init__(self, *, after: Step, tolerance: Tolerance | None = None):
        self.after = after
        self.tolerance = tolerance

    def prepare(self, job: Job) -> None:  # noqa: B027 - optional
        """Run before the export: raise `InputError` if the stage cannot serve this job."""

    @abstractmethod
    def run(self, job: Job, model: ConvertedModel) -> StageResult:
        """Judge the model. An exception makes the stage inconclusive and does not stop later stages."""

    def result(self, model: ConvertedModel, verdict: Verdict, reason: str, **details: Any) -> StageResult:
        return StageResult(
            type=type(self).__name__,
            after=self.after,
            runtime=model.runtime,
            precision=model.precision,
            rebuilt=model.rebuilt,
            model_files=[str(file) for file in model.files],
            verdict=verdict,
            reason=reason,
            **details,
        )
