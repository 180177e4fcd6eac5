"""The samples of ``check_module``: tensors, tuples or dicts, from any iterable, which is read once."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, combinations
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from mmdeploy_parity.drivers.plain.model import picture_shape
from mmdeploy_parity.drivers.tensor_samples import require_pairs
from mmdeploy_parity.errors import InputError
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.models.module import argument_names, as_array
from mmdeploy_parity.models.onnx import OnnxEngine, graph_inputs, load_graph
from mmdeploy_parity.samples.arrays import in_order
from mmdeploy_parity.store.spool import Spool
from mmdeploy_parity.tasks.module import ModuleTask
from mmdeploy_parity.tasks.tensors import TensorSample


class ModuleSamples:
    """The arguments of ``forward`` for each sample, and what the user's program feeds for it.

    Attributes:
        input_names: The names of those arguments in the ONNX model.
    """

    def __init__(self, module: torch.nn.Module, samples: Any, fed: Any, onnx_file: Path | None):
        first, rows = _peek(samples, 'samples')
        self.input_names = _input_names(module, first, onnx_file)
        arguments = Spool()
        for number, row in enumerate(rows):
            # NumPy makes float64 by default, and no model here takes it.
            arrays = _as_arrays(row, self.input_names, f'sample {number}')
            arguments.append([array.astype(np.float32) if array.dtype == np.float64 else array for array in arrays])
        self.samples = [
            TensorSample(f'sample {number}', partial(arguments.__getitem__, number)) for number in range(len(arguments))
        ]
        self.has_fed = fed is not None
        self._given_fed = fed
        self._fed: Spool | None = None

    def fed(self, names: Sequence[str]) -> Callable[[TensorSample], Arrays] | None:
        """Return what gives the arrays that are fed for a sample, in the order of ``names``. None if none are known."""
        if self._given_fed is None:
            return None
        if self._fed is None:
            rows = enumerate(_peek(self._given_fed, 'fed')[1])
            self._fed = Spool(_as_arrays(row, names, f'fed[{number}]') for number, row in rows)
            require_pairs(len(self._fed), len(self.samples))
        fed, positions = self._fed, {sample: number for number, sample in enumerate(self.samples)}
        return lambda sample: fed[positions[sample]]


def require_shapes(sample: TensorSample, task: ModuleTask, engine: OnnxEngine) -> None:
    for meta, array in zip(engine.inputs, task.feed(sample)):
        fixed = [(ours, theirs) for ours, theirs in zip(array.shape, meta.shape) if isinstance(theirs, int)]
        if meta.shape and (array.ndim != len(meta.shape) or any(ours != theirs for ours, theirs in fixed)):
            raise InputError(
                f'{sample.name}: {meta.name} has the shape {list(array.shape)}, but the ONNX model takes {meta.shape}. '
                'Give samples of that shape, or an ONNX file with dynamic axes.'
            )


def _peek(samples: Any, name: str) -> tuple[Any, Iterator[Any]]:
    """Return the first sample, and all of them."""
    if isinstance(samples, (torch.Tensor, np.ndarray, Mapping)):
        samples = [samples]
    rows = iter(samples if isinstance(samples, Iterable) and not isinstance(samples, str) else ())
    for first in rows:
        return first, chain([first], rows)
    raise InputError(f'{name} must be a list of samples, each a tensor, a tuple of them, or a dict by input name.')


def _input_names(module: torch.nn.Module, sample: Any, onnx_file: Path | None) -> list[str]:
    count = len(sample) if isinstance(sample, (Mapping, list, tuple)) else 1
    names = argument_names(module)
    names = [*names, *(f'input_{index}' for index in range(len(names), count))][:count]
    if onnx_file is None:
        return names
    inputs = graph_inputs(load_graph(onnx_file, weights=False))
    in_file = [value.name for value in inputs]
    # The exporter drops an argument that the trace does not use, such as one that .item() has frozen.
    if len(in_file) < count and set(in_file) <= set(names):
        return names
    if len(in_file) < count and isinstance(sample, (list, tuple)):
        kept = dict(zip(_positions_kept(inputs, sample), in_file))
        return list({**dict(enumerate(names)), **kept}.values()) if kept else in_file
    return in_file


def _positions_kept(inputs: Sequence[onnx.ValueInfoProto], sample: Sequence[Any]) -> tuple[int, ...]:
    """Return the positions of the arguments that a file takes, if their ranks and types leave only one choice."""
    ours = [(array.ndim, array.dtype.kind) for array in map(as_array, sample)]
    types = (value.type.tensor_type for value in inputs)
    theirs = [(len(one.shape.dim), onnx.helper.tensor_dtype_to_np_dtype(one.elem_type).kind) for one in types]
    choices = combinations(range(len(ours)), len(theirs))
    fitting = [choice for choice in choices if [ours[position] for position in choice] == theirs]
    return fitting[0] if len(fitting) == 1 else ()


def _as_arrays(sample: Any, names: Sequence[str], label: str) -> list[np.ndarray]:
    if isinstance(sample, Mapping):
        return in_order({key: as_array(value) for key, value in sample.items()}, names, label)
    arrays = [as_array(value) for value in (sample if isinstance(sample, (list, tuple)) else [sample])]
    if len(arrays) != len(names):
        raise InputError(f'{label} has {len(arrays)} tensors, but the model takes {list(names)}.')
    return arrays


def picture_sources(samples: Any) -> list[str | Path]:
    """Return the paths among which images are sought, if the samples are given as such."""
    paths = samples if isinstance(samples, (list, tuple)) else [samples]
    return list(paths) if paths and all(isinstance(path, (str, Path)) for path in paths) else []


def stand_in_for_pictures(onnx_file: Path | None, size: Sequence[int] | None) -> list[np.ndarray]:
    """Return one sample that names the module's input and can trace it. An existing file needs no trace."""
    return [np.random.default_rng(0).random(picture_shape([1] if onnx_file else size), np.float32)]
