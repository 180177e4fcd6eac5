"""The stages for what ships around the converted model. A setting asks for each, and they run after all others."""

from __future__ import annotations

import json
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar

from mmdeploy_parity.check.checker import REFERENCE
from mmdeploy_parity.check.interfaces import ConvertedModel, Task
from mmdeploy_parity.check.pipeline import check_model
from mmdeploy_parity.errors import InputError
from mmdeploy_parity.files import absolute, read_text, require_file
from mmdeploy_parity.programs import application, results
from mmdeploy_parity.programs.process import Entry, ProgramProcess
from mmdeploy_parity.report.text import plural
from mmdeploy_parity.results.report import StageResult
from mmdeploy_parity.samples.categories import tie_labels
from mmdeploy_parity.samples.images import ImageSample
from mmdeploy_parity.samples.results import Results, read_results
from mmdeploy_parity.stages.base import Stage
from mmdeploy_parity.stages.job import Job
from mmdeploy_parity.stages.parity import ParityStage
from mmdeploy_parity.stages.programs import application_model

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
        process = stack.enter_context(ProgramProcess(self._entry, str(self._entry), job.settings.app_seconds))
        if job.codebase_task:
            return application_model(process, job.codebase_task.codebase, job.samples[0], model)
        return application.ApplicationModel(process, job.samples[0], model, job.deployment, job.model.module)

    def hosted_task(self, job: Job) -> Task | None:
        return job.codebase_task and job.codebase_task.hosted_by('application')


class ResultsStage(ShippedStage):
    runtime = results.RUNTIME
    flag = '--results'

    def refuse(self, job: Job) -> None:
        if not job.deployment.is_detector:
            raise InputError('--results serves the detectors of mmdet and mmyolo only. Try --app.')

    def prepare(self, job: Job) -> None:
        super().prepare(job)
        self._results = _read_results(job)
        file, foreign = self._results.file, self._results.foreign_ids
        job.run.depend_on('results', file)
        if foreign:
            job.run.notice(
                f'{file.name} has {plural(len(foreign), "image")} that this run has not, such as {foreign[0]}.'
            )
        if absent := self._absent(job):
            job.run.notice(f'{file.name} has no entry for {absent}. The verdict on it leaves them out.')

    def samples(self, job: Job) -> Sequence[ImageSample]:
        return [sample for sample in job.samples if sample.name in self._results.detections]

    def score_threshold(self, job: Job, usual: float | None) -> float:
        usual, lowest = self._usual_threshold(job, usual), self._results.cut_off
        if lowest <= usual or lowest > 1:
            return usual
        name = self._results.file.name
        job.run.notice(
            f'{name} has no score below {lowest:g}. That is taken for its cut-off, and the verdict starts there.'
        )
        return lowest

    def open(self, job: Job, model: ConvertedModel, stack: ExitStack) -> ConvertedModel:
        absent = self._absent(job)
        gaps = [f'{absent}, for which the file has no entry: your program skipped them, or found nothing.']
        rules = self._rules_for(model)
        comparator = job.task(rules.task).comparator(model, rules.tolerance)
        coverage = results.Coverage(
            [sample.name for sample in job.samples if sample.name not in self._results.detections],
            job.checker(rules.task, type(rules).__name__).predictions(REFERENCE, comparator),
            self._usual_threshold(job, rules.score_threshold),
        )
        return results.ResultsModel(
            self._results, gaps if absent else [], coverage, model, job.deployment, job.model.module
        )

    def _usual_threshold(self, job: Job, of_stage: float | None) -> float:
        return job.settings.score_threshold if of_stage is None else of_stage

    def _absent(self, job: Job) -> str:
        names = [sample.name for sample in job.samples if sample.name not in self._results.detections]
        listed = ', '.join(names[:3]) + (', ...' if names[3:] else '')
        return f'{len(names)} of {len(job.samples)} images ({listed})' if names else ''


def _read_results(job: Job) -> Results:
    file = require_file(job.settings.results or '', 'results file')
    annotations, class_names = job.dataset.annotations, job.model.class_names
    listed = [absolute(source) for source in job.settings.images]
    coco_files = [annotations.file] if annotations else [one for one in listed if one.suffix.lower() == '.json']
    categories: dict[int, Any] = {label: label for label in range(len(class_names) or _class_count(job.model.module))}
    if not coco_files:
        return read_results(file, job.samples, None, categories)
    content = json.loads(read_text(coco_files[0]))
    try:
        listing = content.get('categories') or ()
        names = {int(category['id']): str(category['name']) for category in listing}
    except (KeyError, TypeError, ValueError):
        raise InputError(f'Each category in {coco_files[0]} needs a "name", and a whole number as its "id".') from None
    if names:
        categories, _ = tie_labels(names, (annotations and annotations.classes) or class_names, coco_files[0])
    ids = annotations.image_ids if annotations else _ids_by_path(content['images'], job.samples)
    by_name = {sample.name: ids.get(sample.path, sample.name) for sample in job.samples}
    return read_results(file, job.samples, by_name, categories)


def _ids_by_path(images: Sequence[dict], samples: Sequence[ImageSample]) -> dict[Path, Any]:
    """Return the ids of a COCO file that has no annotations, as for a test set."""
    listed = {PurePosixPath(str(image['file_name']).replace('\\', '/')).parts: image['id'] for image in images}
    ids = {}
    for sample in samples:
        endings = (sample.path.parts[start:] for start in reversed(range(len(sample.path.parts))))
        for ending in filter(listed.__contains__, endings):
            ids[sample.path] = listed[ending]
    return ids


def _class_count(model: Any) -> int:
    return max((getattr(module, 'num_classes', None) or 1 for module in model.modules()), default=1)
