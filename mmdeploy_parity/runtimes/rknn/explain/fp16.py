"""Cheap evidence of fp16 faults: scan an fp32 run for values that fp16 cannot hold, and emulate its rounding."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

from mmdeploy_parity.explain.causes.base import Cause
from mmdeploy_parity.explain.causes.general import Fp16Cancellation, Fp16Overflow, Fp16Underflow
from mmdeploy_parity.graph.parts import FixedGraph, Values
from mmdeploy_parity.graph.ranges import LARGEST
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.models.onnx import OnnxEngine
from mmdeploy_parity.store.spool import Mapped

# Below this, rounding to fp16 can change a value by more than 0.7%.
_TINY = 4e-6
_ROUNDING = 2.0**-11
# The operators that blow up an error near zero, and the position of the operand that does it.
_SINGULAR = {'Div': 1, 'Log': 0, 'Pow': 0, 'Reciprocal': 0, 'Sqrt': 0}
# The toolkit may compute these in steps, whose sums and squares are no tensors of the graph.
_SUMMING = ('GlobalAveragePool', 'ReduceMean')
_SQUARING = ('GroupNormalization', 'InstanceNormalization', 'LayerNormalization', 'LpNormalization', 'ReduceL2')
_WEIGHTED = ('Conv', 'ConvTranspose', 'Gemm', 'MatMul')
# Their constants decide a shape.
_SIZING = ('Resize', 'Upsample', 'Range')


@dataclass(frozen=True)
class Site:
    """A place where fp16 may fail.

    Attributes:
        key: The first faulty node.
        nodes: The nodes that must run in fp32 for no value to be lost here.
        inside: Whether the suspect value lives within the operator, where emulation cannot see it.
    """

    cause: type[Cause]
    key: str
    nodes: frozenset[str]
    evidence: str
    inside: bool = False


def scan(graph: FixedGraph, samples: Iterable[Arrays]) -> list[Site]:
    """Return the sites of all samples, in the graph's order."""
    sites: dict[tuple, Site] = {}
    for sample in samples:
        values = graph.values(sample)
        for site in _Scan(graph, values).sites():
            first = sites.setdefault((site.cause, site.key), site)
            sites[site.cause, site.key] = Site(
                first.cause, first.key, first.nodes | site.nodes, first.evidence, first.inside
            )
    position = {key: index for index, key in enumerate(graph.nodes)}
    return sorted(sites.values(), key=lambda site: position[site.key])


