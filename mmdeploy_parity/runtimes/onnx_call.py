"""An ONNX model as the user's own program calls it in ONNX Runtime."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from mmdeploy_parity.check.interfaces import ConvertedModel, Evidence, ModelResults, Runner, Task
from mmdeploy_parity.compare.comparator import Judgement, P
from mmdeploy_parity.errors import InputError, RunnerError
from mmdeploy_parity.explain.explanation import Explanation, Search
from mmdeploy_parity.explain.status import Contrast
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.models.onnx import OnnxEngine
from mmdeploy_parity.results.explanation import Finding
from mmdeploy_parity.results.report import StageResult
from mmdeploy_parity.runtimes.onnxruntime import RUNTIME, OnnxModel
from mmdeploy_parity.runtimes.rknn.explain.case import BuildChange
from mmdeploy_parity.runtimes.rknn.explain.feed import edited_feed, feed_changes
from mmdeploy_parity.runtimes.rknn.explain.proof import change_finding, without
from mmdeploy_parity.runtimes.rknn.explain.warnings import HARMLESS_FEED_ERROR, as_warnings
from mmdeploy_parity.runtimes.rknn.toolkit.ports import Port
from mmdeploy_parity.runtimes.shapes import at_one_shape
from mmdeploy_parity.settings import Step
from mmdeploy_parity.store.spool import Mapped


class FedOnnxModel(ConvertedModel):
    """An export with the arrays that a program feeds it. Its gap to that export is the feed's alone.

    Args:
        fed: Gives what the program passes to ``run`` for a sample.
        accept: The ids of the causes that the user can live with.
    """

    def __init__(self, source: OnnxModel, fed: Callable[[Any], Arrays], accept: Sequence[str]):
        super().__init__(RUNTIME, source.precision, source.files, source)
        self._fed = fed
        self._accept = accept
        self._engine = OnnxEngine(source.files[0])

    def require_callable(self, task: Task, sample: Any) -> None:
        """Refuse arrays that the program could not have passed, or that cannot be laid beside the sample."""
        fed = self._fed(sample)
        for meta, ours, theirs in zip(self._engine.inputs, task.feed(sample), fed):
            if ours.shape != theirs.shape:
                raise InputError(
                    f'What is fed for {sample.name} has the shape {list(theirs.shape)} as {meta.name}, but the sample '
                    f'has {list(ours.shape)}. Without rknn, fed holds what your program passes to ONNX Runtime.'
                )
        try:
            self._engine(fed)
        except RunnerError as error:
            raise InputError(f'What is fed for {sample.name} cannot be run. {error}') from error

    def open(self, task: Task[P]) -> Runner[P]:
        def outputs(sample: Any) -> Arrays:
            return self._engine(self._fed(sample))

        return Runner(lambda sample: task.decode(sample, outputs(sample)), outputs)

    def blank_result(self, stage_type: str, after: Step) -> StageResult:
        return super().blank_result(stage_type, after).model_copy(update={'fed_by_program': True})

    def not_checked(self) -> list[str]:
        return self.source.not_checked() if self.source else []

    def remarks(self, evidence: Evidence, judgement: Judgement, findings: Sequence[Finding]) -> Explanation:
        if judgement.fails or findings:
            return Explanation(unexplained=False)
        samples = at_one_shape(evidence, evidence.source).samples if evidence.source else evidence.samples[:1]
        inputs, fed = Mapped(evidence.task.feed, samples), Mapped(self._fed, samples)
        return as_warnings(feed_changes(self._ports(inputs[0]), inputs, fed, slack=HARMLESS_FEED_ERROR), self._accept)

    def explain(self, evidence: Evidence, source: ModelResults, search: Search) -> None:
        search.progress.plan('faults of the call')
        part, explanation = at_one_shape(evidence, source), search.explanation
        inputs, fed = Mapped(part.task.feed, part.samples), Mapped(self._fed, part.samples)
        ports = self._ports(inputs[0])
        found = feed_changes(ports, inputs, fed)
        named = [remedy for remedy in found if remedy.feed]

        def outputs(remedies: Sequence[BuildChange]) -> Sequence[Arrays]:
            search.progress.check_time()
            return Mapped(self._engine, Mapped(partial(edited_feed, ports, remedies), fed))

        judge = part.judge_against(source.predictions)
        whole = judge(outputs(named))
        for remedy in named:
            contrast = Contrast(remedy.method, judge(outputs(without(named, remedy))), whole)
            explanation.findings.append(change_finding(remedy, contrast, search.accept))
        explanation.unexplained = not whole.passes
        explanation.notes += [remedy.evidence for remedy in found if not (remedy.cause or whole.passes)]
        if accepted := [remedy for remedy in named if remedy.id in search.accept]:
            explanation.accepted_converted = part.decoded(outputs(accepted))

    def _ports(self, inputs: Arrays) -> list[Port]:
        """Return inputs that neither normalise nor transpose, as none of ONNX Runtime's does."""
        return [
            Port(meta.name, array.shape, array.dtype, np.array(0.0), np.array(1.0), channels_last=False)
            for meta, array in zip(self._engine.inputs, inputs)
        ]
