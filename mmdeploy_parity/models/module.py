"""Run and export a plain ``torch.nn.Module``. Needs no OpenMMLab package."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from mmdeploy_parity.errors import ConversionError, InputError, describe
from mmdeploy_parity.models.onnx import is_from_dynamo, opset_of
from mmdeploy_parity.models.state import preserving
from mmdeploy_parity.models.writes import writing_through

OPSET = 17 if torch.__version__ >= (1, 13) else 16
_EXPORT_ARGUMENTS = inspect.signature(torch.onnx.export).parameters
HAS_DYNAMO = 'dynamic_shapes' in _EXPORT_ARGUMENTS


class ExportError(ConversionError):
    """``torch.onnx.export`` has raised.

    Attributes:
        blames_opset: Whether its message speaks of the opset, so that a higher one may help.
    """

    def __init__(self, error: Exception):
        super().__init__(f'torch.onnx.export failed: {describe(error)}')
        self.blames_opset = 'opset' in str(error).lower()


@dataclass(frozen=True)
class Exporter:
    """A way to call ``torch.onnx.export``.

    Attributes:
        dynamo: Whether it goes through ``torch.export``, and not through a trace.
        scripted: The paths of the modules that are compiled with ``torch.jit.script`` first. They keep their branches.
        keeps_writes: Whether the trace is shown where each write to a view arrives.
    """

    opset: int = OPSET
    dynamo: bool = False
    scripted: tuple[str, ...] = ()
    keeps_writes: bool = False

    @classmethod
    def of(cls, graph: onnx.ModelProto | None) -> Exporter:
        """Return the way in which a file was made, as nearly as this version of torch can."""
        if graph is None:
            return cls()
        if HAS_DYNAMO and is_from_dynamo(graph):
            return cls(opset_of(graph), dynamo=True)
        return cls(opset_of(graph) if HAS_DYNAMO else min(OPSET, opset_of(graph)))

    @property
    def arguments(self) -> dict[str, Any]:
        if self.dynamo:
            return dict(opset_version=self.opset, dynamo=True, external_data=False)
        return dict(opset_version=self.opset, **({'dynamo': False} if 'dynamo' in _EXPORT_ARGUMENTS else {}))


def as_array(value: Any) -> np.ndarray:
    """Return a copy of a tensor's or an array's values."""
    if isinstance(value, torch.Tensor):
        value = (value.float() if value.dtype == torch.bfloat16 else value).detach().cpu().numpy()
    if not isinstance(value, np.ndarray) or value.dtype.kind not in 'biuf':
        raise InputError(f'A sample holds tensors or arrays of numbers, not {type(value).__name__}.')
    return value.copy()


def argument_names(module: torch.nn.Module) -> list[str]:
    """Return the names of the arguments that ``forward`` takes by position."""
    parameters = inspect.signature(module.forward).parameters.values()
    return [one.name for one in parameters if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]


@contextmanager
def full_precision() -> Iterator[None]:
    """Switch off TF32, with which a GPU's own error would exceed the fp32 tolerance."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    before = cudnn.allow_tf32, matmul.allow_tf32
    cudnn.allow_tf32 = matmul.allow_tf32 = False
    try:
        yield
    finally:
        cudnn.allow_tf32, matmul.allow_tf32 = before


@contextmanager
def evaluating(module: torch.nn.Module) -> Iterator[None]:
    """Run as a deployed model does, and leave each submodule in the mode that it was in."""
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        with torch.no_grad(), full_precision():
            yield
    finally:
        for part, training in modes:
            part.training = training


def run_module(module: torch.nn.Module, inputs: Sequence[np.ndarray], **options: Any) -> list[np.ndarray]:
    """Return the module's tensors, flattened in the exporter's order."""
    return [as_array(tensor) for tensor in _flatten(module(*_tensors(module, inputs), **options))]


