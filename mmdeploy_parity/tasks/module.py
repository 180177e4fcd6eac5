"""A PyTorch module is the reference for raw outputs. Needs torch, but no OpenMMLab package."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from mmdeploy_parity.check.interfaces import Evidence
from mmdeploy_parity.errors import InputError, describe
from mmdeploy_parity.explain.explanation import Search
from mmdeploy_parity.explain.graft import TracedModel, explain_export
from mmdeploy_parity.explain.output_order import find_reordering, prove_reordering
from mmdeploy_parity.explain.trace.tracer import Forward
from mmdeploy_parity.runners.engine import Arrays
from mmdeploy_parity.runners.module import run_module
from mmdeploy_parity.runners.onnx import load_graph
from mmdeploy_parity.store.spool import Mapped, Spool
from mmdeploy_parity.tasks.meaning import Meaning
from mmdeploy_parity.tasks.tensors import TensorSample, TensorTask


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

    def explain(self, evidence: Evidence, search: Search) -> None:
        model, raw = evidence.converted.model, evidence.converted.rung.outputs
        search.progress.plan('the order of the outputs', 'the layer trace')
        if raw is None or self._explain_order(evidence, Mapped(raw, evidence.samples), search):
            return
        if not model.is_onnx_export:
            return

        def judge(reference: Sequence[Arrays]) -> Any:
            return evidence.comparator.judge_experiment(
                evidence.names, evidence.decoded(reference), evidence.converted.predictions
            )

        traced = TracedModel(self.module, load_graph(model.files[0]), Mapped(self.call, evidence.samples))
        with self.running():
            accepted = explain_export(traced, judge, search)
        search.explanation.accepted_reference = evidence.decoded(accepted) if accepted else None

    def _explain_order(self, evidence: Evidence, outputs: Sequence[Arrays], search: Search) -> bool:
        search.progress.check_time()
        expected = Mapped(self.reference_outputs, evidence.samples)
        reordering = find_reordering(expected, outputs, evidence.converted.model.output_names())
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
    """

    def __init__(
        self,
        module: torch.nn.Module,
        meaning: Meaning,
        inputs: Sequence[int] = (),
        outputs: Sequence[int] | None = None,
    ):
        self.meaning = meaning
        self._module = module
        self._inputs = inputs
        self._outputs = outputs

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
