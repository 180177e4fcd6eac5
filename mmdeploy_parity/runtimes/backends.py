"""The backends that do more than mmdeploy's manager, by their names in a deploy config."""

from __future__ import annotations

from mmdeploy_parity.runtimes.backend import Backend
from mmdeploy_parity.runtimes.rknn.backend import RknnBackend
from mmdeploy_parity.runtimes.tensorrt import TensorRtBackend
from mmdeploy_parity.runtimes.tf32 import TorchScriptBackend

BACKENDS: dict[str, type[Backend]] = {
    'rknn': RknnBackend,
    'tensorrt': TensorRtBackend,
    'torchscript': TorchScriptBackend,
}


def backend_type(name: str) -> type[Backend]:
    return BACKENDS.get(name, Backend)
