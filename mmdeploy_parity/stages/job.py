"""All that the stages of one run share."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

from mmengine import Config

from mmdeploy_parity.check.checker import Checker, Sharing
from mmdeploy_parity.check.interfaces import Evidence
from mmdeploy_parity.check.run import Run
from mmdeploy_parity.errors import InputError
from mmdeploy_parity.explain.causes.catalogue import check_ids
from mmdeploy_parity.explain.causes.crashes import Crash
from mmdeploy_parity.explain.causes.export import ExportedDetector
from mmdeploy_parity.models.checkpoint import LoadedModel, load_model
from mmdeploy_parity.models.deployment import Deployment
from mmdeploy_parity.runtimes.backend import Backend
from mmdeploy_parity.runtimes.backends import backend_type
from mmdeploy_parity.samples.dataloader import dataloader_dataset
from mmdeploy_parity.samples.datasets import Dataset, find_dataset
from mmdeploy_parity.samples.images import ImageSample, UnreadableImageError, find_images
from mmdeploy_parity.samples.labelled import with_records
from mmdeploy_parity.samples.names import seeded_subset
from mmdeploy_parity.settings import ParitySettings, parse_settings
from mmdeploy_parity.store.work_dir import WorkDir
from mmdeploy_parity.tasks.codebases.task import CodebaseTask
from mmdeploy_parity.tasks.deployed import DeployedTask, Subject
from mmdeploy_parity.tasks.pose.codebase import is_top_down
from mmdeploy_parity.tasks.table import CODEBASES, Support


def read_settings(deploy_cfg: Config, overrides: Mapping[str, Any] | None = None) -> ParitySettings:
    """Return ``parity_config`` with the command line's values in place of its own. Accepted causes add up."""
    settings = parse_settings(ParitySettings, _plain(deploy_cfg.get('parity_config') or {}), 'parity_config')
    overrides = dict(overrides or {})
    if 'images' in overrides or 'test_dataloader' in overrides:  # The command line's samples replace the config's.
        overrides = {'images': [], 'test_dataloader': False, **overrides}
    overrides['accept'] = list(dict.fromkeys([*settings.accept, *overrides.get('accept', ())]))
    settings = parse_settings(ParitySettings, {**settings.model_dump(exclude_unset=True), **overrides}, 'options')
    check_ids(settings.accept)
    return settings


def _plain(value: Any) -> Any:
    return value.to_dict() if hasattr(value, 'to_dict') else value


def _choose_dataset(deployment: Deployment, settings: ParitySettings, export_image: ImageSample | None) -> Dataset:
    dataset = _given_dataset(deployment, settings, export_image)
    if settings.subset:
        dataset = replace(dataset, samples=seeded_subset(dataset.samples, settings.subset, settings.seed))
    if _needs_records(deployment, settings) and (dataset.built or dataset.annotations):
        dataset = with_records(dataset, deployment.model_cfg, by_object=is_top_down(deployment))
    return dataset


def _given_dataset(deployment: Deployment, settings: ParitySettings, export_image: ImageSample | None) -> Dataset:
    if settings.test_dataloader and settings.images:
        raise InputError('Take the samples from the test dataloader or from --test-img (images), not from both.')
    if settings.test_dataloader:
        deployment.task  # noqa: B018 - registers the codebase's datasets
        return dataloader_dataset(deployment.model_cfg)
    if settings.images:
        return find_dataset(settings.images, settings.image_root)
    if export_image:
        return Dataset(find_images([export_image.path]))
    raise InputError(
        'There are no images to compare on. Give --test-img, --test-dataloader, or images in parity_config.'
    )


def _needs_records(deployment: Deployment, settings: ParitySettings) -> bool:
    """Whether a stage will read labels or boxes from the codebase's own dataset. A detector's are in a COCO file."""
    types = {stage.type for stage in settings.stages or ()}
    compares_results = bool(types != {'TensorParity'} or settings.sdk or settings.app)
    return compares_results and deployment.codebase in CODEBASES and not deployment.is_detector


