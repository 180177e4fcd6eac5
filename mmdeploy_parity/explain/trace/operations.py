"""Find the single PyTorch operations that lie within one layer, so that each can be run alone."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from mmdeploy_parity.explain.trace.calls import OUTPUT, ModuleTensor, first_tensor, watching
from mmdeploy_parity.explain.trace.layers import Layer
from mmdeploy_parity.explain.trace.tracer import are_alike
from mmdeploy_parity.models.module import as_array

Values = Mapping[str, np.ndarray]

# These hand a tensor's values to Python, where a trace cannot follow them.
VALUE_READS = frozenset(
    {'__array__', '__bool__', '__contains__', '__float__', '__index__', '__int__'}
    | {'allclose', 'equal', 'is_nonzero', 'item', 'numpy', 'tolist'}
)
_QUERIES = frozenset({'__get__', '__len__', 'dim', 'numel', 'size'})


@dataclass(frozen=True)
class Operation:
    """A call of one of torch's own modules or functions.

    Attributes:
        module: Makes that call, and nothing else, on ``inputs``.
        sources: The tensors of the ONNX graph that have the values of ``inputs``.
        is_stock_module: Whether the exporter names the call, so that the graph's nodes for it are known by name.
    """

    name: str
    module: torch.nn.Module
    inputs: Sequence[np.ndarray]
    sources: Sequence[str]
    is_stock_module: bool = False


@dataclass
class FunctionCalls:
    """The calls of torch's functions on a layer's tensors, and whether Python read any tensor's values before them."""

    operations: list[Operation] = field(default_factory=list)
    follow_a_value_read: bool = False


def module_operation(
    model: torch.nn.Module, layer: Layer, inputs: Sequence[np.ndarray], values: Values
) -> Operation | None:
    """Return the layer as one operation, if it is a module of ``torch.nn`` that gets the same inputs in the graph."""
    if layer.port is None or layer.port.position != OUTPUT:
        return None
    module = model.get_submodule(layer.module)
    sources = _sources_of(inputs, values)
    if not (sources and type(module).__module__.startswith('torch.nn.')):
        return None
    alone = module if layer.folded_norm is None else torch.nn.Sequential(module, model.get_submodule(layer.folded_norm))
    return Operation(type(module).__name__, deepcopy(alone).eval(), inputs, sources, is_stock_module=True)


def function_calls(model: torch.nn.Module, layer: Layer, run: Callable[[], Any], values: Values) -> FunctionCalls:
    """Run the model, and record each call up to the layer's end whose tensors are all among ``values``."""
    found, ended = FunctionCalls(), list[object]()

    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
            if not ended:
                _record(found, function, args, kwargs or {}, values)
            return function(*args, **(kwargs or {}))

    def note_end(port: ModuleTensor, _: torch.Tensor) -> None:
        if port == layer.port:
            ended.append(port)

    # The model's own end comes before its caller turns the outputs into arrays.
    with watching(model, note_end), model.register_forward_hook(lambda *_: ended.append(None)), Recorder():
        run()
    return found


def _record(found: FunctionCalls, function: Any, args: tuple, kwargs: dict[str, Any], values: Values) -> None:
    name = getattr(function, '__name__', '')
    if name in VALUE_READS:
        found.follow_a_value_read = True
        return
    positions = [position for position, value in enumerate(args) if _is_activation(value)]
    shapes = {array.shape for array in values.values()}
    if name in _QUERIES or not all(tuple(args[position].shape) in shapes for position in positions):
        return
    inputs = [as_array(args[position]) for position in positions]
    if sources := _sources_of(inputs, values):
        found.operations.append(Operation(name, _Call(function, args, kwargs, positions).eval(), inputs, sources))


def _is_activation(value: Any) -> bool:
    return torch.is_tensor(value) and not isinstance(value, torch.nn.Parameter) and not value.is_complex()


def _sources_of(inputs: Sequence[np.ndarray], values: Values) -> list[str]:
    """Return the last tensor that has each input's values, or nothing if one input has none."""
    sources = []
    for array in inputs:
        alike = [name for name, value in values.items() if are_alike(array, value)]
        if not alike:
            return []
        sources.append(alike[-1])
    return sources


class _Call(torch.nn.Module):
    """A function with all its arguments fixed but the tensors at some positions."""

    def __init__(self, function: Callable, args: tuple, kwargs: dict[str, Any], positions: Sequence[int]):
        super().__init__()
        self._function = function
        self._args = [value.detach() if torch.is_tensor(value) else value for value in args]
        self._kwargs = kwargs
        self._positions = positions

    def forward(self, *inputs: torch.Tensor) -> Any:
        args = list(self._args)
        for position, tensor in zip(self._positions, inputs):
            args[position] = tensor
        return first_tensor(self._function(*args, **self._kwargs))
