"""TensorRT, whose builder needs a process of its own and whose fp32 is TF32."""

from __future__ import annotations

import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from mmdeploy.apis.utils import to_backend

from mmdeploy_parity.check.interfaces import ConvertedModel
from mmdeploy_parity.runtimes.backend import Backend
from mmdeploy_parity.runtimes.onnxruntime import OnnxModel
from mmdeploy_parity.runtimes.tf32 import Tf32Model


class TensorRtBackend(Backend):
    def call_converter(self, *arguments: Any, **options: Any) -> Sequence[str | None]:
        """The builder makes a second CUDA context, which would break PyTorch's in this process."""
        with ProcessPoolExecutor(1, multiprocessing.get_context('spawn')) as child:
            return child.submit(_convert, *arguments, **options).result()

    def model_of(self, files: Sequence[Path], onnx_file: Path | None) -> ConvertedModel:
        return Tf32Model(self.deployment, files, OnnxModel([onnx_file], precision='fp32') if onnx_file else None)


def _convert(*arguments: Any, **options: Any) -> Sequence[str | None]:
    """mmdeploy's own function is wrapped, and cannot be pickled."""
    return to_backend(*arguments, **options)
