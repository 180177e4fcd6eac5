"""Compute a ratio of squares on values that are divided, at run time, by their own maximum.

A normalisation or a correlation does not change when its inputs are scaled, and its guard with them. No fixed scale
will do for it: a channel may reach 1e6 on one sample and hold nothing but a guard of 1e-6 on the next, which is more
than fp16 spans.
"""

from __future__ import annotations

import math

import onnx

from mmdeploy_parity.graph.edit import EditableGraph, attribute, label
from mmdeploy_parity.repair.fp16.constants import GUARDING, find_guard
from mmdeploy_parity.repair.fp16.identities import factors
from mmdeploy_parity.repair.fp16.limits import FAINT, ROOMY, SMALLEST, SMALLEST_NORMAL, Extents, working_peak

_MIXING = ('ReduceSum', 'ReduceMean', 'ReduceL2', 'GlobalAveragePool', 'AveragePool', 'Conv')
_RESHAPING = ('Identity', 'Expand', 'Reshape', 'Unsqueeze', 'Squeeze', 'Flatten')
_SUMS = ('Add', 'Sub', 'Max', 'Clip', 'Relu', 'Abs', 'Neg')

# A tensor and its degree: dividing the ratio's sources by s divides the tensor by s ** degree.
_Term = tuple[str, float]


class _Ratio:
    """The nodes between a ratio and the tensors that it squares, which are its sources."""

    def __init__(self, graph: EditableGraph, extents: Extents):
        self._graph, self._extents = graph, extents
        self.sources: list[str] = []
        self.inner: dict[_Term, tuple[onnx.NodeProto, dict[str, float]]] = {}

    def trace(self, name: str, degree: float) -> bool:
        """Follow a tensor back to its sources. Return False if it is not homogeneous of this degree."""
        if (name, degree) in self.inner:
            return True
        if name not in self._extents or abs(degree) not in (1, 2):
            return False
        if degree == 1 and (name in self.sources or not self._is_norm(name)):
            self.sources += [name] * (name not in self.sources)
            return True
        node = self._graph.producer(name)
        operands = self._operands(node, degree) if node else None
        if node is None or not operands or not all(self.trace(*term) for term in operands.items()):
            return False
        self.inner[name, degree] = node, operands
        return True

    def _is_norm(self, name: str) -> bool:
        node = self._graph.producer(name, 'Sqrt', 'Pow', 'ReduceL2', 'Mul', 'Div', *GUARDING, *_RESHAPING)
        if node is None:
            return False
        if node.op_type in ('Sqrt', 'Pow'):
            return _power(self._graph, node) == 0.5 and _Ratio(self._graph, self._extents).trace(node.input[0], 2)
        operands = list(self._operands(node, 1) or ())
        return node.op_type == 'ReduceL2' or (len(operands) == 1 and self._is_norm(operands[0]))

    def _operands(self, node: onnx.NodeProto, degree: float) -> dict[str, float] | None:
        """Return the degree that each input needs for the node's output to have ``degree``, if there is one."""
        graph, kind = self._graph, node.op_type
        variables = graph.variables(node)
        if power := _power(graph, node):
            return {variables[0]: degree / power} if variables else None
        if kind == 'Mul':
            return dict.fromkeys(variables, degree / max(len(variables), 1))
        if kind in _SUMS:
            return dict.fromkeys(variables, degree) if self._scales_with_its_terms(node, degree) else None
        if kind in _RESHAPING or (kind in (*_MIXING, 'Div') and variables == node.input[:1] and len(node.input) < 3):
            return {node.input[0]: degree}
        return None

    def _scales_with_its_terms(self, node: onnx.NodeProto, degree: float) -> bool:
        """Whether each constant of a sum or a bound is a positive number, which can be scaled like a guard."""
        variables = self._graph.variables(node)
        constants = [name for name in node.input if name and name not in variables]
        are_guards = all((self._graph.scalar(name) or 0) > 0 for name in constants)
        return are_guards and not node.attribute and (degree > 0 or not constants)

    def guards(self) -> list[tuple[float, float]]:
        """Return each guard's value and degree."""
        found = ((find_guard(self._graph, node), degree) for (_, degree), (node, _) in self.inner.items())
        return [(guard[1], degree) for guard, degree in found if guard]

    def squares(self) -> list[float]:
        """Return the peak of each product of sources."""
        peaks = []
        for (name, _), (node, _) in self.inner.items():
            if node.op_type == 'ReduceL2':
                peaks.append(self._extents[name].peak ** 2)
            elif factors(self._graph, name):
                peaks.append(self._extents[name].peak)
        return peaks

    def at_risk(self) -> bool:
        peak = max(*self.squares(), *(working_peak(node, self._extents) for node, _ in self.inner.values()))
        faint = 0 < min(self.squares()) < FAINT
        return peak > ROOMY or faint or any(value < SMALLEST for value, _ in self.guards())

    def mixed_axes(self) -> list[int] | None:
        """Return the axes along which the scale must be the same, or None if no one scale fits all sources."""
        shapes = [self._extents[name].shape for name in self.sources]
        rank = len(shapes[0])
        axes: set[int] = set()
        for node, _ in self.inner.values():
            if node.op_type in _MIXING:
                shape = self._extents[node.input[0]].shape
                mixed = self._graph.reduced_axes(node, rank)
                if mixed is None or len(shape) != rank:
                    return None
                across_channels = node.op_type == 'Conv' and attribute(node, 'group', 1) != shape[1]
                axes.update(mixed, [1] * across_channels)
        kept = {tuple(1 if axis in axes else size for axis, size in enumerate(shape)) for shape in shapes}
        return sorted(axes) if len(kept) == 1 else None

    def rebuild(self, axes: list[int]) -> dict[_Term, str]:
        """Add the scaled twin of every term."""
        graph = self._graph
        # Where the sources vanish the scale stops here, and the guards are then near 1.
        roots = [2.0 ** round(math.log2(value) / degree) for value, degree in self.guards()]
        floor = max([SMALLEST_NORMAL, *roots])
        peaks = [graph.add('Abs', name) for name in self.sources]
        scale, *others = [graph.add_reduction('ReduceMax', name, axes) for name in peaks] if axes else peaks
        for other in (*others, graph.add_constant(floor)):
            scale = graph.add('Max', scale, other)
        shrink = graph.add('Div', floor, scale)
        twins: dict[_Term, str] = {(name, 1): graph.add('Div', name, scale) for name in self.sources}
        for term, (node, operands) in self.inner.items():
            inputs = [twins[old, operands[old]] if old in operands else old for old in node.input]
            has_guard = node.op_type in _SUMS and len(graph.variables(node)) != len(list(filter(None, node.input)))
            twins[term] = self._guarded_twin(term, inputs, shrink, floor) if has_guard else graph.add_like(node, inputs)
        return twins

    def _guarded_twin(self, term: _Term, inputs: list[str], shrink: str, floor: float) -> str:
        """Add the twin of a node that has a guard, which is scaled too. ``shrink`` is ``floor`` over the scale."""
        graph, (name, degree), (node, operands) = self._graph, term, self.inner[term]
        first = inputs[list(node.input).index(next(iter(operands)))]
        factor = shrink if degree == 1 else graph.add('Mul', shrink, shrink)
        if len(self._extents[name].shape) != len(self._extents[self.sources[0]].shape):
            factor = graph.add('Reshape', factor, graph.add('Shape', first))
        for position, old in enumerate(node.input):
            if value := graph.scalar(old):
                guard = graph.add('Mul', factor, max(value / floor**degree, SMALLEST_NORMAL))
                inputs[position] = graph.add('Max', guard, SMALLEST)
        if node.op_type != 'Clip':
            return graph.add_like(node, inputs)
        for kind, bound in zip(('Max', 'Min'), inputs[1:]):  # The bounds of a Clip must be scalars.
            first = graph.add(kind, first, bound) if bound else first
        return first


