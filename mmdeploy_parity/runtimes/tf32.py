"""Backends whose fp32 is TF32 on recent NVIDIA GPUs, which has the ten bits of fp16."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

import torch

from mmdeploy_parity.check.interfaces import ConvertedModel
from mmdeploy_parity.runtimes.backend import Backend, ManagedModel
from mmdeploy_parity.settings import Precision

_FIRST_WITH_TF32 = (8, 0)


class Tf32Model(ManagedModel):
    @property
    def rounding(self) -> Precision:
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


class TorchScriptBackend(Backend):
    """A trace stores ``allow_tf32=True`` in each convolution, so no later setting of PyTorch switches TF32 off."""

    def model_of(self, files: Sequence[Path], onnx_file: Path | None) -> ConvertedModel:
        if torch.device(self.deployment.device).type == 'cuda':
            return Tf32Model(self.deployment, files, None)
        return super().model_of(files, onnx_file)