def export_module(
    module: torch.nn.Module,
    inputs: Sequence[np.ndarray],
    names: Sequence[str],
    outputs: int,
    file: Path,
    like: onnx.ModelProto | None = None,
    exporter: Exporter | None = None,
) -> None:
    """Export with plain ``torch.onnx.export``, at the shapes of ``inputs``. The module is left as it was.

    Args:
        like: An earlier export, whose output names, dynamic axes and exporter this one gets.
        exporter: Takes the place of that one's.
    """
    exporter = exporter or Exporter.of(like)
    output_names, axes = _outputs_and_axes(outputs, like)
    # The exporter numbers unnamed tensors, but refuses a number as a name.
    numbers = [name for name in (*names, *output_names) if name.isdigit()]
    # Dynamo names them after operators, and lets an output take a name that an inner tensor has.
    aliases = {name: f'tensor_{name}' for name in (*numbers, *(output_names if exporter.dynamo else ()))}
    file.parent.mkdir(parents=True, exist_ok=True)
    try:
        with _prepared(module, _tensors(module, inputs), exporter) as model:
            torch.onnx.export(
                model,
                _tensors(module, inputs),
                str(file),
                input_names=[aliases.get(name, name) for name in names],
                output_names=[aliases.get(name, name) for name in output_names],
                dynamic_axes={aliases.get(name, name): named for name, named in axes.items() if named} or None,
                **exporter.arguments,
            )
    except Exception as error:
        raise ExportError(error) from error
    if aliases:
        _restore_names(file, aliases)


@contextmanager
def _prepared(module: torch.nn.Module, arguments: tuple, exporter: Exporter) -> Iterator[torch.nn.Module]:
    with preserving(module):
        if '' in exporter.scripted:
            yield torch.jit.script(module)
            return
        for path in sorted(exporter.scripted, reverse=True):
            parent, _, name = path.rpartition('.')
            setattr(module.get_submodule(parent), name, torch.jit.script(module.get_submodule(path)))
        with writing_through(module) if exporter.keeps_writes else nullcontext():
            # The exporter's own trace cannot call a compiled module.
            yield torch.jit.trace(module, arguments, check_trace=False, strict=False) if exporter.scripted else module


def _outputs_and_axes(outputs: int, like: onnx.ModelProto | None) -> tuple[list[str], dict[str, dict[int, str]]]:
    """Return the output names and dynamic axes of an earlier export that has as many outputs, or else the defaults."""
    if not like or len(like.graph.output) != outputs:
        return ['output'] if outputs == 1 else [f'output_{index}' for index in range(outputs)], {}
    axes = {}
    for value in (*like.graph.input, *like.graph.output):
        dims = enumerate(value.type.tensor_type.shape.dim)
        axes[value.name] = {axis: dim.dim_param for axis, dim in dims if dim.dim_param}
    return [value.name for value in like.graph.output], axes


def _restore_names(file: Path, aliases: Mapping[str, str]) -> None:
    """Give inputs and outputs their names back. An inner tensor that has one of those gets the alias instead."""
    model = onnx.load(str(file), format='protobuf')
    _rename(model.graph, {**aliases, **{alias: name for name, alias in aliases.items()}})
    onnx.save(model, str(file), format='protobuf')


def _rename(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    for value in (*graph.input, *graph.output, *graph.value_info, *graph.initializer):
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
        for body in (attribute.g for attribute in node.attribute if attribute.HasField('g')):
            _rename(body, names)


def _tensors(module: torch.nn.Module, inputs: Sequence[np.ndarray]) -> tuple[torch.Tensor, ...]:
    device = next((tensor.device for tensor in chain(module.parameters(), module.buffers())), None)
    return tuple(torch.tensor(array, device=device) for array in inputs)


def _flatten(outputs: Any) -> list[torch.Tensor]:
    if isinstance(outputs, torch.Tensor):
        return [outputs]
    if isinstance(outputs, (Mapping, list, tuple)):
        parts = outputs.values() if isinstance(outputs, Mapping) else outputs
        return [tensor for part in parts if part is not None for tensor in _flatten(part)]
    raise InputError(f'The module must return tensors, or lists or dicts of them, not {type(outputs).__name__}.')
