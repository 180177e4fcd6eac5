"""Faults in the exported file: the ONNX model does not do what the traced PyTorch model did."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from mmdeploy_parity.explain.case import DetectorCase
from mmdeploy_parity.explain.causes.base import Cause
from mmdeploy_parity.explain.causes.detector import intercept
from mmdeploy_parity.explain.causes.general import OperatorMismatch
from mmdeploy_parity.explain.causes.graph import CheckpointMismatch, TracedShapeConstant
from mmdeploy_parity.explain.causes.proposals import RoiAlignMinSize
from mmdeploy_parity.explain.detector_ladder import DetectorLadder
from mmdeploy_parity.explain.status import Contrast, tested_finding
from mmdeploy_parity.explain.trace.isolation import FaultyOperator, find_faulty_operator
from mmdeploy_parity.explain.trace.layers import Layer, holds_other_weights
from mmdeploy_parity.explain.trace.tracer import Tracer
from mmdeploy_parity.graph.stretches import GraphIndex
from mmdeploy_parity.models.engine import Engine
from mmdeploy_parity.models.onnx import OnnxEngine, load_graph
from mmdeploy_parity.models.reference import Imitation
from mmdeploy_parity.results.explanation import Finding
from mmdeploy_parity.samples.images import ImageSample

# More layers than this are grafted together: the whole file is then another model, not one with a fault.
_MAX_SEPARATE_GRAFTS = 6


@dataclass(frozen=True)
class Graft:
    """An imitation in which PyTorch computes some layers with the file's own nodes.

    Attributes:
        faulty_operator: Runs the first layer's operators alone, which takes an export and is done only once.
    """

    cause: Cause
    layers: Sequence[Layer]
    imitation: Imitation
    faulty_operator: Callable[[], FaultyOperator | None]

    @property
    def is_only_a_place(self) -> bool:
        """Whether it shows where the file departs, and nothing shows why."""
        return isinstance(self.cause, OperatorMismatch) and self.faulty_operator() is None

    def finding(self, contrast: Contrast, rivals: Sequence[str], accept: Collection[str]) -> Finding | None:
        if self.is_only_a_place:
            return None
        first = self.layers[0]
        more = f' So do {len(self.layers) - 1} later layers.' if self.layers[1:] else ''
        evidence = f'{first.description} departs even on correct inputs.{more}'
        finding = tested_finding(self.cause, first.module, contrast, evidence=evidence, rivals=rivals, accept=accept)
        operator = self.faulty_operator() if isinstance(self.cause, OperatorMismatch) else None
        return operator.describe_in(finding) if operator else finding


def trace(case: DetectorCase, ladder: DetectorLadder, onnx_file: Path, samples: Sequence[ImageSample]) -> Tracer:
    """Compare the rewritten model with the file, layer by layer."""
    calls = ladder.calls(samples)
    with _as_exported(case, ladder):
        tracer = Tracer(ladder.rewritten.model, load_graph(onnx_file), *calls[0])
        for forward, inputs in case.progress.timed(calls):
            tracer.add_sample(forward, inputs)
    return tracer


@contextmanager
def _as_exported(case: DetectorCase, ladder: DetectorLadder) -> Iterator[None]:
    # RoiAlign's known difference shows on every empty row of proposals, and would hide the layer that is at fault.
    known = RoiAlignMinSize()
    patch = known.imitate(case.export).patch if known.locate(case.export) else None
    with ladder.rewritten.active(), patch(ladder.rewritten.model) if patch else nullcontext():
        yield


def classify(model: Any, layer: Layer) -> Cause:
    return CheckpointMismatch() if holds_other_weights(model, layer) else OperatorMismatch()


def grafts(case: DetectorCase, ladder: DetectorLadder, tracer: Tracer, *, is_frozen_size: bool) -> list[Graft]:
    """Return an imitation for each layer that departs. Post-processing cannot be grafted: mmdet's has other shapes."""
    layers = [layer for layer in tracer.departures() if layer.port and not layer.stretch.selects]
    groups = [layers] if len(layers) > _MAX_SEPARATE_GRAFTS else [[layer] for layer in layers]

    def patch(group: Sequence[Layer], model: Any) -> AbstractContextManager:
        def around(predict: Callable, batch_inputs: Any, **others: Any) -> Any:
            with tracer.grafted(model, group, [batch_inputs.cpu().numpy()]):
                return predict(batch_inputs, **others)

        return intercept(model, 'predict', around)

    def faulty_operator(layer: Layer) -> FaultyOperator | None:
        calls = ladder.calls(ladder.samples)
        with case.progress.step('Running an operator alone'), _as_exported(case, ladder):
            return find_faulty_operator(ladder.rewritten.model, tracer, layer, calls)

    found = []
    for number, group in enumerate(groups):
        cause = TracedShapeConstant() if is_frozen_size else classify(ladder.rewritten.model, group[0])
        imitation = Imitation(f'graft {number}', patch=partial(patch, group), changes_features=True)
        found.append(Graft(cause, group, imitation, cache(partial(faulty_operator, group[0]))))
    return found


def with_exact_sigmoid(case: DetectorCase, onnx_file: Path) -> Engine | None:
    """Return the file with the proposals' Sigmoid computed as 1 / (1 + exp(-x)), if it has such a node."""
    if case.export.head('RPNHead') is None:
        return None
    model = load_graph(onnx_file)
    graph = GraphIndex(model)
    nodes = []
    for node in graph.nodes:
        # The proposals are scored outside any module, and before anything has been selected.
        if node.op_type == 'Sigmoid' and node.name.count('/') < 2 and node.input[0] not in graph.reordered:
            one, negated, power, total = (f'{node.output[0]}/{step}' for step in ('one', 'negated', 'power', 'total'))
            nodes += [
                helper.make_node('Constant', [], [one], value=numpy_helper.from_array(np.ones((), np.float32))),
                helper.make_node('Neg', node.input, [negated]),
                helper.make_node('Exp', [negated], [power]),
                helper.make_node('Add', [one, power], [total]),
                helper.make_node('Div', [one, total], node.output),
            ]
        else:
            nodes.append(node)
    if len(nodes) == len(graph.nodes):
        return None
    whole = model.graph
    whole.CopyFrom(helper.make_graph(nodes, whole.name, whole.input, whole.output, whole.initializer))
    return OnnxEngine(model, case.detector.host.onnx_output_names)
