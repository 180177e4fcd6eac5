"""A PyTorch module is the reference for raw outputs. Needs torch, but no OpenMMLab package."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from mmdeploy_parity.check.interfaces import Evidence, Probing
from mmdeploy_parity.compare.comparator import Judgement
from mmdeploy_parity.compare.raw import are_finite
from mmdeploy_parity.errors import InputError, RunnerError, describe, log_error
from mmdeploy_parity.explain.causes.base import Cause, MendedByExporting
from mmdeploy_parity.explain.causes.frozen import MendedByAnotherExport
from mmdeploy_parity.explain.explanation import Search
from mmdeploy_parity.explain.frozen.exports import Exports, or_nothing
from mmdeploy_parity.explain.frozen.investigation import FrozenInvestigation, ModuleCase
from mmdeploy_parity.explain.frozen.search import distance
from mmdeploy_parity.explain.graft import SizeFault, TracedModel, explain_export
from mmdeploy_parity.explain.output_order import find_reordering, prove_reordering
from mmdeploy_parity.explain.recalibration import Recalibration
from mmdeploy_parity.explain.trace.tracer import Forward
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.models.onnx import OnnxEngine, load_graph
from mmdeploy_parity.store.spool import Mapped, Spool
from mmdeploy_parity.tasks.meaning import Meaning
from mmdeploy_parity.tasks.module_probes import one_sided_reads, probe_state
from mmdeploy_parity.tasks.module_sizes import Axis, SizeExperiment, dynamic_axes, probe_sizes
from mmdeploy_parity.tasks.module_stream import ModuleStream
from mmdeploy_parity.tasks.tensors import TensorSample, TensorTask

_SAMPLES_EXAMINED = 32


class TorchTask(TensorTask):
    """A task whose export can be traced beside PyTorch, layer by layer."""

    @property
    @abstractmethod
    def module(self) -> torch.nn.Module: ...

    @abstractmethod
    def call(self, sample: Any) -> tuple[Forward, Arrays]:
        """Return what runs the module on a sample as the exporter did, and the ONNX model's inputs."""

    def running(self) -> AbstractContextManager:
        """Return what must be active while the module runs."""
        return nullcontext()

    @property
    def module_paths(self) -> Collection[str]:
        return dict(self.module.named_modules()).keys()

    def why_no_repair(self, cause: Cause) -> str | None:
        return None if isinstance(cause, MendedByExporting) else cause.advice

    def explain(self, evidence: Evidence, search: Search) -> None:
        model, raw = evidence.converted.model, evidence.converted.runner.outputs
        search.progress.plan('the order of the outputs', 'the layer trace')
        if raw is None or self._explain_order(evidence, Mapped(raw, evidence.samples), search):
            return
        if not model.is_onnx_export:
            return

        failing, agreeing = _split(evidence)
        positions = {name: position for position, name in enumerate(evidence.names)}
        order = [positions[sample.name] for sample in (*failing, *agreeing)]
        size_fault = partial(self.size_fault, evidence, failing, agreeing, search) if failing else SizeFault
        accepted = self.explain_file(evidence, order, size_fault, search)
        search.explanation.accepted_reference = evidence.decoded(accepted) if accepted else None

    def explain_file(
        self, evidence: Evidence, order: Sequence[int], size_fault: Callable[[], SizeFault], search: Search
    ) -> Sequence[Arrays] | None:
        """Seek the causes inside the file. Return PyTorch's outputs while it imitates the accepted ones, if any.

        Args:
            order: The positions of the samples, with those that show the gap first.
        """

        def judge(reference: Sequence[Arrays]) -> Judgement:
            return evidence.comparator.judge_experiment(
                evidence.names, evidence.decoded(reference), evidence.converted.predictions
            )

        size, graph = size_fault(), load_graph(evidence.converted.model.files[0])
        traced = TracedModel(self.module, graph, Mapped(self.call, evidence.samples), order)
        with self.running():
            return explain_export(traced, judge, search, size)

    def size_fault(
        self, evidence: Evidence, failing: Sequence[Any], agreeing: Sequence[Any], search: Search
    ) -> SizeFault:
        """Return what is known of the part that the input's size plays in the gap."""

        def shapes(samples: Sequence[Any]) -> set[tuple]:
            return {tuple(array.shape for array in self.feed(sample)) for sample in samples[:_SAMPLES_EXAMINED]}

        return SizeFault(is_open=bool(agreeing) and shapes(failing).isdisjoint(shapes(agreeing)))

    def _explain_order(self, evidence: Evidence, outputs: Sequence[Arrays], search: Search) -> bool:
        search.progress.check_time()
        expected = Mapped(self.reference_outputs, evidence.samples)
        try:
            reordering = find_reordering(expected, outputs, evidence.converted.model.output_names())
        except RunnerError as error:  # A model that does not run on some samples has another fault.
            log_error(error)
            return False
        if reordering is None:
            return False
        judge = evidence.judge_against(evidence.reference)
        if prove_reordering(reordering, Spool(search.progress.timed(outputs)), judge, search):
            search.explanation.accepted_reference = evidence.decoded(Mapped(reordering.imitate, expected))
        return True


