"""TensorRT, whose builder needs a process of its own and whose fp32 is TF32."""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from mmdeploy.apis.utils import to_backend

from mmdeploy_parity.check.interfaces import ConvertedModel
from mmdeploy_parity.runtimes.backend import Backend, ManagedModel
from mmdeploy_parity.runtimes.onnxruntime import OnnxModel
from mmdeploy_parity.settings import Precision

_FIRST_WITH_TF32 = (8, 0)


class TensorRtModel(ManagedModel):
    @property
    def rounding(self) -> Precision:
        """TF32 is on by default, and has the ten bits of fp16."""
        return 'fp16' if self.precision == 'fp32' and self._may_use_tf32 else self.precision

    @property
    def _may_use_tf32(self) -> bool:
        if os.environ.get('NVIDIA_TF32_OVERRIDE') == '0':
            return False
        device = torch.device(self._deployment.device)
        return device.type != 'cuda' or torch.cuda.get_device_capability(device) >= _FIRST_WITH_TF32

    def not_checked(self) -> list[str]:
        tf32 = 'Agreement in full fp32: TF32 is held to the limits of fp16. NVIDIA_TF32_OVERRIDE=0 switches it off.'
        return super().not_checked() + [tf32] * (self.rounding != self.precision)


class TensorRtBackend(Backend):
    def call_converter(self, *arguments: Any, **options: Any) -> Sequence[str | None]:
        """The builder makes a second CUDA context, which would break PyTorch's in this process."""
        with ProcessPoolExecutor(1, multiprocessing.get_context('spawn')) as child:
            return child.submit(_convert, *arguments, **options).result()

    def model_of(self, files: Sequence[Path], onnx_file: Path | None) -> ConvertedModel:
        return TensorRtModel(self.deployment, files, OnnxModel([onnx_file], precision='fp32') if onnx_file else None)


def _convert(*arguments: Any, **options: Any) -> Sequence[str | None]:
    """mmdeploy's own function is wrapped, and cannot be pickled."""
    return to_backend(*arguments, **options)
