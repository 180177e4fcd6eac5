"""A fault of the toolkit: it takes a MaxPool whose window is larger than its map for one over the whole map.

That is wrong near the edges, in fp16 too. SPP has such a pool, 13x13, when the input is below 416 pixels.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import onnx

from mmdeploy_parity.errors import RunnerError
from mmdeploy_parity.graph.edit import EditableGraph, attribute, label
from mmdeploy_parity.graph.parts import FixedGraph
from mmdeploy_parity.models.onnx import graph_inputs

# That of a 5x5 window, which is usual in SPP.
_RADIUS = 2


class OversizedPool(NamedTuple):
    node: onnx.NodeProto
    window: Sequence[int]
    sides: Sequence[int]

    @property
    def description(self) -> str:
        window, sides = ('x'.join(map(str, sizes)) for sizes in (self.window, self.sides))
        return f'{label(self.node)}, a {window} MaxPool on a {sides} map'


def oversized_pools(model: onnx.ModelProto) -> list[OversizedPool]:
    """Return the centred pools that the toolkit gets wrong."""
    pools = list(filter(_is_centred_pool, model.graph.node))
    shapes = _input_shapes(model, pools) if pools else {}
    found = []
    for node in pools:
        window, sides = attribute(node, 'kernel_shape'), shapes.get(node.input[0], [])[2:]
        # From twice the side on, every window does cover the whole map.
        if all(sides) and any(side < size < 2 * side - 1 for size, side in zip(window, sides)):
            found.append(OversizedPool(node, window, sides))
    return found


def _input_shapes(model: onnx.ModelProto, pools: Sequence[onnx.NodeProto]) -> dict[str, Sequence[int]]:
    """Infer the shapes, or run the model where they are computed. An axis that varies has the length 0."""
    graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    values = (*graph.input, *graph.value_info)
    shapes: dict[str, Sequence[int]] = {
        value.name: [axis.dim_value for axis in value.type.tensor_type.shape.dim] for value in values
    }
    unknown = [node.input[0] for node in pools if not all(shapes.get(node.input[0]) or [0])]
    inputs = graph_inputs(model)
    if unknown and all(all(shapes[value.name]) for value in inputs):
        types = (onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type) for value in inputs)
        with suppress(RunnerError):  # Not every model runs on zeros.
            fixed = FixedGraph(model, [np.zeros(shapes[value.name], kind) for value, kind in zip(inputs, types)])
            shapes.update({name: fixed.shape(name) for name in unknown if fixed.varies(name)})
    return shapes


def _is_centred_pool(node: onnx.NodeProto) -> bool:
    if node.op_type != 'MaxPool' or len(node.output) > 1 or attribute(node, 'ceil_mode'):
        return False
    window = attribute(node, 'kernel_shape')
    is_dense = set(attribute(node, 'dilations', [1])) == {1}
    return is_dense and attribute(node, 'pads') == 2 * [(size - 1) / 2 for size in window]


def chain_pools(model: onnx.ModelProto) -> tuple[onnx.ModelProto, list[str]]:
    """Return the model with a row of small pools for each such pool, which is exact, and a sentence on each."""
    graph, changes = EditableGraph(model), []
    for pool in oversized_pools(model):
        name, left = pool.node.input[0], [size // 2 for size in pool.window]
        limits = [min(_RADIUS, (side - 1) // 2) or 1 for side in pool.sides]
        while any(left):
            radii = list(map(min, left, limits))
            left = [radius - taken for radius, taken in zip(left, radii)]
            last = {} if any(left) else dict(output=pool.node.output[0], strides=attribute(pool.node, 'strides'))
            name = graph.add('MaxPool', name, kernel_shape=[2 * radius + 1 for radius in radii], pads=2 * radii, **last)
        changes.append(f'The toolkit miscomputes {pool.description}. A row of smaller pools takes its place.')
    return graph.to_model(), changes
