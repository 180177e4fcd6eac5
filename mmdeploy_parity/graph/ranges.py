"""Find where an fp32 graph leaves the range of fp16, without holding its tensors."""

from __future__ import annotations

from collections.abc import Collection, Iterable

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.models.onnx import OnnxEngine

LARGEST = 65504.0


def first_overflow(
    model: onnx.ModelProto, samples: Iterable[Arrays], among: Collection[str] | None = None
) -> str | None:
    """Return the place of the first computation that takes values within fp16's range beyond it.

    A huge constant is a mask, which infinity serves as well, so neither it nor what it flows into counts.

    Args:
        among: The tensors that are held in fp16. By default all.
    """
    floats = tensors_of_type(model, TensorProto.FLOAT)
    engine = OnnxEngine(_with_peaks(model, floats), optimise=False)
    for sample in samples:
        peaks = dict(zip(floats, engine(sample)))
        for node in model.graph.node:
            operands = [peaks[name] for name in node.input if name in peaks]
            if not operands or max(operands) > LARGEST:
                continue
            for name in node.output:
                if peaks.get(name, 0) > LARGEST and (among is None or name in among):
                    return f'{name} ({node.op_type})'
    return None


def tensors_of_type(model: onnx.ModelProto, element_type: int) -> list[str]:
    graph = onnx.shape_inference.infer_shapes(model).graph
    # A partition still describes the tensors that were cut away.
    produced = {name for node in graph.node for name in node.output}
    values = (*graph.input, *(value for value in graph.value_info if value.name in produced), *graph.output)
    names = [value.name for value in values if value.type.tensor_type.elem_type == element_type]
    names += [tensor.name for tensor in graph.initializer if tensor.data_type == element_type]
    return list(dict.fromkeys(names))


def _with_peaks(model: onnx.ModelProto, tensors: Iterable[str]) -> onnx.ModelProto:
    """Return a copy whose outputs are the largest magnitudes in some tensors."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    graph = copy.graph
    del graph.output[:]
    graph.initializer.append(numpy_helper.from_array(np.array([-1], np.int64), 'parity flat'))
    graph.initializer.append(numpy_helper.from_array(np.zeros(1, np.float32), 'parity zero'))
    for name in tensors:
        size, flat, padded, peak = (f'{name} {step}' for step in ('size', 'flat', 'padded', 'peak'))
        graph.node.append(helper.make_node('Abs', [name], [size]))
        graph.node.append(helper.make_node('Reshape', [size, 'parity flat'], [flat]))
        graph.node.append(helper.make_node('Concat', [flat, 'parity zero'], [padded], axis=0))  # It may be empty.
        graph.node.append(helper.make_node('ReduceMax', [padded], [peak], keepdims=0))
        graph.output.append(helper.make_tensor_value_info(peak, TensorProto.FLOAT, ()))
    return copy
