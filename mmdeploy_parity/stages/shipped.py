"""The stages for what ships around the converted model. A setting asks for each, and they run after all others."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from mmdeploy_parity.check.checker import REFERENCE
from mmdeploy_parity.check.interfaces import ConvertedModel, Task
from mmdeploy_parity.check.pipeline import check_model
from mmdeploy_parity.errors import InputError
from mmdeploy_parity.programs import application, results
from mmdeploy_parity.programs.from_configs.detector import correct_programs
from mmdeploy_parity.programs.process import Entry, ProgramProcess
from mmdeploy_parity.programs.program import CorrectPrograms
from mmdeploy_parity.results.report import StageResult
from mmdeploy_parity.runtimes.rknn.stand_in.application import RknnStandIn
from mmdeploy_parity.samples.images import ImageSample
from mmdeploy_parity.stages.base import Stage
from mmdeploy_parity.stages.job import Job
from mmdeploy_parity.stages.parity import ParityStage
from mmdeploy_parity.stages.programs import application_model
from mmdeploy_parity.stages.task_results import TaskResults

_SERVED = 'detectors, segmentors, top-down pose estimators and classifiers'


class ShippedStage(Stage):
    """Judges what is built on the conversion's last model, by the rules of that model's own stage.

    Args:
        models_stages: The built-in stages of the conversion.
    """

    runtime: ClassVar[str]
    flag: ClassVar[str]

    def __init__(self, models_stages: Sequence[ParityStage], fallback: ParityStage):
        super().__init__(after='to_backend')
        self._models_stages = [stage for stage in models_stages if stage.task is fallback.task]
        self._fallback = fallback
        self.task = fallback.task

    @abstractmethod
    def open(self, job: Job, model: ConvertedModel, stack: ExitStack) -> ConvertedModel:
        """Return what is to be judged. It can run until ``stack`` is closed."""

    def refuse(self, job: Job) -> None:
        """Raise `InputError` if the stage cannot serve this job."""
        if not (job.deployment.is_detector or job.codebase_task):
            raise InputError(f'{self.flag} serves {_SERVED}. Leave it out.')

    def hosted_task(self, job: Job) -> Task | None:
        """Return the task for what `open` has returned, where that has other causes than the model beneath it."""
        return None

    def prepare(self, job: Job) -> None:
        self.refuse(job)
        self._fallback.prepare(job)

    def samples(self, job: Job) -> Sequence[ImageSample]:
        return job.samples

    def score_threshold(self, job: Job, usual: float | None) -> float | None:
        return usual

    def unjudged(self, model: ConvertedModel) -> StageResult:
        return ConvertedModel(self.runtime, model.precision, []).blank_result(type(self._fallback).__name__, self.after)

    def run(self, job: Job, model: ConvertedModel) -> StageResult:
        with ExitStack() as stack:
            shipped = self.open(job, model, stack)
            rules = self._rules_for(shipped.source or model)
            threshold = self.score_threshold(job, rules.score_threshold)
            comparator = job.task(rules.task).comparator(shipped, rules.tolerance, threshold)
            checker = job.checker(rules.task, type(rules).__name__)
            checker = checker.branch(self.runtime, self.samples(job), self.hosted_task(job))
            blank = rules.blank_result(job, shipped).model_copy(update={'after': self.after})
            return check_model(checker, shipped, blank, comparator)[0]

    def _rules_for(self, model: ConvertedModel) -> ParityStage:
        fitting = [stage for stage in self._models_stages if (stage.after == 'torch2onnx') == model.is_onnx_export]
        if model.is_onnx_export:  # ONNX Runtime's fp32 step returns the export, so a stage after either is its stage.
            fitting = fitting or [stage for stage in self._models_stages if stage.after == 'to_backend']
        return fitting[-1] if fitting else self._fallback


class ApplicationStage(ShippedStage):
    runtime = application.RUNTIME
    flag = '--app'

    def prepare(self, job: Job) -> None:
        super().prepare(job)
        self._entry = Entry.parse(str(job.settings.app))
        job.run.depend_on('application', self._entry.file)

    def open(self, job: Job, model: ConvertedModel, stack: ExitStack) -> ConvertedModel:
        stand_in, seconds = RknnStandIn(job.run, job.settings.rknn_python, model), job.settings.app_seconds
        process = stack.enter_context(ProgramProcess(self._entry, str(self._entry), seconds, stand_in=stand_in))
        if job.codebase_task:
            return application_model(process, job.codebase_task.codebase, job.samples[0], model)
        return application.ApplicationModel(application.Application(process), job.samples[0], model, programs_of(job))

    def hosted_task(self, job: Job) -> Task | None:
        return job.codebase_task and job.codebase_task.hosted_by('application')


class ResultsStage(ShippedStage):
    runtime = results.RUNTIME
    flag = '--results'

    def prepare(self, job: Job) -> None:
        super().prepare(job)
        if job.codebase_task:
            self._of_task = TaskResults(job, job.codebase_task)
            return
        classes, file = job.model.class_names or _class_count(job.model.module), job.settings.results or Path()
        self._file = results.ResultsFile(
            job.run, file, job.samples, job.dataset.annotations, job.settings.images, classes
        )

    def hosted_task(self, job: Job) -> Task | None:
        return job.codebase_task and job.codebase_task.hosted_by('application')

    def samples(self, job: Job) -> Sequence[ImageSample]:
        return job.run.usable(self._coverage.samples)

    def score_threshold(self, job: Job, usual: float | None) -> float | None:
        return usual if job.codebase_task else self._file.score_threshold(_usual_threshold(job, usual))

    def open(self, job: Job, model: ConvertedModel, stack: ExitStack) -> ConvertedModel:
        rules = self._rules_for(model)
        task = job.task(rules.task)
        checker = job.checker(rules.task, type(rules).__name__)
        reference = checker.predictions(REFERENCE, task.comparator(model, rules.tolerance))
        if job.codebase_task:
            opened = self._of_task.open(model, lambda one: reference.get(one.name) or task.reference().run(one))
            self._coverage = opened.coverage
            return opened
        self._coverage, threshold = self._file, _usual_threshold(job, rules.score_threshold)
        return results.ResultsModel(self._file, reference, threshold, model, programs_of(job))


def programs_of(job: Job) -> Callable[[], CorrectPrograms]:
    return partial(correct_programs, job.deployment, job.model.module, job.settings.accept)


def _usual_threshold(job: Job, of_stage: float | None) -> float:
    return job.settings.score_threshold if of_stage is None else of_stage


def _class_count(model: Any) -> int:
    return max((getattr(module, 'num_classes', None) or 1 for module in model.modules()), default=1)
