"""Measure each layer's error, and graft the graph's version of a layer into PyTorch."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import onnx
import torch
from scipy.spatial.distance import cdist

from mmdeploy_parity.errors import RunnerError
from mmdeploy_parity.explain.trace.calls import ModuleTensor, record_calls, watching
from mmdeploy_parity.explain.trace.layers import Layer, pair_layers
from mmdeploy_parity.graph.stretches import GraphIndex
from mmdeploy_parity.results.explanation import LayerError

# Runs the PyTorch model on inputs in the ONNX model's order, and returns its outputs in that model's order.
Forward = Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]]

# fp32 rounding gives a layer's own error of about 1e-7 to 1e-6.
DEPARTURE = 1e-4
_NOISE_FLOOR = 1e-3
_MAX_ROWS, _MAX_COLUMNS = 256, 512


class Tracer:
    """Compares a model with its ONNX export layer by layer, keeping each layer's largest error over the samples.

    Args:
        forward: Must make the module calls that the exporter saw.
        inputs: Any sample. It shows which modules are called, and in which order.
    """

    def __init__(self, model: torch.nn.Module, graph: onnx.ModelProto, forward: Forward, inputs: Sequence[np.ndarray]):
        self._model = model
        self.graph = GraphIndex(graph)
        self.layers = pair_layers(model, record_calls(model, lambda: forward(inputs)), self.graph, inputs)
        self._by_port = {layer.port: index for index, layer in enumerate(self.layers) if layer.port}
        self._last_reader = {name: index for index, layer in enumerate(self.layers) for name in layer.stretch.sources}
        self._errors = np.full((len(self.layers), 2), np.nan)

    def add_sample(self, forward: Forward, inputs: Sequence[np.ndarray]) -> None:
        theirs = dict(zip(self.graph.inputs, inputs))
        ours = dict(theirs)

        def visit(port: ModuleTensor, tensor: torch.Tensor) -> None:
            if port in self._by_port:
                self._compare(self._by_port[port], tensor.detach().cpu().numpy(), ours, theirs)

        with watching(self._model, visit):
            outputs = forward(inputs)
        for index, output in zip(range(len(self._by_port), len(self.layers)), outputs):
            self._compare(index, output, ours, theirs)

    def _compare(
        self, index: int, expected: np.ndarray, ours: dict[str, np.ndarray], theirs: dict[str, np.ndarray]
    ) -> None:
        """Measure one layer, and keep only the tensors that later layers read.

        Args:
            ours: The tensors as PyTorch computes them, which give the layer's own error.
            theirs: The tensors as the graph computes them from its own results, which give the accumulated error.
        """
        stretch = self.layers[index].stretch
        accumulated, own = _try(stretch.run, theirs), _try(stretch.run, ours)
        stretch.release()
        errors = [
            _error(expected, accumulated, any_order=stretch.target in self.graph.reordered),
            _error(expected, own, any_order=stretch.selects),
        ]
        if stretch.selects and self.layers[index].port and self.graph.reordered & set(stretch.sources):
            errors[1] = math.nan  # It would join rows in PyTorch's order with rows in its own.
        self._errors[index] = np.fmax(self._errors[index], errors)
        if self._last_reader.get(stretch.target, -1) > index and stretch.target not in ours:
            ours[stretch.target] = expected.copy()  # The next module may work in place.
            if isinstance(accumulated, np.ndarray):
                theirs[stretch.target] = accumulated
        for name in stretch.sources:
            if self._last_reader[name] == index:
                ours.pop(name, None), theirs.pop(name, None)

    def departures(self) -> list[Layer]:
        """Return the layers that are wrong even on correct inputs, in order."""
        return [layer for layer, (_, own) in zip(self.layers, self._errors) if own > DEPARTURE]

    def errors(self) -> list[LayerError]:
        return [
            LayerError(
                module=layer.module,
                node=layer.stretch.main_node,
                accumulated=accumulated if math.isfinite(accumulated) else None,
                own=own if math.isfinite(own) else None,
                departs=own > DEPARTURE,
            )
            for layer, (accumulated, own) in zip(self.layers, self._errors.tolist())
        ]

    @contextmanager
    def grafted(self, model: torch.nn.Module, layers: Sequence[Layer], inputs: Sequence[np.ndarray]) -> Iterator[None]:
        """Make ``model``, the traced one or a copy, compute some layers as the graph does, for one run."""
        values = dict(zip(self.graph.inputs, inputs))
        needed = {name for layer in layers for name in layer.stretch.sources}

        def visit(port: ModuleTensor, tensor: torch.Tensor) -> torch.Tensor | None:
            layer = self.layers[self._by_port[port]] if port in self._by_port else None
            if layer and layer in layers:
                tensor = torch.tensor(layer.stretch.run(values)).to(tensor)
            if layer and layer.stretch.target in needed:
                values.setdefault(layer.stretch.target, tensor.detach().cpu().numpy().copy())
            return tensor

        with watching(model, visit):
            yield


def are_alike(expected: np.ndarray, found: np.ndarray) -> bool:
    """Whether two tensors differ by no more than fp32 rounding."""
    return relative_error(expected, found) <= DEPARTURE


def relative_error(expected: np.ndarray, found: np.ndarray) -> float:
    return _error(expected, found, any_order=False)


def _try(run: Callable[[dict], np.ndarray], values: dict) -> np.ndarray | float:
    """Return the result, or the error that stands for it: NaN if an input is lacking, infinity if it fails."""
    try:
        return run(values)
    except KeyError:
        return math.nan
    except RunnerError:
        return math.inf


def _error(expected: np.ndarray, found: np.ndarray | float, *, any_order: bool) -> float:
    if not isinstance(found, np.ndarray):
        return found
    if any_order:
        return _error_in_any_order(expected, found)
    if expected.shape != found.shape:
        return math.inf
    expected, found = expected.astype(np.float32, copy=False), found.astype(np.float32, copy=False)
    with np.errstate(all='ignore'):
        difference = np.linalg.norm(expected - found)
        if not np.isfinite(difference):  # An attention mask is infinite on both sides.
            same = (expected == found) | (np.isnan(expected) & np.isnan(found))
            expected, found = np.where(same, 0, expected), np.where(same, 0, found)
            difference = np.linalg.norm(expected - found)
        error = difference / max(float(np.linalg.norm(expected)), _NOISE_FLOOR * math.sqrt(max(expected.size, 1)))
    return float(error) if np.isfinite(error) else math.inf


def _error_in_any_order(expected: np.ndarray, found: np.ndarray) -> float:
    """Match each row with its nearest. The median ignores the few rows that a tie in NMS swaps for others."""
    if expected.ndim > 2 and expected.shape[0] == found.shape[0] == 1:
        expected, found = expected[0], found[0]
    if not expected.size or not found.size or expected.ndim < 2 or expected.dtype.kind != 'f':
        return math.nan
    if expected.shape[1:] != found.shape[1:]:
        return math.inf
    ours, theirs = expected.reshape(len(expected), -1), found.reshape(len(found), -1)
    column_step = -(-ours.shape[1] // _MAX_COLUMNS)
    ours, theirs = ours[:_MAX_ROWS, ::column_step], theirs[:, ::column_step]
    norms = np.maximum(np.linalg.norm(ours, axis=1), _NOISE_FLOOR * math.sqrt(ours.shape[1]))
    error = np.median(cdist(ours, theirs).min(axis=1) / norms)
    return float(error) if np.isfinite(error) else math.inf