class ModuleTask(TorchTask):
    """A plain module. A sample's ``inputs`` are the arguments of its ``forward``.

    Args:
        inputs: The positions, among those arguments, of the ONNX model's inputs. The exporter drops unused ones.
        outputs: The positions, among the module's outputs, of the ONNX model's. By default it has them all.
        names: The names of all the arguments, with which the module can be exported again.
        is_fresh: Whether this run made the export itself, so that another would be the same.
        may_branch: Whether a repaired file may have If and Loop nodes, which the RKNN toolkit does not take.
    """

    def __init__(
        self,
        stream: ModuleStream,
        meaning: Meaning,
        inputs: Sequence[int] = (),
        outputs: Sequence[int] | None = None,
        names: Sequence[str] = (),
        *,
        is_fresh: bool = False,
        may_branch: bool = True,
    ):
        self.meaning = meaning
        self._is_fresh = is_fresh
        self._may_branch = may_branch
        self._stream = stream
        self._inputs = inputs
        self._outputs = outputs
        self._names = names

    def why_no_repair(self, cause: Cause) -> str | None:
        if isinstance(cause, MendedByAnotherExport):
            return None if self._stream.cure else cause.advice
        if cause.family == 'calibration':
            return None
        return cause.advice if self._is_fresh else super().why_no_repair(cause)

    @property
    def module(self) -> torch.nn.Module:
        return self._stream.module

    def reference_outputs(self, sample: TensorSample) -> Arrays:
        try:
            outputs = self._stream.outputs(sample)
        except (RuntimeError, TypeError, ValueError) as error:
            raise InputError(f'The module cannot run on {sample.name}: {describe(error)}') from error
        return outputs if self._outputs is None else [outputs[position] for position in self._outputs]

    def feed(self, sample: TensorSample) -> Arrays:
        arguments = sample.inputs()
        return [arguments[position] for position in self._inputs]

    def call(self, sample: TensorSample) -> tuple[Forward, Arrays]:
        return lambda _: self._stream.afresh(sample.inputs()), self.feed(sample)

    def explain(self, evidence: Evidence, search: Search) -> None:
        if self._outputs is not None:  # A part of the file cannot be traced beside the whole module.
            return
        super().explain(evidence, search)
        if evidence.converted.model.precision == 'int8' and self._names and not search.explanation.findings:
            self._explain_quantisation(evidence, search)

    def _explain_quantisation(self, evidence: Evidence, search: Search) -> None:
        """A fresh export stands for the float file that was quantised."""
        file, first = evidence.converted.model.files[0], evidence.samples[0].inputs()
        exports = Exports(self.module, self._names, len(self._stream.afresh(first)), load_graph(file), search)
        if exports.traced_with(first) is None:
            return
        inputs, judge = Mapped(self.feed, evidence.samples), evidence.judge_against(evidence.reference)
        if judge(Mapped(partial(or_nothing, OnnxEngine(exports.file)), inputs)).fails:
            search.explanation.notes.append('A float export differs too. Check that first, without onnx_file.')
        elif outputs := Recalibration(file, exports.file, inputs, judge, search).run():
            search.explanation.accepted_converted = evidence.decoded(outputs)

    def explain_file(
        self, evidence: Evidence, order: Sequence[int], size_fault: Callable[[], SizeFault], search: Search
    ) -> Sequence[Arrays] | None:
        run = evidence.converted.runner.outputs
        if not (self._names and run):
            return super().explain_file(evidence, order, size_fault, search)
        arguments = Mapped(lambda sample: sample.inputs(), evidence.samples)
        graph, count = load_graph(evidence.converted.model.files[0]), len(self._stream.afresh(arguments[0]))
        converted = Spool(or_nothing(run, sample) for sample in evidence.samples)
        exports = Exports(self.module, self._names, count, graph, search)
        compare = partial(_compare, evidence)
        case = ModuleCase(exports, arguments, converted, order, self._stream.changed, compare, self._may_branch)
        investigation = FrozenInvestigation(case)
        investigation.run(size_fault)
        self._stream.cure = investigation.cure or self._stream.cure
        return investigation.accepted

    def probe(self, evidence: Evidence, judgement: Judgement) -> Probing:
        groups = self._dynamic_axes(evidence)
        probing = probe_sizes(evidence, groups, agrees=not judgement.fails) if groups else Probing()
        if not (judgement.fails or probing.failed):
            if evidence.converted.model.is_onnx_export:
                probe_state(evidence, self._stream, probing)
            probing.not_checked += one_sided_reads(self.module, evidence.samples)
        probing.limits += super().probe(evidence, judgement).limits
        return probing

    def size_fault(
        self, evidence: Evidence, failing: Sequence[Any], agreeing: Sequence[Any], search: Search
    ) -> SizeFault:
        groups = self._dynamic_axes(evidence)
        found = groups and SizeExperiment(self._stream, evidence, failing[0], self._names, search).run(groups, agreeing)
        return found or super().size_fault(evidence, failing, agreeing, search)

    def _dynamic_axes(self, evidence: Evidence) -> list[list[Axis]]:
        model = evidence.converted.model
        if self._outputs is not None or model.source is not None:
            return []
        return dynamic_axes(load_graph(model.files[0], weights=False), self._inputs)