class _Scan:
    """The sites of one sample."""

    def __init__(self, graph: FixedGraph, values: Values):
        self._graph, self._values = graph, values
        self._peak: dict[str, float] = {}
        self._least: dict[str, float] = {}
        for name in (*graph.producer, *graph.consumers):
            if graph.is_float(name) and name not in self._peak:
                sizes = np.abs(values[name])
                self._peak[name] = float(sizes.max(initial=0, where=np.isfinite(sizes)))
                self._least[name] = float(sizes.min(initial=np.inf, where=sizes > 0))

    def sites(self) -> Iterator[Site]:
        for key, node in self._graph.nodes.items():
            if key in self._peak:
                for find in (self._overflow, self._underflow, self._cancellation):
                    yield from find(key, node)

    def _is_tiny(self, tensor: str) -> bool:
        return self._least.get(tensor, 1) < _TINY

    def _overflow(self, key: str, node: onnx.NodeProto) -> Iterator[Site]:
        unmade = [name for name in node.input if name not in self._graph.producer and node.op_type != 'Clip']
        for name in (key, *unmade):
            if self._peak.get(name, 0) > LARGEST:
                nodes = frozenset([key, *self._graph.consumers.get(name, ())])
                yield Site(Fp16Overflow, key, nodes, f'{name} reaches {self._peak[name]:.3g} in fp32.')
                return
        if node.op_type in _SUMMING + _SQUARING:
            operand = np.abs(self._values[node.input[0]]).astype(np.float64)
            count = max(operand.size / max(self._values[key].size, 1), operand.shape[-1] if operand.ndim else 1)
            inner = self._peak[key] * count if node.op_type in _SUMMING else operand.max(initial=0) ** 2 * count
            if inner > LARGEST:
                evidence = f'The sum inside {node.op_type} can reach {inner:.3g}.'
                yield Site(Fp16Overflow, key, frozenset([key]), evidence, inside=True)

    def _underflow(self, key: str, node: onnx.NodeProto) -> Iterator[Site]:
        singular = node.input[_SINGULAR[node.op_type]] if node.op_type in _SINGULAR else ''
        is_square = node.op_type == 'Pow' and np.min(self._values[node.input[1]]) >= 1
        faint = [name for name in (key, *node.input) if 0 < self._peak.get(name, 0) < 4 * _TINY]
        faint = [name for name in faint if name == key or self._values[name].size > 1 or node.op_type == 'Mul']
        if faint:
            yield self._underflow_site(key, faint[0])
        elif self._is_tiny(singular) and not is_square:
            yield self._underflow_site(key, singular)
        elif node.op_type in _SQUARING and np.square(self._values[node.input[0]]).mean(-1).min() < _TINY:
            evidence = f'The squares inside {node.op_type} fall below {_TINY:g}.'
            yield Site(Fp16Underflow, key, frozenset([key]), evidence, inside=True)

    def _underflow_site(self, key: str, tiny: str) -> Site:
        """Return the nodes around a tiny tensor. If they have a guard, that is named in the tensor's place."""
        # A subtraction that leaves tiny values is a fault of its own.
        nodes = self._upstream(key, lambda name: self._is_tiny(name) and not self._cancels(name))
        nodes |= self._downstream(key)
        ordered = [other for other in self._graph.nodes if other in nodes]
        guards = [(one, name) for one in ordered for name in self._graph.nodes[one].input if self._is_guard(name)]
        first, name = guards[0] if guards else (ordered[0], tiny)
        subject, least = 'A guard' if guards else name, self._least[name]
        evidence = f'{subject} is as small as {least:.3g}, which is {np.float16(least):.3g} in fp16.'
        return Site(Fp16Underflow, first, frozenset(nodes), evidence)

    def _is_guard(self, name: str) -> bool:
        return name in self._graph.constants and 0 < self._peak.get(name, 0) < _TINY

    def _cancels(self, tensor: str) -> bool:
        node = self._graph.nodes.get(tensor)
        if node is None or node.op_type not in ('Add', 'Sub') or not self._values[tensor].size:
            return False
        terms, result = sum(np.abs(self._values[name]) for name in node.input), np.abs(self._values[tensor])
        noise = _ROUNDING * np.asarray(terms)
        return bool(np.linalg.norm(noise) > 0.01 * np.linalg.norm(result) or np.mean(noise > 0.25 * result) > 0.02)

    def _cancellation(self, key: str, node: onnx.NodeProto) -> Iterator[Site]:
        if self._cancels(key):
            # The terms must be exact all the way from where they grew so much larger than the result.
            size = 4 * float(np.abs(self._values[key]).mean())
            nodes = self._upstream(key, lambda name: self._peak.get(name, 0) > size, depth=10)
            nodes |= self._upstream(key, self._graph.is_float, depth=3) | self._downstream(key)
            terms = np.broadcast_to(np.abs(self._values[node.input[0]]), self._values[key].shape)
            result = np.abs(self._values[key])
            worst = np.argmax(_ROUNDING * terms - result)
            evidence = (
                f'Terms of about {terms.flat[worst]:.3g} leave {result.flat[worst]:.3g}; fp16 keeps three digits.'
            )
            yield Site(Fp16Cancellation, key, frozenset(nodes), evidence)

    def _upstream(self, key: str, follows: Callable[[str], bool], depth: int = 8) -> set[str]:
        nodes, front = {key}, {key}
        for _ in range(depth):
            names = [name for one in front for name in self._graph.reads(one) if name in self._graph.producer]
            found = {self._graph.producer[name] for name in names if follows(name)} - nodes
            nodes |= found
            # The way ends at a learnt layer, or one fault would take the whole network with it.
            front = {one for one in found if not self._is_learnt(one)}
        return nodes

    def _is_learnt(self, key: str) -> bool:
        node = self._graph.nodes[key]
        return node.op_type in _WEIGHTED and not any(item.name == 'group' and item.i > 1 for item in node.attribute)

    def _downstream(self, key: str) -> set[str]:
        nodes, front = {key}, {key}
        for _ in range(6):
            front = {other for one in front if self._is_tiny(one) for other in self._graph.consumers.get(one, ())}
            nodes |= front
            front = {one for one in front if not self._is_learnt(one)}
        return nodes


def rounded_constants(graph: FixedGraph, keys: Collection[str]) -> Values:
    """Return the constants of some nodes as fp16 holds them."""
    nodes = [graph.nodes[key] for key in keys if graph.nodes[key].op_type not in _SIZING]
    names = {name for node in nodes for name in node.input if name in graph.constants and graph.is_float(name)}
    with np.errstate(over='ignore'):
        return {name: graph.constants[name].astype(np.float16).astype(np.float32) for name in names}


def emulate(graph: FixedGraph, samples: Sequence[Arrays], exempt: Collection[str] = ()) -> Sequence[Arrays]:
    """Run in ONNX Runtime, rounding to fp16 all that the nodes but those ``exempt`` read and write."""
    nodes: list[onnx.NodeProto] = []
    done = set()

    def rounding(source: str, target: str) -> None:
        nodes.append(helper.make_node('Cast', [source], [f'{target}#half'], to=onnx.TensorProto.FLOAT16))
        nodes.append(helper.make_node('Cast', [f'{target}#half'], [target], to=onnx.TensorProto.FLOAT))

    for key, original in graph.nodes.items():
        node = onnx.NodeProto()
        node.CopyFrom(original)
        rounds = key not in exempt
        for position, name in enumerate(node.input if rounds else ()):
            if graph.is_float(name) and (position == 0 or node.op_type not in _SIZING):
                node.input[position] = f'{name}#rounded'
                if name not in done:
                    done.add(name)
                    rounding(name, f'{name}#rounded')
        nodes.append(node)
        if rounds and graph.is_float(key):
            node.output[list(node.output).index(key)] = f'{key}#exact'
            rounding(f'{key}#exact', key)
    engine = OnnxEngine(graph.assemble(nodes, graph.inputs, graph.outputs), optimise=False)
    return Mapped(engine, samples)
