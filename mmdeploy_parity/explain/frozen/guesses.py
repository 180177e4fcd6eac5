"""What the export's example may have answered, where it is none of the samples."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice, product
from typing import Any

import numpy as np
import onnx
import torch
from onnx import numpy_helper

from mmdeploy_parity.models.engine import Arrays

_LONGEST_LOOP = 24
_MOST_CONSTANTS = 24
_MOST_TENSORS = 3


def usual_examples(inputs: Arrays) -> Iterator[Arrays]:
    """Yield inputs of the kinds that people export with. Whole numbers may be indices, and stay as they are."""
    generator = np.random.default_rng(0)
    for make in (generator.standard_normal, generator.random, np.zeros, np.ones):
        yield [np.asarray(make(array.shape), array.dtype) if array.dtype.kind == 'f' else array for array in inputs]


def first_states(value: Any, name: str, graph: onnx.ModelProto) -> list:
    """Return what an attribute may have held in the trace. The export itself may have changed it."""
    if isinstance(value, torch.nn.Parameter):
        return []
    if torch.is_tensor(value):
        return [*_alike_in_file(value, name, graph), torch.zeros_like(value), None]
    if isinstance(value, (bool, int, float)):
        return [not value] if isinstance(value, bool) else [type(value)(0), value - 1]
    if type(value) in (list, tuple) and all(map(torch.is_tensor, value)):
        in_file = islice(product(*(_alike_in_file(part, name, graph) for part in value)), _MOST_CONSTANTS)
        return [type(value)(map(torch.zeros_like, value)), None, type(value)(), *map(type(value), in_file)]
    return []


def _alike_in_file(value: torch.Tensor, name: str, graph: onnx.ModelProto) -> list[torch.Tensor]:
    alike = [tensor for tensor in _constants(graph) if tuple(tensor.dims) == value.shape]
    alike.sort(key=lambda tensor: tensor.name != name)
    return [
        torch.tensor(numpy_helper.to_array(tensor)).to(value.device, value.dtype) for tensor in alike[:_MOST_TENSORS]
    ]


def _constants(graph: onnx.ModelProto) -> list[onnx.TensorProto]:
    in_nodes = (item.t for node in graph.graph.node for item in node.attribute if item.HasField('t'))
    return [*graph.graph.initializer, *in_nodes]


def scalar_constants(graph: onnx.ModelProto) -> list[float]:
    scalars = (numpy_helper.to_array(tensor) for tensor in _constants(graph) if np.prod(tensor.dims) == 1)
    return list(dict.fromkeys(array.item() for array in scalars if array.dtype.kind in 'fi' and np.isfinite(array)))


def other_answers(answers: Sequence, constants: Sequence[float], *, is_loop: bool) -> Iterator[tuple]:
    """Yield other answers for a read that gave ``answers`` during one call."""
    first = answers[0]
    if is_loop and isinstance(first, (bool, float)):
        for going_on, ending in _opposites(answers):
            yield from ((*[going_on] * steps, ending) for steps in range(_LONGEST_LOOP))
        return
    for other in _others(first, constants) if answers[1:] else ():
        yield (other,) * len(answers)
    for position, answer in enumerate(answers):
        for other in _others(answer, constants):
            yield (*answers[:position], other, *answers[position + 1 :])


def _opposites(answers: Sequence) -> list[tuple]:
    """Return pairs of answers of which one may keep a loop going, and the other end it."""
    if isinstance(answers[0], bool):
        return [(not answers[-1], answers[-1])]
    return [(np.inf, -np.inf), (-np.inf, np.inf)]


def _others(answer: Any, constants: Sequence[float]) -> list:
    if isinstance(answer, bool):
        return [not answer]
    if isinstance(answer, torch.Size):
        return [torch.Size([length, *answer[1:]]) for length in _others(answer[0], constants)] if answer else []
    if not isinstance(answer, (int, float)):
        return []
    nearest = sorted(constants, key=lambda constant: abs(constant - answer))[:_MOST_CONSTANTS]
    if isinstance(answer, int):
        whole = [int(constant) for constant in nearest if abs(constant) <= 100 * (abs(answer) + 1)]
        return sorted({*range(_LONGEST_LOOP), *whole} - {answer}, key=lambda other: abs(other - answer))
    return [*map(float, nearest), 0.0, answer * 10, answer / 10, -answer]
