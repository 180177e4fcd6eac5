"""A watched script as the two halves of a check: the correct program as the task, and the script as the model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mmdeploy_parity.check.interfaces import ConvertedModel, Evidence, Probing, Runner, Task
from mmdeploy_parity.compare.comparator import Comparator, Judgement
from mmdeploy_parity.explain.causes.base import Cause
from mmdeploy_parity.explain.explanation import Search
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.programs.application import RUNTIME
from mmdeploy_parity.results.explanation import Attachment
from mmdeploy_parity.results.report import Limit, StageResult
from mmdeploy_parity.runtimes.script.case import ScriptCase
from mmdeploy_parity.settings import Step, Tolerance
from mmdeploy_parity.tasks.tensors import OnnxTask, TensorSample

# The lowest score at which scripts cut, as they do to compute mAP.
LOWEST_SCORE = 0.001


@dataclass
class Remarks:
    """What goes with the verdict."""

    limits: list[Limit] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def doubt(self, reason: str) -> None:
        self.limits.append(Limit(verdict='inconclusive', reason=reason))


class ScriptTask(Task):
    """Its reference is a correct program around the model that the script runs."""

    def __init__(self, case: ScriptCase, plain: OnnxTask, accept: Sequence[str]):
        self._case, self._plain, self._accept = case, plain, accept
        self.scope = '' if case.boxes else 'Only its input was checked.'

    def comparator(
        self, model: ConvertedModel, tolerance: Tolerance | None, score_threshold: float | None = None
    ) -> Comparator:
        exact = ConvertedModel(RUNTIME, 'fp32', [], model.source)
        if self._case.boxes:
            tolerance, score_threshold = Tolerance(max_shift_px=self._case.boxes.limit), LOWEST_SCORE
        comparator = self._plain.comparator(exact, tolerance, score_threshold)
        rules = comparator.criteria.rules
        if self._case.boxes:
            rules = rules.model_copy(update=dict(score_floor=self._case.boxes.rule.lowest))
        comparator.criteria = replace(comparator.criteria, rules=rules, leans=True)
        return comparator

    def probe(self, evidence: Evidence, judgement: Judgement) -> Probing:
        """A feed that is seen to be wrong does not pass just because these images do not show it."""
        faults = [words for cause, words in self._case.feeding.evidence.items() if cause not in self._accept]
        if judgement.fails or not faults:
            return Probing()
        reason = f'{" ".join(faults)} On these images that changes no result. Correct it, or run it on others.'
        return Probing(limits=[Limit(verdict='inconclusive', reason=reason)])

    def reference(self) -> Runner:
        return Runner(self._case.imitated, is_reference=True)

    def feed(self, sample: TensorSample) -> Arrays:
        return sample.inputs()

    def decode(self, sample: TensorSample, outputs: Arrays) -> Any:
        return self._plain.decode(sample, outputs)

    def picture(self, sample: TensorSample) -> np.ndarray | None:
        return self._plain.picture(sample)

    def explain(self, evidence: Evidence, search: Search) -> None:
        self._case.explain(evidence, search)

    def why_no_repair(self, cause: Cause) -> str:
        return cause.advice


class ScriptModel(ConvertedModel):
    """The script, as it was seen to behave."""

    processes_images = True

    def __init__(self, case: ScriptCase, model: ConvertedModel, remarks: Remarks, attachments: Sequence[Attachment]):
        super().__init__(RUNTIME, model.precision, [])
        self._case, self._model, self._remarks, self._attachments = case, model, remarks, attachments

    def open(self, task: Task) -> Runner:
        return Runner(self._case.observed)

    def blank_result(self, stage_type: str, after: Step) -> StageResult:
        where = 'ONNX model' if self._model.is_onnx_export else 'RKNN model in the simulator'
        facts = dict(reference=f'a correct program around the same {where}', attachments=list(self._attachments))
        return super().blank_result(stage_type, after).model_copy(update=facts)

    def output_names(self) -> Sequence[str]:
        return self._model.output_names()

    def limits(self, evidence: Evidence) -> list[Limit]:
        return self._remarks.limits

    def not_checked(self) -> list[str]:
        return self._remarks.not_checked
