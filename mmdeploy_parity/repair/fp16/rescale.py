"""Store each tensor that does not fit fp16 multiplied by a power of two, which costs no digit.

A tensor's *shift* is that power's exponent. Shifts travel through operators that are homogeneous, are folded into
weights where there are some, and are undone as soon as the true values fit again.
"""

from __future__ import annotations

import math
from collections.abc import Collection

import numpy as np
import onnx

from mmdeploy_parity.graph.edit import EditableGraph, attribute, label
from mmdeploy_parity.graph.walk import node_inputs
from mmdeploy_parity.repair.fp16.constants import find_guard, must_not_be_zero
from mmdeploy_parity.repair.fp16.limits import FAINT, ROOMY, SMALLEST, Extents, working_peak

# f(s * x) = s * f(x), where x is these inputs together.
_FIRST_INPUT = (
    *('Identity', 'Reshape', 'Flatten', 'Squeeze', 'Unsqueeze', 'Transpose', 'Expand', 'Tile', 'Slice', 'Split'),
    *('Gather', 'GatherElements', 'GatherND', 'DepthToSpace', 'SpaceToDepth', 'Resize', 'Upsample', 'Dropout', 'Cast'),
    *('Relu', 'LeakyRelu', 'PRelu', 'Abs', 'Neg', 'MaxPool', 'AveragePool', 'GlobalMaxPool', 'GlobalAveragePool'),
    *('ReduceSum', 'ReduceMean', 'ReduceMax', 'ReduceMin', 'ReduceL1', 'ReduceL2', 'CumSum', 'TopK'),
)
_ALL_INPUTS = ('Add', 'Sub', 'Sum', 'Mean', 'Max', 'Min', 'Clip', 'Concat', 'Where', 'Pad')
_PRODUCTS = ('Mul', 'Div', 'MatMul', 'Gemm', 'Conv', 'ConvTranspose')
_SCALE_FREE = ('Shape', 'Size', 'Sign', 'ArgMax', 'ArgMin', 'LpNormalization')
_NORMALISATIONS = ('LayerNormalization', 'InstanceNormalization')
_SATURATING = ('Softmax', 'Sigmoid', 'HardSigmoid', 'Tanh', 'Erf')
# Beyond this those are constant, in fp32 too.
_SATURATED = 128.0
# A shift that is needed anyway may be this much lower than it must be, which saves a node.
_SLACK = 3
_LIFTED_PEAK = 1.0
_LIFTED_GUARD = 2.0**-18


