"""A repaired deploy config names an edited ONNX model, since the ranges that it sets are those of that graph."""

from __future__ import annotations

import shutil
from pathlib import Path

import numpy as np
import onnx

from mmdeploy_parity.errors import InputError
from mmdeploy_parity.files import file_digest, replacing, require_file
from mmdeploy_parity.models.onnx import graph_inputs, load_graph
from mmdeploy_parity.repair.extents import Baseline


def replace_with_edited(exported: Path, edited: Path) -> None:
    """Put the edited model in the place of the export, once it has given the export's outputs."""
    if file_digest(require_file(edited, 'file of quantization_config.edited_onnx')) == file_digest(exported):
        return
    model = load_graph(exported)
    sample = {value.name: _noise(value) for value in graph_inputs(model)}
    if not Baseline(model, [sample]).matches(load_graph(edited)):
        raise InputError(
            f'{edited} was made from another checkpoint or input shape than this export. Remove edited_onnx, '
            'tensor_ranges and fp16_tensors from quantization_config, and run --fix again.'
        )
    with replacing(exported) as partial:
        shutil.copyfile(edited, partial)


def _noise(value: onnx.ValueInfoProto) -> np.ndarray:
    shape = [max(axis.dim_value, 1) for axis in value.type.tensor_type.shape.dim]
    return np.random.default_rng(0).standard_normal(shape, np.float32)
