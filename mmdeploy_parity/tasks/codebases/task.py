"""A codebase's own inference, against a converted model in mmdeploy's wrapper, in the SDK or in an application."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, ClassVar

from mmdeploy_parity.check.interfaces import ConvertedModel, Evidence, Probing
from mmdeploy_parity.compare.comparator import Criteria, Judgement
from mmdeploy_parity.compare.final.base import FinalComparator
from mmdeploy_parity.compare.kinds import FINAL_COMPARATORS
from mmdeploy_parity.errors import InputError, log_error
from mmdeploy_parity.explain.causes.base import Cause, NoRepair, Repair
from mmdeploy_parity.explain.causes.codebase import CodebaseCause, ExportedModel, Host
from mmdeploy_parity.explain.causes.crashes import Crash
from mmdeploy_parity.explain.causes.imitated import Suspect
from mmdeploy_parity.explain.explanation import Search
from mmdeploy_parity.models.codebase import Codebase
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.models.preprocessing import reference_steps
from mmdeploy_parity.models.reference import Imitation, ReferenceModel
from mmdeploy_parity.models.wrapped import WrappedModel
from mmdeploy_parity.results.accuracy import OwnMetric
from mmdeploy_parity.samples.images import ImageSample
from mmdeploy_parity.settings import Tolerance
from mmdeploy_parity.tasks.codebases.investigation import Case, CodebaseInvestigation
from mmdeploy_parity.tasks.codebases.metric import own_metrics
from mmdeploy_parity.tasks.codebases.probing import CodebaseProber
from mmdeploy_parity.tasks.codebases.sizes import NAMED_IN_CRASHES, size_repairs
from mmdeploy_parity.tasks.deployed import Subject
from mmdeploy_parity.tasks.wrapper import WrapperTask
from mmdeploy_parity.upstream.mmdeploy_fixes import private_copy, supply_preprocessor


class CodebaseTask(WrapperTask[Arrays]):
    """The base of the tasks for segmentors, pose estimators and classifiers.

    Attributes:
        codebase_types: The kinds of model that it serves.
        kind: The kind of its comparator.
        faults: Yields the faults that a user's program around such a model can have.
        served: Names the models that it serves, for the error that says so.
    """

    metric_name = 'accuracy'

    export: ExportedModel
    causes: Sequence[CodebaseCause]
    codebase_types: ClassVar[tuple[type[Codebase], ...]]
    faults: ClassVar[Callable[[ExportedModel], Iterable[Suspect]]]
    served: ClassVar[str]

    def __init__(self, subject: Subject):
        serving = (one for one in self.codebase_types if one.serves(subject.deployment, subject.model.module))
        self.codebase = next(serving, self.codebase_types[0])(subject.deployment, subject.boxes)
        self.kind = self.codebase.kind
        super().__init__(subject, self.codebase.start)
        self.has_labels = subject.labels is not None
        self.export = ExportedModel(self.codebase, subject.model.module, largest_input=cache(self._largest_input))

    @classmethod
    def serves(cls, deployment: Any, model: Any) -> bool:
        return any(one.serves(deployment, model) for one in cls.codebase_types)

    def hosted_by(self, host: Host, pipeline: Any = None) -> CodebaseTask:
        """Return the task for a model around which something else than mmdeploy's wrapper does the processing."""
        task = copy.copy(self)
        task.export = replace(self.export, host=host, pipeline=pipeline)
        return task

    def prepare(self) -> None:
        subject = self.subject
        if not self.serves(subject.deployment, subject.model.module):
            raise InputError(f'This stage serves {self.served}. Leave out stages, or use TensorParity.')
        if subject.settings.max_map_drop is not None and not self.has_labels:
            raise InputError("A limit on the metric's drop needs labels. Add --test-dataloader.")
        if 'test_pipeline' not in subject.deployment.model_cfg:
            raise InputError('The model config needs a test_pipeline or a test_dataloader with a pipeline.')
        if subject.annotations and not (subject.labels or subject.boxes):
            subject.run.notice(f'{subject.annotations.file.name} gives only the images. For labels: --test-dataloader.')
        if supply_preprocessor(private_copy(subject.deployment.model_cfg), subject.deployment.codebase):
            subject.run.notice(
                "mmdeploy's wrapper does not find this config's data_preprocessor, and was given it for this check. "
                'Set it both at the top of the config and in the model.'
            )
        self._warn_of_ignored_settings()

    def comparator(
        self, model: ConvertedModel, tolerance: Tolerance | None, score_threshold: float | None = None
    ) -> FinalComparator:
        return FINAL_COMPARATORS[self.kind](Criteria(Tolerance.for_results(model.rounding, tolerance, self.kind)))

    def settle_ties(self, evidence: Evidence[Arrays]) -> tuple[Mapping[str, Arrays], list[str]]:
        notes: list[str] = []
        with self.subject.run.guarding('The search for ties', notes):
            return CodebaseInvestigation(self._case(evidence), evidence).settle()
        return {}, notes

    def probe(self, evidence: Evidence[Arrays], judgement: Judgement) -> Probing:
        has_one_size, picks_peaks = self._wrapper.has_one_size, self.codebase.picks_peaks
        return CodebaseProber(self, evidence, has_one_size=has_one_size, picks_peaks=picks_peaks).run(judgement)

    def explain(self, evidence: Evidence[Arrays], search: Search) -> None:
        # A program's task has other suspects than the wrapper's, whose own stage explains the model beneath it.
        if self.export.host == 'wrapper' or evidence.converted.model.processes_images:
            CodebaseInvestigation(self._case(evidence), evidence, search).run()

    def own_metrics(
        self, predictions: Mapping[str, Mapping[str, Arrays]], samples: Sequence[ImageSample]
    ) -> list[OwnMetric]:
        labels = self.subject.labels
        return own_metrics(labels, self.export, predictions, samples) if labels else []

    def not_checked(self, evidence: Evidence[Arrays]) -> list[str]:
        sentences = super().not_checked(evidence)
        if not self.has_labels:
            sentences.append("The codebase's own metric, which needs --test-dataloader.")
        return sentences

    def repairs(self, pipeline: Any = None) -> dict[str, Repair | NoRepair]:
        """Return the repair of each of its causes, for the wrapper and, given its ``pipeline``, for the SDK."""
        repairs: dict[str, Repair | NoRepair] = {cause.id: NoRepair(cause.advice) for cause in self.causes}
        for task in [self, self.hosted_by('sdk', pipeline)] if pipeline else [self]:
            repairs.update((cause.id, cause.repair(task.export)) for cause in task._applicable())
        return {**repairs, **size_repairs(self.export)}

    def why_no_repair(self, cause: Cause) -> str | None:
        own = next((one for one in self._applicable() if one.id == cause.id), None)
        repair = own.repair(self.export) if own else size_repairs(self.export).get(cause.id)
        if repair:
            return repair.reason if isinstance(repair, NoRepair) else None
        if self.export.host == 'application' or isinstance(cause, CodebaseCause):
            return cause.advice
        return super().why_no_repair(cause)

    def explain_crash(self, message: str, image: ImageSample) -> Crash | None:
        """Say why the export has raised: torch names the cause, or the model raises too once it imitates one."""
        if named := self.named_crash(message):
            return named
        fed = Imitation('deployed input', edit_steps=lambda _: self._wrapper.steps)
        if self._raises(image, [fed]):
            return None
        for cause in self._applicable():
            if cause.step == 'rewritten functions' and self._raises(image, [fed, cause.imitations(self.export)[0]]):
                blame = f'PyTorch raises too once it imitates {cause.id}.'
                return Crash(f'{message.rstrip(".")}. {blame} {cause.advice}', cause.id, cause.repair(self.export))
        return None

    def named_crash(self, message: str) -> Crash | None:
        cause = next((one for one in NAMED_IN_CRASHES if one.crash_message in message), None)
        return Crash(f'{cause.description} {cause.advice}', cause.id, cause.repair(self.export)) if cause else None

    def mend_pipeline(self, pipeline: dict[str, Any]) -> list[str]:
        """Edit the SDK's pipeline so that it is rid of the causes that it can be, and return the changes in words."""
        export = self.hosted_by('sdk', pipeline).export
        changes = (cause.mend(export) for cause in self.causes if cause.applies(export))
        return [change for change in changes if change]

    def sdk_crash_warning(self, pipeline: dict[str, Any]) -> str | None:
        return None

    def mends_sdk_crash(self, pipeline: dict[str, Any]) -> bool:
        """Whether the SDK crashes on something in this pipeline that `mend_pipeline` changes."""
        return False

    def _largest_input(self) -> tuple[int, int]:
        samples = self.subject.run.usable(self.subject.samples)
        shapes = [self._reference.preprocess(sample)['inputs'].shape for sample in samples]
        return max(shape[3] for shape in shapes), max(shape[2] for shape in shapes)

    def _raises(self, image: ImageSample, imitations: Sequence[Imitation]) -> bool:
        try:
            self._reference.run(image, imitations)
        except Exception as error:  # A model is code, and can raise anything.
            log_error(error)
            return True
        return False

    def _applicable(self) -> list[CodebaseCause]:
        return [cause for cause in self.causes if cause.applies(self.export)]

    @property
    def _host_settings(self) -> object:
        return self.export.host, self.export.pipeline

    def _open_wrapper(self, *, normalises: bool) -> WrappedModel:
        return WrappedModel(self.codebase, self._pipelines, normalises=normalises)

    def _case(self, evidence: Evidence[Arrays]) -> Case:
        onnx_file: Path | None = evidence.converted.model.onnx_file
        export = replace(self.export, onnx_file=onnx_file)
        return Case(
            subject=self.subject,
            export=export,
            reference=self._reference,
            wrapped=self._wrapper,
            suspects=[suspect for cause in self.causes for suspect in cause.suspects(export)],
            faults=list(type(self).faults(export)) if export.host == 'application' else [],
        )

    @cached_property
    def _reference(self) -> ReferenceModel[Arrays]:  # type: ignore[override]
        steps = self.codebase.loading(reference_steps(self.subject.original))
        return ReferenceModel(self.subject.model.module, steps, self._pipelines, self.codebase.read)
