"""Which of a graph's outputs are probabilities. Their values do not say: coordinates can lie within 0 and 1 too."""

from __future__ import annotations

import onnx

_SQUASHING = {'Sigmoid': 'Sigmoid', 'HardSigmoid': 'Sigmoid', 'Softmax': 'Softmax'}
_KEEPS_VALUES = frozenset(
    [
        'Cast',
        'DequantizeLinear',
        'Flatten',
        'Gather',
        'Identity',
        'QuantizeLinear',
        'ReduceMax',
        'Reshape',
        'Resize',
        'Slice',
        'Split',
        'Squeeze',
        'Transpose',
        'Unsqueeze',
        'Upsample',
    ]
)


def squashing_operators(graph: onnx.GraphProto) -> dict[str, str]:
    """Return ``Sigmoid`` or ``Softmax`` for each output whose values all come from one, by the output's name."""
    found: dict[str, str] = {}
    for node in graph.node:
        sources = node.input if node.op_type == 'Concat' else node.input[:1] if node.op_type in _KEEPS_VALUES else ()
        if node.op_type in _SQUASHING:
            found[node.output[0]] = _SQUASHING[node.op_type]
        elif sources and all(source in found for source in sources):
            found.update(dict.fromkeys(node.output, found[sources[0]]))
    return {output.name: found[output.name] for output in graph.output if output.name in found}
