"""Give values of unlike range an output each, so that each gets an int8 scale of its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Union

import numpy as np
import onnx

from mmdeploy_parity.errors import InputError
from mmdeploy_parity.graph.edit import EditableGraph, attribute, label
from mmdeploy_parity.repair.extents import Extent, Sample, measure, run

_LAYOUT = ('Reshape', 'Flatten', 'Squeeze', 'Unsqueeze', 'Transpose', 'Identity')
# A part whose range is this many times narrower than the shared one loses two of its eight bits.
_UNLIKE = 4.0


@dataclass(frozen=True)
class _Call:
    """A call of NumPy's ``concatenate``, ``reshape`` or ``transpose``."""

    function: str
    operands: tuple[_Recipe, ...]
    argument: int | tuple[int, ...]


# How to make an original output. A number is the position of a new one.
_Recipe = Union[int, _Call]


def _evaluate(recipe: _Recipe, outputs: Sequence[np.ndarray]) -> np.ndarray:
    if isinstance(recipe, int):
        return outputs[recipe]
    operands = [_evaluate(operand, outputs) for operand in recipe.operands]
    return getattr(np, recipe.function)(operands if recipe.function == 'concatenate' else operands[0], recipe.argument)


def _spell(recipe: _Recipe) -> str:
    if isinstance(recipe, int):
        return f'outputs[{recipe}]'
    operands = ', '.join(map(_spell, recipe.operands))
    if recipe.function == 'concatenate':
        return f'np.concatenate([{operands}], axis={recipe.argument})'
    return f'{operands}.{recipe.function}({recipe.argument})'


@dataclass(frozen=True)
class SplitOutputs:
    """A model with the inputs of the original and more outputs.

    Attributes:
        changes: A sentence for each ``Concat`` that left the graph.
    """

    model: onnx.ModelProto
    changes: list[str]
    _recipes: tuple[_Recipe, ...]

    def join(self, outputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Turn the outputs of `model` into those of the original."""
        if len(outputs) != len(self.model.graph.output):
            raise InputError(f'The split model has {len(self.model.graph.output)} outputs, not {len(outputs)}.')
        return [_evaluate(recipe, outputs) for recipe in self._recipes]

    @property
    def calling_code(self) -> str:
        """Python that does what `join` does, to a list named ``outputs``."""
        lines = ''.join(f'    {_spell(recipe)},\n' for recipe in self._recipes)
        return f'# The outputs of the original model:\noutputs = [\n{lines}]'


class _Splitter:
    def __init__(self, graph: EditableGraph, extents: Mapping[str, Extent], *, dynamic: bool):
        self._graph, self._extents, self._dynamic = graph, extents, dynamic
        self.outputs: list[onnx.ValueInfoProto] = []
        self.changes: list[str] = []

    def _parts(self, name: str) -> list[Extent]:
        """Return the extents of the computed tensors whose values are merely moved into this one."""
        node = self._graph.producer(name, 'Concat', *_LAYOUT)
        if node is None:
            return [self._extents[name]] if name in self._extents else []
        sources = node.input if node.op_type == 'Concat' else node.input[:1]
        return [part for source in sources if self._graph.constant(source) is None for part in self._parts(source)]

    def unlike(self, *names: str) -> bool:
        parts = [part for name in names for part in self._parts(name) if part.peak]
        if not parts:
            return False
        shared = max(part.high for part in parts) - min(part.low for part in parts)
        return shared > _UNLIKE * min(part.high - part.low for part in parts)

    def keep(self, output: onnx.ValueInfoProto) -> int:
        self.outputs.append(output)
        return len(self.outputs) - 1

    def split(self, name: str, stem: str) -> _Recipe:
        """Take apart a tensor of unlike values."""
        node = self._graph.producer(name)
        assert node is not None, 'only a Concat makes values unlike'
        shape = self._extents[name].shape
        if node.op_type == 'Concat':
            return self._split_concat(node, stem)
        inner = self.split(node.input[0], stem)
        if node.op_type == 'Transpose':
            return _Call('transpose', (inner,), tuple(attribute(node, 'perm', reversed(range(len(shape))))))
        if shape == self._extents[node.input[0]].shape:
            return inner
        return _Call('reshape', (inner,), (-1, *shape[1:]) if self._dynamic else shape)

    def _split_concat(self, node: onnx.NodeProto, stem: str) -> _Recipe:
        # Neighbours of like range stay together. So do constants, which the toolkit does not return.
        groups: list[list[str]] = []
        for name in node.input:
            if groups and not (self._parts(name) and self.unlike(*groups[-1], name)):
                groups[-1].append(name)
            else:
                groups.append([name])
        axis = attribute(node, 'axis')
        recipes = [
            self.split(group[0], stem) if len(group) == 1 and self.unlike(*group) else self._expose(group, axis, stem)
            for group in groups
        ]
        ranges = (self._describe(group) for group in groups)
        self.changes.append(f'{label(node)}: the caller joins its parts, whose ranges are {", ".join(ranges)}.')
        return _Call('concatenate', tuple(recipes), axis)

    def _describe(self, group: Sequence[str]) -> str:
        parts = [part for name in group for part in self._parts(name)]
        low, high = min((part.low for part in parts), default=0), max((part.high for part in parts), default=0)
        return f'{low:.3g} to {high:.3g}'

    def _expose(self, group: Sequence[str], axis: int, stem: str) -> int:
        name = self._graph.fresh(f'{stem}_part{len(self.outputs)}')
        if len(group) == 1:
            self._graph.add('Identity', *group, output=name)
        else:
            self._graph.add('Concat', *group, output=name, axis=axis)
        return self.keep(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None))


def split_outputs(model: onnx.ModelProto, samples: Sequence[Sample]) -> SplitOutputs | None:
    """Take each ``Concat`` of unlike ranges out of the end of the graph, and leave the joining to the caller.

    Args:
        model: An fp32 model. It is not changed.
        samples: Its inputs, by name, from which the ranges are taken.

    Returns:
        None if no output is such a ``Concat``, or if joining does not give back the outputs on every sample.
    """
    graph = EditableGraph(model)
    dynamic = bool(graph.dynamic_axes)
    splitter = _Splitter(graph, measure(model, samples), dynamic=dynamic)
    recipes = tuple(
        splitter.split(output.name, output.name) if splitter.unlike(output.name) else splitter.keep(output)
        for output in graph.outputs
    )
    if len(splitter.outputs) == len(recipes):
        return None
    graph.outputs = splitter.outputs
    result = SplitOutputs(graph.to_model(), splitter.changes, recipes)
    for expected, parts in zip(run(model, samples), run(result.model, samples)):
        try:
            if not all(map(partial(np.array_equal, equal_nan=True), expected, result.join(parts))):
                return None
        except ValueError:  # The samples differ in more than their batch size, and one shape cannot serve them all.
            return None
    for output, part in zip(result.model.graph.output, parts):
        if not output.type.tensor_type.HasField('shape'):
            shape = [None] * part.ndim if dynamic else part.shape
            output.type.CopyFrom(onnx.helper.make_tensor_type_proto(output.type.tensor_type.elem_type, shape))
    return result
