"""The graph that the toolkit sees, once the arguments of its ``load_onnx`` have cut and sized the file."""

from __future__ import annotations

from typing import Any

import onnx

from mmdeploy_parity.errors import InputError, suggest
from mmdeploy_parity.graph.walk import needed_nodes, node_inputs
from mmdeploy_parity.runners.onnx import graph_inputs, load_graph
from mmdeploy_parity.runtimes.rknn.toolkit.build import RknnBuild


def graph_for(build: RknnBuild) -> onnx.ModelProto:
    """Return the ONNX model with the inputs, sizes and outputs of a build, in the build's order."""
    model = load_graph(build.onnx_file)
    graph, arguments = model.graph, build.load_onnx
    sizes = arguments.get('input_size_list') or (build.config.get('dynamic_input') or [None])[0]
    if not (sizes or arguments.get('inputs') or arguments.get('outputs')):
        return model
    inferred = onnx.shape_inference.infer_shapes(model).graph.value_info
    known = {name: onnx.ValueInfoProto(name=name) for node in graph.node for name in node.output}
    known.update({value.name: value for value in (*inferred, *graph.input, *graph.output)})
    inputs = _choose(arguments, 'inputs', known) or graph_inputs(model)
    outputs = _choose(arguments, 'outputs', known) or list(graph.output)
    if sizes:
        inputs = _resized(inputs, sizes)
    given = {value.name for value in inputs}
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
        raise InputError(f'load_onnx.input_size_list needs a shape for each of {len(inputs)} inputs, not {sizes!r}.')
    return [
        onnx.helper.make_tensor_value_info(
            value.name, value.type.tensor_type.elem_type or onnx.TensorProto.FLOAT, shape
        )
        for value, shape in zip(inputs, sizes)
    ]