class _Rescaler:
    def __init__(self, graph: EditableGraph, extents: Extents, never_lift: Collection[str]):
        self._graph, self._extents, self._never_lift = graph, extents, set(never_lift)
        self._written: dict[str, int] = {}  # The shift with which a tensor's node writes it.
        self._wanted: dict[str, int] = {}  # The shift nearest to 0 with which it fits.
        self._versions: dict[tuple[str, int], str] = {}
        self.changes: list[str] = []

    def at(self, name: str, shift: int) -> str:
        """Return a tensor that holds ``name`` times ``2 ** shift``. Shift 0 keeps the original name."""
        graph, written = self._graph, self._written.get(name, 0)
        if not name or shift == written == 0:
            return name
        if (name, shift) not in self._versions:
            constant = graph.constant(name)
            if constant is not None:
                version = graph.add_constant(np.ldexp(constant, shift))
            else:
                source = self._versions.get((name, written), name)
                version = graph.add('Mul', source, 2.0 ** (shift - written), output=None if shift else name)
            self._versions[name, shift] = version
        return self._versions[name, shift]

    def _shift(self, name: str) -> int:
        return self._wanted.get(name, 0)

    def _is_float(self, name: str) -> bool:
        constant = self._graph.constant(name)
        return name in self._extents if constant is None else constant.dtype == np.float32

    def _peak(self, name: str) -> float:
        constant = self._graph.constant(name)
        if constant is None:
            return self._extents[name].peak
        return float(np.abs(constant).max(initial=0, where=np.isfinite(constant)))

    def _room(self, peak: float) -> int:
        """Return the largest shift that leaves headroom above this peak."""
        return math.floor(math.log2(ROOMY / peak)) if peak else 0

    def _lift(self, node: onnx.NodeProto) -> int:
        """Return the shift that keeps a faint product, or a guard, from rounding to zero."""
        name, peak = node.output[0], self._extents[node.output[0]].peak
        if self._is_faint_by_chance(node):
            self._never_lift.add(name)
        if name in self._never_lift or not peak:
            return 0
        guard = find_guard(self._graph, node)
        if guard and guard[1] < SMALLEST and must_not_be_zero(self._graph, name):
            needed = math.ceil(math.log2(_LIFTED_GUARD / guard[1]))
            # A tensor that was dead on these samples may not be on others.
            if needed <= self._room(max(peak, 1)):
                return needed
        multiplies = node.op_type in (*_PRODUCTS, 'Pow')
        if peak < FAINT and (multiplies or any(self._shift(source) > 0 for source in node.input)):
            return math.floor(math.log2(_LIFTED_PEAK / peak))
        return 0

    def _is_faint_by_chance(self, node: onnx.NodeProto) -> bool:
        """Whether the node gives, or passes on, a difference that is faint only on these samples, as a flat image's."""
        peak = self._extents[node.output[0]].peak
        sources = [source for source in self._graph.variables(node) if source in self._extents]
        cancels = node.op_type in ('Add', 'Sub') and any(self._peak(source) > 4 * peak for source in sources)
        return peak < math.sqrt(FAINT) and (cancels or not self._never_lift.isdisjoint(sources))

    def visit(self, node: onnx.NodeProto) -> None:
        """Let a node work on shifted tensors if it can, and otherwise give it the true values."""
        if not (self._read_shifted(node) or self._write_shifted(node)):
            for source in node_inputs(node):
                self.at(source, 0)

    def _write_shifted(self, node: onnx.NodeProto) -> bool:
        """Replace a node by one whose output is shifted, if it needs that and has a way to."""
        graph = self._graph
        if not (node.output[0] in self._extents and node.domain in ('', 'ai.onnx') and graph.variables(node)):
            return False
        peak = max(self._extents[output].peak for output in node.output if output in self._extents)
        lift, held = self._lift(node), max(peak, working_peak(node, self._extents))
        target, reads_shifted = min(lift, self._room(held)), any(map(self._shift, node.input))
        plan = self._plan(node, target) if target or reads_shifted else None
        if plan is None:
            return False
        shifts, result = plan
        wanted = min(lift, self._room(peak))
        if wanted - _SLACK <= result < wanted < 0:
            wanted = result
        outputs = [self._record_output(output, result, wanted) for output in node.output]
        if not reads_shifted:
            self.changes.append(f'{label(node)}: values up to {held:.3g} are computed times 2^{result}.')
        graph.add_like(node, [self.at(source, shifts.get(i, 0)) for i, source in enumerate(node.input)], outputs)
        return True

    def _record_output(self, name: str, written: int, wanted: int) -> str:
        """Note the shifts of a float output, and return the name under which its node writes it."""
        if name not in self._extents:
            return name
        self._written[name], self._wanted[name] = written, wanted
        self._versions[name, written] = self._graph.fresh(f'{name}_scaled') if written else name
        return self._versions[name, written]

    def _plan(self, node: onnx.NodeProto, target: int) -> tuple[dict[int, int], int] | None:
        """Return the shifts of the inputs, by position, that give the output a shift near ``target``, and that."""
        graph, kind = self._graph, node.op_type
        if kind in _FIRST_INPUT and self._is_float(node.input[0]):
            shift = self._common_shift(node.input[:1], target)
            return {0: shift}, shift
        if kind in _ALL_INPUTS and not (kind in ('Clip', 'Pad') and graph.opset < 11):
            floats = {position: name for position, name in enumerate(node.input) if self._is_float(name)}
            shift = self._common_shift(floats.values(), target)
            return dict.fromkeys(floats, shift), shift
        if kind in _PRODUCTS and graph.variables(node)[0] in node.input[:2]:
            return self._plan_product(node, target)
        if kind == 'BatchNormalization':
            shift = self._shift(node.input[0])
            return {0: shift, 1: target - shift, 2: target, 3: shift}, target
        return self._plan_power(node, target)

    def _plan_power(self, node: onnx.NodeProto, target: int) -> tuple[dict[int, int], int] | None:
        kind = node.op_type
        power = self._graph.scalar(node.input[1]) if kind == 'Pow' else {'Sqrt': 0.5, 'Reciprocal': -1.0}.get(kind)
        if power and (2 * power).is_integer():
            shift = self._shift(node.input[0])
            if power > 1 and (target > 0 or shift * power > target):
                shift = math.floor(target / power)
            if shift * power % 1:
                shift -= 1
            return {0: shift}, int(shift * power)
        return None

    def _plan_product(self, node: onnx.NodeProto, target: int) -> tuple[dict[int, int], int]:
        names, signs = node.input[:2], (1, -1 if node.op_type == 'Div' else 1)
        shifts = list(map(self._shift, names))
        peaks = [self._peak(name) or 1.0 for name in names]

        def missing() -> int:
            return target - shifts[0] - signs[1] * shifts[1]

        free = []  # The factors that vary. A divisor keeps its shift.
        for side, name in enumerate(names):
            if self._graph.constant(name) is not None:  # It takes all that it can hold, which costs no node.
                least = min(0, math.ceil(math.log2(FAINT / peaks[side])))
                shifts[side] = min(max(signs[side] * missing(), least), max(0, self._room(peaks[side])))
            elif signs[side] > 0:
                free.append(side)
        # What is too large must shrink before the node. What is too small can grow after it, unless it is faint.
        while missing() < 0 or (missing() > 0 and target > 0):
            step = 1 if missing() > 0 else -1
            side = min(free, key=lambda side: step * peaks[side] * 2.0 ** shifts[side], default=0)
            shifts[side] += step
        if names[0] == names[1]:
            shifts = [min(shifts)] * 2
        result = target - missing()
        return {0: shifts[0], 1: shifts[1], 2: result}, result

    def _common_shift(self, names: Collection[str], target: int) -> int:
        lowered = [shift for shift in map(self._shift, names) if shift < 0]
        return min([target, *lowered])

    def _read_shifted(self, node: onnx.NodeProto) -> bool:
        """Let an operator that is not homogeneous read a shifted input, if it has a way to."""
        graph, kind = self._graph, node.op_type
        shift = self._shift(node.input[0]) if node.input else 0
        saturates = shift < 0 and kind in _SATURATING
        if not (saturates or (shift and kind in (*_SCALE_FREE, *_NORMALISATIONS, 'Log'))):
            return False
        source, others = self.at(node.input[0], shift), [self.at(name, 0) for name in node.input[1:]]
        if kind == 'Log':
            graph.add('Sub', graph.add('Log', source), shift * math.log(2), output=node.output[0])
            return True
        if kind == 'Softmax':
            rank = len(self._extents[node.input[0]].shape)
            axis = attribute(node, 'axis', -1 if graph.opset >= 13 else 1) % rank
            axes = [axis] if graph.opset >= 13 else list(range(axis, rank))
            source = graph.add('Sub', source, graph.add_reduction('ReduceMax', source, axes))
        if saturates:
            bound = _SATURATED * 2.0**shift
            source = graph.add('Mul', graph.add_clip(source, -bound, bound), 2.0**-shift)
        if kind in _NORMALISATIONS:
            epsilon = attribute(node, 'epsilon', 1e-5) * 4.0**shift
            kept = {found.name: attribute(node, found.name) for found in node.attribute}
            graph.add(kind, source, *others, output=node.output[0], **{**kept, 'epsilon': epsilon})
        else:
            graph.add_like(node, [source, *others], node.output)
        return True


def rescale(graph: EditableGraph, extents: Extents, never_lift: Collection[str]) -> list[str]:
    """Edit the graph, and say where each run of shifted tensors starts.

    Args:
        never_lift: Tensors that may be faint on these samples and are known to be large on others.
    """
    rescaler = _Rescaler(graph, extents, never_lift)
    for node in list(graph.nodes):
        rescaler.visit(node)
    for output in graph.outputs:
        rescaler.at(output.name, 0)
    return rescaler.changes