def _power(graph: EditableGraph, node: onnx.NodeProto) -> float | None:
    """Return p if the node computes a constant times x ** p."""
    if node.op_type == 'Pow':
        return graph.scalar(node.input[1])
    if node.op_type == 'Div' and graph.constant(node.input[0]) is not None:
        return -1
    return {'Sqrt': 0.5, 'Reciprocal': -1}.get(node.op_type)


def normalise_ratio(graph: EditableGraph, node: onnx.NodeProto, extents: Extents) -> str | None:
    """Rebuild a ``Div``, or a ``Mul`` by a reciprocal, whose squares or guard leave the range of fp16."""
    if node.op_type not in ('Div', 'Mul') or len(graph.variables(node)) != 2:
        return None
    if node.op_type == 'Div':
        readings = [(node.input[0], node.input[1], 1)]
    else:
        readings = [(node.input[0], node.input[1], -1), (node.input[1], node.input[0], -1)]
    for top, bottom, sign in readings:
        for degree in (1, 2):
            ratio = _Ratio(graph, extents)
            if not (ratio.trace(bottom, sign * degree) and ratio.squares() and ratio.trace(top, degree)):
                continue
            axes = ratio.mixed_axes()
            if axes is None or not ratio.at_risk():
                continue
            twins = ratio.rebuild(axes)
            graph.add_like(node, [twins[top, degree], twins[bottom, sign * degree]], node.output)
            return f'{label(node)}: the terms of this ratio are divided by their largest value before they are squared.'
    return None
