"""An export with dynamic axes at other sizes than its samples have. Needs torch, but no OpenMMLab package."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import onnx
import torch

from mmdeploy_parity.check.interfaces import Evidence, FailedProbe, Probing
from mmdeploy_parity.compare.comparator import Judgement
from mmdeploy_parity.compare.tensors import relative_l2
from mmdeploy_parity.errors import ConversionError, InputError, RunnerError, describe, log_error
from mmdeploy_parity.explain.explanation import Search
from mmdeploy_parity.explain.graft import SizeFault
from mmdeploy_parity.explain.status import Contrast
from mmdeploy_parity.explain.trace.tracer import DEPARTURE, Tracer
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.models.module import export_module
from mmdeploy_parity.models.onnx import OnnxEngine, graph_inputs, load_graph
from mmdeploy_parity.results.explanation import Probe
from mmdeploy_parity.results.report import Limit
from mmdeploy_parity.samples.arrays import resampled
from mmdeploy_parity.tasks.module_stream import ModuleStream
from mmdeploy_parity.tasks.tensors import TensorSample

# An axis of one of the module's arguments.
Axis = tuple[int, int]
Shapes = list[tuple[int, ...]]

_NAME = 'other input sizes'
# Doubling keeps a size a multiple of every stride. The other factor makes one that needs rounding.
_FACTORS = (2, 1.4)
_SAMPLES_EXAMINED = 32
_CONTROLS = 3


def dynamic_axes(graph: onnx.ModelProto, positions: Sequence[int]) -> list[list[Axis]]:
    """Return the free axes, in groups that have one name and so one length.

    Args:
        positions: For each of the file's inputs, its position among the module's arguments.
    """
    groups: dict[object, list[Axis]] = {}
    for position, value in zip(positions, graph_inputs(graph)):
        for axis, length in enumerate(value.type.tensor_type.shape.dim):
            if length.dim_value <= 0:
                groups.setdefault(length.dim_param or (position, axis), []).append((position, axis))
    return list(groups.values())


def probe_sizes(evidence: Evidence, groups: Sequence[Sequence[Axis]], *, agrees: bool) -> Probing:
    """Compare at other lengths of the free axes in which the samples do not differ."""
    samples = evidence.samples[:_SAMPLES_EXAMINED]
    shapes = [[array.shape for array in sample.inputs()] for sample in samples]
    unvaried = [group for group in groups if len({row[group[0][0]][group[0][1]] for row in shapes}) == 1]
    if not unvaried:
        return Probing()
    not_checked = ['Other input sizes, which the file takes: the samples do not vary along every dynamic axis.']
    if not agrees or evidence.converted.model.precision != 'fp32':
        return Probing(not_checked=not_checked)
    resized = []
    for other in _other_shapes(shapes[0], unvaried):
        label = ', '.join('x'.join(map(str, shape)) for shape in other)
        resized.append(
            TensorSample(f'{samples[0].name} at {label}', partial(_extended, samples[0], samples[-1], other))
        )
    return probe_on(evidence, resized, _NAME) or Probing(not_checked=not_checked)


def probe_on(evidence: Evidence, samples: Sequence[TensorSample], name: str) -> Probing | None:
    """Compare both models on derived samples. Return None if the module takes none of them."""
    comparator, errors = evidence.comparator, []
    reference, converted, made = comparator.new_predictions(), comparator.new_predictions(), []
    for sample in samples:
        try:
            reference[sample.name] = evidence.task.reference().run(sample)
        except Exception as error:  # At a size that the model itself refuses, there is nothing to compare.
            log_error(error)
            continue
        made.append(sample)
        try:
            converted[sample.name] = evidence.converted.runner.run(sample)
        except RunnerError as error:
            converted[sample.name] = comparator.nothing()
            errors.append((sample, describe(error)))
    if not made:
        return None
    names = [sample.name for sample in made]
    judged = [(sample, comparator.judge_experiment([sample.name], reference, converted)) for sample in made]
    failed = [*errors, *((sample, judgement.reason) for sample, judgement in judged if judgement.fails)]
    whole = comparator.judge_experiment(names, reference, converted)
    if not failed:
        reason = f'They agree on {"; ".join(names)}.'
        return Probing([Probe(name=name, verdict='pass', reason=reason, summary=whole.summary)])
    reason = f'The samples agree, but {failed[0][0].name} does not. {failed[0][1]}'
    failing = list(dict.fromkeys(sample for sample, _ in failed))
    return Probing(
        [Probe(name=name, verdict='fail', reason=failed[0][1], summary=whole.summary)],
        failed=FailedProbe(Limit(verdict='fail', reason=reason), failing, reference, converted),
    )


def _other_shapes(shapes: Shapes, groups: Sequence[Sequence[Axis]]) -> Iterator[Shapes]:
    """Yield shapes with one group of axes enlarged, and with several, since unlike names can mean one length."""
    every = [axis for group in groups for axis in group]
    choices = [*groups, [axis for axis in every if axis[1] == 0], [axis for axis in every if axis[1] > 0]]
    seen = [shapes]
    for factor in _FACTORS:
        for axes in choices:
            other = [
                tuple(
                    round(length * factor) if (position, axis) in axes else length for axis, length in enumerate(shape)
                )
                for position, shape in enumerate(shapes)
            ]
            if other not in seen:
                seen.append(other)
                yield other


def _extended(first: TensorSample, second: TensorSample, shapes: Shapes) -> Arrays:
    """Fill larger shapes with other values. A batch of one repeated sample would hide rows that mix."""
    arrays = []
    for array, filler, shape in zip(first.inputs(), second.inputs(), shapes):
        larger = resampled(np.flip(filler), shape).copy()
        larger[tuple(map(slice, array.shape))] = array
        arrays.append(larger)
    return arrays


class SizeExperiment:
    """Exports the module again, to tell a size that the trace has frozen from a faulty operator.

    Args:
        sample: One on which the file is wrong.
        names: The names of the module's arguments.
    """

    def __init__(
        self, stream: ModuleStream, evidence: Evidence, sample: TensorSample, names: Sequence[str], search: Search
    ):
        self._stream, self._module, self._names, self._search = stream, stream.module, names, search
        self._evidence = replace(evidence, samples=[sample])
        self._sample = sample
        self._graph = load_graph(evidence.converted.model.files[0])
        self._freezes_numbers = False

    def run(self, groups: Sequence[Sequence[Axis]], agreeing: Sequence[TensorSample]) -> SizeFault | None:
        """Return None if the exports cannot be made. The file may have been traced at an agreeing sample's size."""
        shapes = [array.shape for array in self._sample.inputs()]
        others = _control_shapes(shapes, groups, agreeing)
        own = self._export(shapes)
        if own is None:
            return None
        right, found = self._judge(own), None
        for other in others:
            control = self._export(other)
            if control is None:
                continue
            wrong = self._judge(control)
            if right.passes and wrong.fails and _same(self._outputs(control), self._outputs(self._graph)):
                method = f'Ran {self._sample.name} in exports traced at the shapes {list(other)} and {shapes}.'
                return SizeFault(experiment=Contrast(method, wrong, right))
            modules = self._departing(control) - self._departing(own) if wrong.fails else set()
            found = SizeFault({*modules, *(found.modules if found else ())})
        # A branch may have been traced on a side that none of these sizes reaches.
        if found and not found.modules and right.passes and self._freezes_numbers:
            return SizeFault(is_open=True)
        return found

    def _export(self, shapes: Sequence[tuple[int, ...]]) -> onnx.ModelProto | None:
        # Other values than the sample's, or a value that the trace has frozen would pass for a size.
        values = [np.flip(array / 2 if array.dtype.kind == 'f' else array) for array in self._sample.inputs()]
        arguments = [np.array(resampled(array, shape)) for array, shape in zip(values, shapes)]
        file = self._search.scratch / 'traced.onnx'
        try:
            with self._search.progress.step('Exporting at another size'), warnings.catch_warnings(record=True) as seen:
                warnings.simplefilter('always', torch.jit.TracerWarning)
                export_module(self._module, arguments, self._names, len(self._graph.graph.output), file, self._graph)
            self._freezes_numbers |= any(warning.category is torch.jit.TracerWarning for warning in seen)
            return load_graph(file)
        except (ConversionError, InputError) as error:
            log_error(error)
            return None

    def _feed(self, graph: onnx.ModelProto) -> Arrays:
        arguments = dict(zip(self._names, self._sample.inputs()))
        return [arguments[value.name] for value in graph_inputs(graph)]

    def _outputs(self, graph: onnx.ModelProto) -> Arrays | None:
        try:
            return OnnxEngine(graph)(self._feed(graph))
        except RunnerError as error:
            log_error(error)
            return None

    def _judge(self, graph: onnx.ModelProto) -> Judgement:
        evidence, outputs = self._evidence, self._outputs(graph)
        found = {self._sample.name: evidence.comparator.nothing()} if outputs is None else evidence.decoded([outputs])
        return evidence.comparator.judge_experiment(evidence.names, evidence.reference, found)

    def _departing(self, graph: onnx.ModelProto) -> set[str]:
        def forward(_: Arrays) -> Arrays:
            return self._stream.afresh(self._sample.inputs())

        tracer = Tracer(self._module, graph, forward, self._feed(graph))
        tracer.add_sample(forward, self._feed(graph))
        return {layer.module for layer in tracer.departures()}


def _control_shapes(shapes: Shapes, groups: Sequence[Sequence[Axis]], agreeing: Sequence[TensorSample]) -> list[tuple]:
    """Return a few other shapes to export at, with those of the agreeing samples first."""
    known = ([array.shape for array in sample.inputs()] for sample in agreeing[:_SAMPLES_EXAMINED])
    others = dict.fromkeys(tuple(other) for other in (*known, *_other_shapes(shapes, groups)) if other != shapes)
    return list(others)[: _CONTROLS + len(groups)]


def _same(first: Arrays | None, second: Arrays | None) -> bool:
    """Tell whether two models give the same outputs, or both give none."""
    if first is None or second is None:
        return first is second
    return all(relative_l2(*pair) <= DEPARTURE for pair in zip(first, second))