class Job:
    """A deployment under test, with its samples and its run.

    Args:
        original: The job whose model this one repairs, and whose samples and reference it takes.
        fitted: The names of the samples that such a repair was fitted to.

    Attributes:
        export_image: The image that the model was traced with, where it is known.
        sharing: Under a launcher, gives what spreads the samples of a stage, named by its type, over the ranks.
        evidence: What the last built-in stage has measured, for a repair to work on.
        crash: Why its export has crashed, where that is known.
        work_dir: Where this run converts, if it does.
        has_lasting_model: Whether the files under test outlive the run.
        dumps_info: Whether the SDK's files are written.
        pipeline_changes: What a repair has edited in them.
        sdk_pipeline: The ``pipeline.json`` that the SDK was run with.
    """

    def __init__(
        self,
        deployment: Deployment,
        settings: ParitySettings,
        run: Run,
        export_image: ImageSample | None,
        *,
        original: Job | None = None,
        fitted: Collection[str] = (),
    ):
        self.deployment = deployment
        self.settings = settings
        self.run = run
        self.export_image = export_image
        self.dataset: Dataset = original.dataset if original else _choose_dataset(deployment, settings, export_image)
        self.sharing: Callable[[str], Sharing] | None = None
        self.evidence: Evidence | None = None
        self.crash: Crash | None = None
        self.work_dir: WorkDir | None = None
        self.has_lasting_model = True
        self.dumps_info = False
        self.pipeline_changes: list[str] = []
        self.sdk_pipeline: dict[str, Any] | None = None
        self._original = original
        self._fitted = fitted
        self._tasks: dict[type[DeployedTask], DeployedTask] = {}
        self._checkers: dict[type[DeployedTask], Checker] = {}
        for notice in deployment.notices:
            run.notice(notice)
        if original is None:
            self._skip_unreadable()
            self._record_inputs()

    @property
    def is_repair(self) -> bool:
        return self._original is not None

    @property
    def samples(self) -> list[ImageSample]:
        """The test images, without those that have been skipped."""
        return self.run.usable(self.dataset.samples)

    @property
    def input_digests(self) -> dict[str, str]:
        """The SHA-256 of the configs and the checkpoint, by role."""
        roles = ('deploy config', 'model config', 'checkpoint')
        return {file.role: file.sha256 for file in self.run.report.provenance.files if file.role in roles}

    @cached_property
    def model(self) -> LoadedModel:
        model = load_model(self.deployment)
        self.run.report.class_names = model.class_names
        if model.mismatch:
            self.run.notice(model.mismatch)
        return model

    @cached_property
    def export(self) -> ExportedDetector:
        return ExportedDetector(self.deployment, self.model.module, (self._original or self).deployment)

    @cached_property
    def support(self) -> Support | None:
        """The task and the stage that judge the model's results. None if only its raw tensors can be compared."""
        support = CODEBASES.get(self.deployment.codebase)
        if support and issubclass(support.task, CodebaseTask):
            return support if support.task.serves(self.deployment, self.model.module) else None
        return support

    @property
    def codebase_task(self) -> CodebaseTask | None:
        """The task of a segmentor, a pose estimator or a classifier, if the model is one."""
        if self.support is None or not issubclass(self.support.task, CodebaseTask):
            return None
        return cast(CodebaseTask, self.task(self.support.task))

    def new_backend(self) -> Backend:
        image = self.export_image.path if self.export_image else None
        return backend_type(self.deployment.backend)(self.deployment, self.settings, self.run, image)

    def task(self, kind: type[DeployedTask]) -> DeployedTask:
        if kind not in self._tasks:
            subject = Subject(
                deployment=self.deployment,
                original=(self._original or self).deployment,
                model=self.model,
                samples=self.samples,
                annotations=self.dataset.annotations,
                export_image=self.export_image,
                settings=self.settings,
                run=self.run,
                labels=self.dataset.labels,
                boxes=self.dataset.boxes,
            )
            self._tasks[kind] = kind(subject)
        return self._tasks[kind]

    def checker(self, kind: type[DeployedTask], stage_type: str) -> Checker:
        """Return the checker that all stages of one task share."""
        if kind not in self._checkers:
            sharing = self.sharing(stage_type) if self.sharing else None
            checker = Checker(
                self.task(kind), self.dataset.samples, self.run, self.settings, fitted=self._fitted, sharing=sharing
            )
            if self._original and kind in self._original._checkers and checker.task.has_own_pipeline:
                checker.take_reference_from(self._original._checkers[kind])
            self._checkers[kind] = checker
        return self._checkers[kind]

    def _skip_unreadable(self) -> None:
        unreadable = {}
        for sample in self.samples:
            try:
                sample.check()
            except UnreadableImageError as error:
                unreadable[sample.name] = error.reason
        self.run.skip_some(self.samples, unreadable)

    def _record_inputs(self) -> None:
        run, annotations = self.run, self.dataset.annotations
        run.depend_on('deploy config', self.deployment.deploy_cfg.filename)
        run.depend_on('model config', self.deployment.model_cfg.filename)
        run.depend_on('checkpoint', self.deployment.checkpoint)
        run.depend_on('annotations', annotations.file if annotations else None)
        run.files.inputs.add(image.path for image in (*self.dataset.samples, self.export_image) if image)
        run.files.inputs.add(self.settings.images)
