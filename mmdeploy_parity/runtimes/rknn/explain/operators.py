"""Find an operator that the toolkit gets wrong, and cut it out for a bug report."""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import numpy as np
import onnx

from mmdeploy_parity.compare.tensors import relative_l2
from mmdeploy_parity.files import write_text
from mmdeploy_parity.graph.parts import Values
from mmdeploy_parity.runtimes.rknn.explain.case import BuildChange
from mmdeploy_parity.runtimes.rknn.explain.experiments import BuildExperiments
from mmdeploy_parity.runtimes.rknn.toolkit.parts import SimulatedPart, part_config

# Ten times what rounding one layer's result to fp16 costs.
OWN_ERROR_LIMIT = 5e-3
_LARGEST_REPRODUCER = 8
_SCRIPT = Path(__file__).with_name('reproduce.py')


def first_true(count: int, holds: Callable[[int], bool]) -> int:
    """Return the first position at which ``holds``, which is taken to hold from there on and at the last one."""
    low, high = 0, count - 1
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if holds(middle) else (middle + 1, high)
    return low


def part_error(
    experiments: BuildExperiments, changes: Sequence[BuildChange], keys: Collection[str], values: Values
) -> float:
    """Build some nodes alone, and return their error on the correct inputs."""
    entering, leaving = experiments.graph.boundary(keys)
    results = SimulatedPart(
        experiments.free_worker(), experiments.graph, entering, leaving, experiments.build(changes)
    )(values)
    return max(relative_l2(values[name], array) for name, array in results.items())


def bisect_graph(
    experiments: BuildExperiments, changes: Sequence[BuildChange], values: Values, limit: float
) -> str | None:
    """Return the node with which the start of the graph begins to fail.

    A fault of fusion is gone once the inner tensors are exposed, so no trace shows it.
    """
    keys = list(experiments.graph.nodes)

    def fails(position: int) -> bool:
        return part_error(experiments, changes, keys[: position + 1], values) > limit

    position = first_true(len(keys), fails)
    return keys[position] if fails(position) else None


def smallest_failing(
    experiments: BuildExperiments, changes: Sequence[BuildChange], key: str, values: Values
) -> tuple[list[str], float] | None:
    """Return the fewest nodes up to ``key`` that still fail on correct inputs, and their error."""
    graph, keys = experiments.graph, [key]
    position = {name: index for index, name in enumerate(graph.nodes)}
    while (error := part_error(experiments, changes, keys, values)) <= OWN_ERROR_LIMIT:
        earlier = [graph.producer[name] for name in graph.boundary(keys)[0] if name in graph.producer]
        if not earlier or len(keys) == _LARGEST_REPRODUCER:
            return None
        keys.append(max(earlier, key=position.__getitem__))
    return keys, error


def write_reproducer(
    experiments: BuildExperiments, changes: Sequence[BuildChange], keys: Collection[str], values: Values
) -> Path:
    """Return an archive of the failing nodes with their inputs, the right outputs and a script that runs them."""
    folder = experiments.scratch / 'reproducer'
    folder.mkdir(parents=True, exist_ok=True)
    entering, leaving = experiments.graph.boundary(keys)
    onnx.save(experiments.graph.part(entering, leaving), folder / 'model.onnx')
    np.savez_compressed(folder / 'inputs.npz', *(values[name] for name in entering))
    np.savez_compressed(folder / 'expected.npz', *(values[name] for name in leaving))
    settings = {'config': part_config(experiments.build(changes)), 'max_relative_l2': OWN_ERROR_LIMIT}
    write_text(folder / 'settings.json', json.dumps(settings, indent=2) + '\n')
    shutil.copyfile(_SCRIPT, folder / _SCRIPT.name)
    return Path(shutil.make_archive(str(folder), 'zip', folder.parent, folder.name))
