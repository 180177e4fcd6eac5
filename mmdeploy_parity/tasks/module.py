"""A PyTorch module is the reference for raw outputs. Needs torch, but no OpenMMLab package."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from mmdeploy_parity.check.interfaces import Evidence, Probing
from mmdeploy_parity.compare.comparator import Judgement
from mmdeploy_parity.errors import InputError, RunnerError, describe, log_error
from mmdeploy_parity.explain.causes.base import Cause, MendedByExporting
from mmdeploy_parity.explain.explanation import Search
from mmdeploy_parity.explain.graft import SizeFault, TracedModel, explain_export
from mmdeploy_parity.explain.output_order import find_reordering, prove_reordering
from mmdeploy_parity.explain.trace.tracer import Forward
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.models.module import run_module
from mmdeploy_parity.models.onnx import load_graph
from mmdeploy_parity.store.spool import Mapped, Spool
from mmdeploy_parity.tasks.meaning import Meaning
from mmdeploy_parity.tasks.module_sizes import Axis, SizeExperiment, dynamic_axes, probe_sizes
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

        def judge(reference: Sequence[Arrays]) -> Any:
            return evidence.comparator.judge_experiment(
                evidence.names, evidence.decoded(reference), evidence.converted.predictions
            )

        failing, agreeing = _split(evidence)
        size = self.size_fault(evidence, failing, agreeing, search) if failing else SizeFault()
        positions = {name: position for position, name in enumerate(evidence.names)}
        to_trace = [positions[sample.name] for sample in (*failing, *agreeing)]
        traced = TracedModel(self.module, load_graph(model.files[0]), Mapped(self.call, evidence.samples), to_trace)
        with self.running():
            accepted = explain_export(traced, judge, search, size)
        search.explanation.accepted_reference = evidence.decoded(accepted) if accepted else None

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
    """

    def __init__(
        self,
        module: torch.nn.Module,
        meaning: Meaning,
        inputs: Sequence[int] = (),
        outputs: Sequence[int] | None = None,
        names: Sequence[str] = (),
        *,
        is_fresh: bool = False,
    ):
        self.meaning = meaning
        self._is_fresh = is_fresh
        self._module = module
        self._inputs = inputs
        self._outputs = outputs
        self._names = names

    def why_no_repair(self, cause: Cause) -> str | None:
        return cause.advice if self._is_fresh else super().why_no_repair(cause)

    @property
    def module(self) -> torch.nn.Module:
        return self._module

    def reference_outputs(self, sample: TensorSample) -> Arrays:
        try:
            outputs = run_module(self._module, sample.inputs())
        except (RuntimeError, TypeError, ValueError) as error:
            raise InputError(f'The module cannot run on {sample.name}: {describe(error)}') from error
        return outputs if self._outputs is None else [outputs[position] for position in self._outputs]

    def feed(self, sample: TensorSample) -> Arrays:
        arguments = sample.inputs()
        return [arguments[position] for position in self._inputs]

    def call(self, sample: TensorSample) -> tuple[Forward, Arrays]:
        return lambda _: run_module(self._module, sample.inputs()), self.feed(sample)

    def explain(self, evidence: Evidence, search: Search) -> None:
        if self._outputs is None:  # A part of the file cannot be traced beside the whole module.
            super().explain(evidence, search)

    def probe(self, evidence: Evidence, judgement: Judgement) -> Probing:
        groups = self._dynamic_axes(evidence)
        probing = probe_sizes(evidence, groups, agrees=not judgement.fails) if groups else Probing()
        probing.limits += super().probe(evidence, judgement).limits
        return probing

    def size_fault(
        self, evidence: Evidence, failing: Sequence[Any], agreeing: Sequence[Any], search: Search
    ) -> SizeFault:
        groups = self._dynamic_axes(evidence)
        found = groups and SizeExperiment(self._module, evidence, failing[0], self._names, search).run(groups, agreeing)
        return found or super().size_fault(evidence, failing, agreeing, search)

    def _dynamic_axes(self, evidence: Evidence) -> list[list[Axis]]:
        model = evidence.converted.model
        if self._outputs is not None or model.source is not None:
            return []
        return dynamic_axes(load_graph(model.files[0], weights=False), self._inputs)


def _split(evidence: Evidence) -> tuple[list[Any], list[Any]]:
    """Return the samples that show the gap on their own, and the others."""
    failing: list[Any] = []
    agreeing: list[Any] = []
    for sample in evidence.samples:
        alone = evidence.comparator.judge_experiment([sample.name], evidence.reference, evidence.converted.predictions)
        (failing if alone.fails else agreeing).append(sample)
    return failing, agreeing
