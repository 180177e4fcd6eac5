"""The graph that the toolkit sees, once the arguments of its ``load_onnx`` have cut and sized the file."""

from __future__ import annotations

from typing import Any

import onnx

from mmdeploy_parity.errors import InputError, suggest
from mmdeploy_parity.graph.walk import needed_nodes, node_inputs
from mmdeploy_parity.models.onnx import graph_inputs, load_graph
from mmdeploy_parity.runtimes.rknn.toolkit.build import RknnBuild


def graph_for(build: RknnBuild) -> onnx.ModelProto:
    """Return the ONNX model with the inputs, sizes and outputs of a build, in the build's order."""
    model = load_graph(build.onnx_file)
    graph, arguments = model.graph, build.load_onnx
    listed = listed_shapes(build)
    sizes = listed[0] if listed else arguments.get('input_size_list')
    if not (sizes or arguments.get('inputs') or arguments.get('outputs')):
        return model
    inferred = onnx.shape_inference.infer_shapes(model).graph.value_info
    known = {name: onnx.ValueInfoProto(name=name) for node in graph.node for name in node.output}
    known.update({value.name: value for value in (*inferred, *graph.input, *graph.output)})
    inputs = _choose(arguments, 'inputs', known) or graph_inputs(model)
    outputs = _choose(arguments, 'outputs', known) or list(graph.output)
    if sizes:
        inputs = _resized(inputs, sizes)
        _free_varying_axes(inputs, listed)
    return _cut(model, inputs, outputs)


def _cut(
    model: onnx.ModelProto, inputs: list[onnx.ValueInfoProto], outputs: list[onnx.ValueInfoProto]
) -> onnx.ModelProto:
    """Return the part of a model that computes ``outputs`` from ``inputs``."""
    graph, given = model.graph, {value.name for value in inputs}
    nodes = needed_nodes(graph.node, [value.name for value in outputs], given)
    used = {name for node in nodes for name in node_inputs(node)}
    for value in graph_inputs(model):
        if value.name in used - given:
            raise InputError(f'load_onnx.inputs leaves out {value.name}, which the outputs depend on.')
    weights = [tensor for tensor in graph.initializer if tensor.name in used]
    unsized = [onnx.ValueInfoProto(name=value.name) for value in outputs]
    cut = onnx.helper.make_graph(nodes, graph.name, inputs, unsized, weights)
    return onnx.helper.make_model(
        cut, opset_imports=model.opset_import, ir_version=max(model.ir_version, 4), functions=model.functions
    )


def listed_shapes(build: RknnBuild) -> list[list[list[int]]]:
    """Return the entries of ``dynamic_input``, each of which has a shape for every input."""
    listed = build.config.get('dynamic_input') or []
    try:
        ranks = {tuple(map(len, shapes)) for shapes in listed}
        lengths = [length for shapes in listed for shape in shapes for length in shape]
    except TypeError:
        ranks, lengths = set(), [None]
    if len(ranks) > 1 or not all(isinstance(length, int) and length > 0 for length in lengths):
        raise InputError(
            'config.dynamic_input needs a shape for every input in each entry, such as '
            f'[[[1, 3, 224, 224]], [[1, 3, 160, 160]]], not {listed!r}.'
        )
    return listed


def _free_varying_axes(inputs: list[onnx.ValueInfoProto], listed: list[list[list[int]]]) -> None:
    for value, shapes in zip(inputs, zip(*listed)):
        for axis, lengths in enumerate(zip(*shapes)):
            if len(set(lengths)) > 1:
                value.type.tensor_type.shape.dim[axis].dim_param = f'{value.name}_{axis}'


def _choose(arguments: dict[str, Any], key: str, known: dict[str, onnx.ValueInfoProto]) -> list[onnx.ValueInfoProto]:
    names = arguments.get(key) or []
    if not isinstance(names, list):
        raise InputError(f'load_onnx.{key} must be a list of tensor names, not {names!r}.')
    for name in map(str, names):
        if name not in known:
            raise InputError(f'load_onnx.{key}: the model has no tensor {name!r}. {suggest(name, known)[:300]}')
    return [known[str(name)] for name in names]


def _resized(inputs: list[onnx.ValueInfoProto], sizes: Any) -> list[onnx.ValueInfoProto]:
    shapes = sizes if isinstance(sizes, list) and len(sizes) == len(inputs) else [None]
    if not all(isinstance(shape, list) and all(isinstance(length, int) for length in shape) for shape in shapes):
        raise InputError(f'input_size_list and dynamic_input need a shape for each of {len(inputs)} inputs: {sizes!r}.')
    return [
        onnx.helper.make_tensor_value_info(
            value.name, value.type.tensor_type.elem_type or onnx.TensorProto.FLOAT, shape
        )
        for value, shape in zip(inputs, sizes)
    ]