def _compare(
    evidence: Evidence, ours: Sequence[Arrays], theirs: Sequence[Arrays], positions: Sequence[int] = ()
) -> Judgement:
    """Judge raw outputs. Where both models raise and so have none, or give the same NaN, there is nothing to judge."""
    sides = [evidence.comparator.new_predictions(), evidence.comparator.new_predictions()]
    for sample, *rows in zip([evidence.samples[one] for one in positions] or evidence.samples, ours, theirs):
        alone = replace(evidence, samples=[sample])
        break_alike = not (rows[0] and are_finite(*rows[0])) and not distance(*rows)
        for side, row in () if break_alike else zip(sides, rows):
            side.update(alone.decoded([row]) if row else {sample.name: evidence.comparator.nothing()})
    if not sides[0]:
        return evidence.comparator.judge_experiment(evidence.names, evidence.reference, evidence.converted.predictions)
    return evidence.comparator.judge_experiment(list(sides[0]), *sides)


def _split(evidence: Evidence) -> tuple[list[Any], list[Any]]:
    """Return the samples that show the gap on their own, and the others."""
    failing: list[Any] = []
    agreeing: list[Any] = []
    for sample in evidence.samples:
        alone = evidence.comparator.judge_experiment([sample.name], evidence.reference, evidence.converted.predictions)
        (failing if alone.fails else agreeing).append(sample)
    return failing, agreeing
