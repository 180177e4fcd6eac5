"""Run a part of a graph in the simulator, alone or with the rest in fp32 on the host."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import numpy as np
import onnx

from mmdeploy_parity.errors import ToolkitError
from mmdeploy_parity.graph.parts import FixedGraph, Values
from mmdeploy_parity.graph.walk import needed_nodes, node_inputs
from mmdeploy_parity.models.onnx import OnnxEngine
from mmdeploy_parity.runtimes.rknn.toolkit.build import RknnBuild
from mmdeploy_parity.runtimes.rknn.toolkit.client import Worker
from mmdeploy_parity.runtimes.rknn.toolkit.simulator import Simulator

# These describe the whole model's inputs or nodes, which a part does not have.
_WHOLE_MODEL_KEYS = ('mean_values', 'std_values', 'quant_img_RGB2BGR', 'dynamic_input', 'inputs_yuv_fmt', 'op_target')


def part_config(build: RknnBuild) -> dict:
    """Return the arguments of ``config`` that apply to any part of a model."""
    return {key: value for key, value in build.config.items() if key not in _WHOLE_MODEL_KEYS}


def _save_calibration(
    graph: FixedGraph, inputs: Sequence[str], samples: Iterable[Sequence[np.ndarray]], folder: Path
) -> list[list[Path]]:
    """Save the values that a part's inputs have on each of the whole graph's samples, and return the files."""
    rows = []
    for number, sample in enumerate(samples):
        values = dict(zip(graph.inputs, sample)) if set(inputs) <= set(graph.inputs) else graph.values(sample)
        rows.append([folder / f'{number}_{position}.npy' for position in range(len(inputs))])
        for file, name in zip(rows[-1], inputs):
            np.save(file, values[name])
    return rows


class SimulatedPart:
    """The nodes between some tensors, built as ``like`` is. It takes its inputs as the graph sees them.

    Args:
        calibration: For int8, the whole graph's inputs for each calibration sample.
    """

    def __init__(
        self,
        worker: Worker,
        graph: FixedGraph,
        inputs: Sequence[str],
        outputs: Sequence[str],
        like: RknnBuild,
        calibration: Iterable[Sequence[np.ndarray]] = (),
    ):
        nodes = needed_nodes(list(graph.nodes.values()), outputs, inputs)
        read = {name for node in nodes for name in node_inputs(node)}
        self.inputs, self.outputs = [name for name in inputs if name in read], list(outputs)
        # The toolkit silently loses an output that it can fold into the one node that reads it. A second reader
        # prevents that, if it is not one that can be dropped too.
        self._negated = {name: f'{name}_negated' for name in outputs if name in read and graph.is_float(name)}
        nodes += [onnx.helper.make_node('Neg', [name], [alias]) for name, alias in self._negated.items()]
        exposed = {self._negated.get(name, name): name for name in outputs}
        folder = worker.folder / 'part'
        folder.mkdir(exist_ok=True)
        onnx.save(graph.assemble(nodes, self.inputs, list(exposed), like=exposed), folder / 'part.onnx')
        rows = _save_calibration(graph, self.inputs, calibration, folder) if like.quantises else []
        changes = dict(onnx_file=folder / 'part.onnx', config=part_config(like), load_onnx={}, calibration=rows)
        unbatched = {key: value for key, value in like.build.items() if key != 'rknn_batch_size'}
        self._simulator = Simulator(worker, like.model_copy(update=dict(changes, build=unbatched)))
        self._graph = graph

    def __call__(self, values: Values) -> Values:
        results = self._simulator.infer([values[name] for name in self.inputs], data_format=['nchw'] * len(self.inputs))
        sizes = [math.prod(self._graph.shape(name)) for name in self.outputs]
        if [array.size for array in results] != sizes:
            raise ToolkitError('The toolkit returned other outputs than a part of the model has.')
        found = zip(self.outputs, results)
        return {name: self._graph.conform(name, -array if name in self._negated else array) for name, array in found}


class SplitModel:
    """A whole model in which some nodes run in fp32 on the host, and all others in the simulator.

    One build holds all of the simulator's pieces. The two sides take turns until the values have passed through.

    Args:
        exact: Results of the host's nodes that are taken from an fp32 run of the whole model.
    """

    def __init__(
        self,
        worker: Worker,
        graph: FixedGraph,
        host_nodes: Collection[str],
        like: RknnBuild,
        calibration: Iterable[Sequence[np.ndarray]] = (),
        exact: Collection[str] = (),
    ):
        self._graph = graph
        self._exact = exact
        self._host_inputs, self._host_outputs = graph.boundary(host_nodes)
        self._host = OnnxEngine(graph.part(self._host_inputs, self._host_outputs))
        entering, leaving = graph.boundary(graph.nodes.keys() - set(host_nodes))
        self._device = SimulatedPart(worker, graph, entering, leaving, like, calibration) if leaving else None
        turn: dict[str, int] = {}
        for key in graph.nodes:
            earlier = [graph.producer[name] for name in graph.reads(key) if name in graph.producer]
            turn[key] = max((turn[one] + (key in host_nodes and one not in host_nodes) for one in earlier), default=0)
        self._turns = max(turn.values()) + 1

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        values = {**self._graph.constants, **dict(zip(self._graph.inputs, inputs))}
        for name in self._host_inputs:
            values.setdefault(name, self._graph.conform(name, np.ones(self._graph.shape(name))))
        in_fp32 = self._graph.values(inputs) if self._exact else {}
        for _ in range(self._turns):
            values.update(zip(self._host_outputs, self._host([values[name] for name in self._host_inputs])))
            values.update({name: in_fp32[name] for name in self._exact})
            if self._device:
                values.update(self._device(values))
        return [values[name] for name in self._graph.outputs]
