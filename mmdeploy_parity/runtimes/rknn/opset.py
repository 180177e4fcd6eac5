"""Name an opset that the toolkit refuses, and lower it."""

from __future__ import annotations

import copy
from collections.abc import Iterable

import onnx
from onnx import helper

from mmdeploy_parity.explain.causes.graph import OpsetUnsupported
from mmdeploy_parity.explain.status import decide_status
from mmdeploy_parity.results.explanation import Finding

# The newest format of the file that goes with opset 19.
_IR_VERSION = 9
# Opset 20 gave two of GridSample's modes new names.
_OLD_MODES = {b'linear': b'bilinear', b'cubic': b'bicubic'}


def name_opset(opset: int, highest: int) -> Finding:
    """The experiment is the load itself, in which the toolkit names the opset."""
    cause, evidence = OpsetUnsupported(), f'The file has opset {opset}, and the toolkit takes at most {highest}.'
    finding = cause.finding(decide_status(cause.id, None, is_named_by_runtime=True), 'the file', evidence=evidence)
    finding.can_accept = False
    return finding


def with_opset(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    """Return a copy under a lower opset. Few operators have changed since, but its outputs must be checked."""
    lowered = copy.deepcopy(model)
    nodes = [older for node in lowered.graph.node for older in _in_older_form(node)]
    del lowered.graph.node[:]
    lowered.graph.node.extend(nodes)
    for entry in lowered.opset_import:
        if entry.domain in ('', 'ai.onnx'):
            entry.version = opset
    lowered.ir_version = min(lowered.ir_version, _IR_VERSION)
    return lowered


def _in_older_form(node: onnx.NodeProto) -> Iterable[onnx.NodeProto]:
    attributes = {attribute.name: attribute for attribute in node.attribute}
    if node.op_type == 'GridSample' and 'mode' in attributes:
        attributes['mode'].s = _OLD_MODES.get(attributes['mode'].s, attributes['mode'].s)
    if node.op_type != 'Gelu' or node.domain or (attributes and attributes['approximate'].s == b'tanh'):
        return [node]
    (x,), (y,) = node.input, node.output
    numbers = dict(root=2**0.5, one=1.0, half=0.5)
    return [
        *(_constant(f'{y}_{name}', value) for name, value in numbers.items()),
        helper.make_node('Div', [x, f'{y}_root'], [f'{y}_scaled'], f'{node.name}/Div'),
        helper.make_node('Erf', [f'{y}_scaled'], [f'{y}_erf'], f'{node.name}/Erf'),
        helper.make_node('Add', [f'{y}_erf', f'{y}_one'], [f'{y}_gate'], f'{node.name}/Add'),
        helper.make_node('Mul', [x, f'{y}_gate'], [f'{y}_twice'], f'{node.name}/Mul'),
        helper.make_node('Mul', [f'{y}_twice', f'{y}_half'], [y], f'{node.name}/Mul_1'),
    ]


def _constant(name: str, value: float) -> onnx.NodeProto:
    return helper.make_node('Constant', [], [name], value=helper.make_tensor(name, onnx.TensorProto.FLOAT, [], [value]))
