"""Run a model in fp32, to learn the ranges of its tensors and to check that an edit changed nothing."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import onnx
from onnx import numpy_helper

from mmdeploy_parity.errors import InputError, RunnerError, describe
from mmdeploy_parity.graph.edit import EditableGraph
from mmdeploy_parity.graph.walk import node_inputs
from mmdeploy_parity.models.onnx import open_session
from mmdeploy_parity.store.spool import Mapped, Spool

Sample = Mapping[str, np.ndarray]

_FP32_RELATIVE_L2 = 1e-4
# An output below this share of its size on other samples, such as the distance of equal images, is judged absolutely.
_NEAR_ZERO = 0.1
_NUDGES = (-2, -1, 1, 2)
_NOISIEST = 50
_LARGEST_FOLDED = 2**16


@dataclass(frozen=True)
class Extent:
    """The shape of an fp32 tensor, and its finite values over all samples. ``low`` to ``high`` includes zero."""

    shape: tuple[int, ...]
    low: float
    high: float
    mean: float

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)


def run(model: onnx.ModelProto, samples: Sequence[Sample]) -> Iterator[list[np.ndarray]]:
    """Yield the outputs for each sample, computed node by node as the file has them."""
    if not samples:
        raise InputError('A graph edit is fitted to data. Give at least one sample.')
    session = open_session(model, optimise=False)
    names = [meta.name for meta in session.get_inputs()]
    for sample in samples:
        if not set(names) <= set(sample):
            raise InputError(f'The model takes the inputs {names}, but a sample has {list(sample)}.')
        try:
            yield session.run(None, {name: sample[name] for name in names})
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise RunnerError(f'ONNX Runtime failed on a sample: {describe(error)}') from error


def _exposing(model: onnx.ModelProto, names: Sequence[str]) -> onnx.ModelProto:
    exposed = onnx.ModelProto()
    exposed.CopyFrom(model)
    exposed.graph.ClearField('output')
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return exposed


def fold_constants(model: onnx.ModelProto, samples: Sequence[Sample]) -> onnx.ModelProto:
    """Return a model in which small tensors that are computed from weights alone are constants, as edits need them."""
    graph = EditableGraph(model)
    fixed = {tensor.name for tensor in model.graph.initializer}
    computed: list[str] = []
    for node in graph.nodes:
        if fixed.issuperset(node_inputs(node)) and not node.op_type.startswith('Random'):
            fixed.update(node.output)
            computed += [name for name in node.output if name and graph.constant(name) is None]
    if computed:
        for name, value in zip(computed, next(run(_exposing(model, computed), samples))):
            if isinstance(value, np.ndarray) and value.size <= _LARGEST_FOLDED:
                graph.add('Constant', output=name, value=numpy_helper.from_array(value))
    return graph.to_model()


def measure(model: onnx.ModelProto, samples: Sequence[Sample]) -> dict[str, Extent]:
    """Return the extent of each fp32 input and of each fp32 tensor that a node writes."""
    return survey(model, samples)[0]


def survey(model: onnx.ModelProto, samples: Sequence[Sample]) -> tuple[dict[str, Extent], Spool]:
    """Return what `measure` does, and the model's outputs for each sample from the same runs."""
    output_names = [output.name for output in model.graph.output]
    names = list(dict.fromkeys([*(name for node in model.graph.node for name in node.output if name), *output_names]))
    extents: dict[str, Extent] = {}
    outputs = Spool()
    for arrays, sample in zip(run(_exposing(model, names), samples), samples):
        values = {**sample, **dict(zip(names, arrays))}
        outputs.append([values[name] for name in output_names])
        for name, array in values.items():
            if isinstance(array, np.ndarray) and array.dtype == np.float32:
                extents[name] = _widened(extents.get(name, Extent(array.shape, 0.0, 0.0, 0.0)), array, len(samples))
        del values, arrays[:]  # Or two samples' tensors would be held at once.
    return extents, outputs


def _widened(known: Extent, array: np.ndarray, samples: int) -> Extent:
    total = array.sum(dtype=float)
    finite = array
    if not math.isfinite(total):
        finite = array[np.isfinite(array)]
        total = finite.sum(dtype=float)
    low, high = finite.min(initial=known.low), finite.max(initial=known.high)
    return Extent(known.shape, float(low), float(high), known.mean + float(total) / max(array.size, 1) / samples)


class Baseline:
    """A model's fp32 outputs, and how far from them rounding alone can take a result.

    That is a relative L2 of 1e-4. It is more only where the model itself is less sure: a formula that cancels moves
    further than that when the last digit of its input changes.
    """

    def __init__(self, model: onnx.ModelProto, samples: Sequence[Sample]):
        self._model, self._samples = model, samples
        self._expected = Spool(run(model, samples))
        norms = np.array([[_norm(output) for output in outputs] for outputs in self._expected])
        self._allowed = _FP32_RELATIVE_L2 * np.maximum(norms, _NEAR_ZERO * norms.max(axis=0))

    @cached_property
    def _allowed_with_noise(self) -> np.ndarray:
        noise = np.zeros_like(self._allowed)
        for steps in _NUDGES:
            nudged = Mapped(partial(_nudged, steps=steps), self._samples)
            noise = np.maximum(noise, self._distances(run(self._model, nudged)))
        # A jump, as when a tie in an ArgMax breaks the other way, is not rounding noise.
        return np.maximum(self._allowed, np.where(noise < _NOISIEST * self._allowed, 2 * noise, 0))

    def _distances(self, results: Iterable[Sequence[np.ndarray]]) -> np.ndarray:
        return np.array([list(map(_distance, *pair)) for pair in zip(self._expected, results)])

    def matches(self, model: onnx.ModelProto) -> bool:
        """Tell whether another model runs, and gives these outputs on every sample."""
        try:
            return self.allows(run(model, self._samples))
        except RunnerError:
            return False

    def allows(self, results: Iterable[Sequence[np.ndarray]]) -> bool:
        """Tell whether these are the outputs for every sample, but for rounding."""
        distances = self._distances(results)
        return bool((distances <= self._allowed).all() or (distances <= self._allowed_with_noise).all())


def _nudged(sample: Sample, steps: int) -> Sample:
    return {name: _nudge(array, steps) for name, array in sample.items()}


def _nudge(array: np.ndarray, steps: int) -> np.ndarray:
    if array.dtype != np.float32:
        return array
    return np.asarray(array * (1 + steps * np.finfo(np.float32).eps), np.float32)


def _norm(array: np.ndarray) -> float:
    return float(np.linalg.norm(array[np.isfinite(array)].astype(float))) if array.dtype.kind == 'f' else 0.0


def _distance(expected: np.ndarray, actual: np.ndarray) -> float:
    if expected.shape != actual.shape or expected.dtype.kind != 'f':
        return 0.0 if np.array_equal(expected, actual) else math.inf
    finite = np.isfinite(expected)
    if not np.array_equal(expected[~finite], actual[~finite], equal_nan=True) or not np.isfinite(actual[finite]).all():
        return math.inf
    return float(np.linalg.norm(actual[finite] - expected[finite].astype(float)))
