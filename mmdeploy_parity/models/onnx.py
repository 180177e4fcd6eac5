"""ONNX files, and ONNX Runtime on the CPU. Needs neither torch nor an OpenMMLab package."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from google.protobuf.message import DecodeError
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from mmdeploy_parity.errors import InputError, MissingOperatorError, RunnerError, describe
from mmdeploy_parity.settings import Precision

DYNAMO_SCOPES = 'pkg.torch.onnx.name_scopes'

_QUANTISED_OPERATORS = ('QuantizeLinear', 'DequantizeLinear', 'DynamicQuantizeLinear', 'QLinear')
_UNREGISTERED = re.compile(r'mmdeploy:(\w+)\(-?\d+\) is not a registered function/op')
_UNIMPLEMENTED = re.compile(r'Could not find an implementation for (\w+)\(')


def load_graph(path: Path, *, weights: bool = True) -> onnx.ModelProto:
    """Read an ONNX file. Without ``weights``, external data stays on disk."""
    try:
        model = onnx.load(str(path), format='protobuf', load_external_data=weights)
    except (DecodeError, OSError, ValueError, onnx.checker.ValidationError) as error:
        raise InputError(f'{path} is not a whole ONNX file ({describe(error)}). Export it again.') from None
    if not model.graph.output or not model.opset_import:
        raise InputError(f'{path} is not a whole ONNX file. Export it again.')
    for tensor in filter(uses_external_data, model.graph.initializer):
        place = ExternalDataInfo(tensor)
        file = path.parent / place.location
        if not file.is_file() or file.stat().st_size < (place.offset or 0) + (place.length or 0):
            raise InputError(f'{path} keeps weights in {place.location}, which is missing or cut short. Copy it too.')
    return model


def is_quantised(model: onnx.ModelProto) -> bool:
    return any(node.op_type.startswith(_QUANTISED_OPERATORS) for node in model.graph.node)


def is_training_norm(node: onnx.NodeProto) -> bool:
    """In train mode a batch norm hands on its statistics."""
    return node.op_type == 'BatchNormalization' and len(node.output) > 1


def node_metadata(node: onnx.NodeProto) -> dict[str, str]:
    """Return what the dynamo exporter notes on a node. Before version 1.16, onnx does not read that."""
    return {entry.key: entry.value for entry in getattr(node, 'metadata_props', ())}


def is_from_dynamo(model: onnx.ModelProto) -> bool:
    return any(DYNAMO_SCOPES in node_metadata(node) for node in model.graph.node)


def graph_precision(model: onnx.ModelProto) -> Precision:
    """Tell the precision from the file itself, since a config can describe another."""
    if is_quantised(model):
        return 'int8'
    weights = {tensor.data_type for tensor in model.graph.initializer}
    return 'fp16' if onnx.TensorProto.FLOAT16 in weights else 'fp32'


def operator_library() -> str | None:
    """Return the path of mmdeploy's operators for ONNX Runtime, if mmdeploy is in use and they have been built."""
    if not sys.modules.get('mmdeploy'):
        return None
    from mmdeploy.backend.onnxruntime.init_plugins import get_ops_path

    return get_ops_path() if os.path.exists(get_ops_path()) else None


def mmdeploy_operators(model: onnx.ModelProto) -> list[str]:
    return sorted({node.op_type for node in model.graph.node if node.domain == 'mmdeploy'})


def open_session(model: Path | onnx.ModelProto, *, optimise: bool = True) -> onnxruntime.InferenceSession:
    """Load a model into ONNX Runtime, with mmdeploy's custom operators where they have been built.

    A file runs as it would in the user's program. A graph in memory serves as a reference, so it runs literally.
    """
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    # Threads that spin after a run would take the cores from PyTorch, which runs in turn with them.
    options.add_session_config_entry('session.intra_op.allow_spinning', '0')
    if not isinstance(model, Path) and is_quantised(model):
        # The fused int8 kernels saturate on a CPU without VNNI, which can cost more than quantisation itself.
        options.add_session_config_entry('session.disable_quant_qdq', '1')
        options.add_session_config_entry('session.x64quantprecision', '1')
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        # Such sessions run a few times each, which does not repay packing weights or pooling memory.
        options.add_session_config_entry('session.disable_prepacking', '1')
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    library = operator_library()
    if library:
        options.register_custom_ops_library(library)
    source = str(model) if isinstance(model, Path) else model.SerializeToString()
    try:
        return onnxruntime.InferenceSession(source, options, providers=['CPUExecutionProvider'])
    except Exception as error:  # ONNX Runtime's errors share no base class.
        message = f'ONNX Runtime cannot load the model: {describe(error)}'
        # In another domain, or without mmdeploy's library, the user's own program may bring the operator.
        missing = _UNIMPLEMENTED.search(str(error)) or (library and _UNREGISTERED.search(str(error)))
        raise (MissingOperatorError(message, missing[1]) if missing else RunnerError(message)) from error


class OnnxEngine:
    """Runs an ONNX model.

    Args:
        model: The file, or a graph in memory.
        output_names: The outputs to return, in order. By default all, in the file's order.
        optimise: Whether ONNX Runtime may fuse and drop nodes.
    """

    def __init__(
        self, model: Path | onnx.ModelProto, output_names: Sequence[str] | None = None, *, optimise: bool = True
    ):
        self._session = open_session(model, optimise=optimise)
        self.inputs = self._session.get_inputs()
        present = [output.name for output in self._session.get_outputs()]
        self.output_names = list(output_names or present)
        if not set(self.output_names) <= set(present):
            raise InputError(
                f'The model has the outputs {present}, but the deploy config names {self.output_names}. '
                'Use the config that the model was converted with.'
            )

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        feed = {
            meta.name: array.astype(np.float16) if meta.type == 'tensor(float16)' else array
            for meta, array in zip(self.inputs, inputs)
        }
        try:
            outputs = self._session.run(self.output_names, feed)
        except Exception as error:
            shapes = ', '.join(str(array.shape) for array in inputs)
            raise RunnerError(f'ONNX Runtime failed on an input of shape {shapes}: {describe(error)}') from error
        return [output.astype(np.float32) if output.dtype == np.float16 else output for output in outputs]


def graph_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """Return the inputs that must be fed. Old exporters list the weights among them."""
    weights = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in weights]


def opset_of(model: onnx.ModelProto) -> int:
    return max((entry.version for entry in model.opset_import if entry.domain in ('', 'ai.onnx')), default=1)
