"""All that the stages of one run share."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmengine import Config

from mmdeploy_parity.check.run import Run
from mmdeploy_parity.detections import Detections
from mmdeploy_parity.errors import InputError
from mmdeploy_parity.explain.causes.catalogue import check_ids
from mmdeploy_parity.explain.causes.export import ExportedDetector
from mmdeploy_parity.files import file_digest
from mmdeploy_parity.runners.checkpoint import LoadedModel, load_model
from mmdeploy_parity.runners.deployment import Deployment
from mmdeploy_parity.runners.preprocessing import Pipelines, reference_steps
from mmdeploy_parity.runners.reference import ReferenceDetector
from mmdeploy_parity.runtimes.rknn.explain.case import BuildCase as RknnCase
from mmdeploy_parity.samples.dataloader import dataloader_dataset
from mmdeploy_parity.samples.datasets import Dataset, find_dataset, seeded_subset
from mmdeploy_parity.samples.images import ImageSample, UnreadableImageError, find_images
from mmdeploy_parity.settings import ParitySettings, parse_settings
from mmdeploy_parity.store.detections import load_detections, save_detections
from mmdeploy_parity.store.samples import StoredSample, save_samples
from mmdeploy_parity.tasks.detection.cache_keys import CacheKeys

if TYPE_CHECKING:
    from mmdeploy_parity.drivers.ranks import Ranks
    from mmdeploy_parity.tasks.detection.accuracy import Scorer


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
    if settings.test_dataloader and settings.images:
        raise InputError('Take the samples from the test dataloader or from --test-img (images), not from both.')
    if settings.test_dataloader:
        deployment.task  # noqa: B018 - registers the codebase's datasets
        dataset = dataloader_dataset(deployment.model_cfg)
    elif settings.images:
        dataset = find_dataset(settings.images, settings.image_root)
    elif export_image:
        dataset = Dataset(find_images([export_image.path]))
    else:
        raise InputError(
            'There are no images to compare on. Give --test-img, --test-dataloader, or images in parity_config.'
        )
    if settings.subset:
        return Dataset(seeded_subset(dataset.samples, settings.subset, settings.seed), dataset.annotations)
    return dataset


class Job:
    """A deployment under test, with its samples and its run.

    Attributes:
        export_image: The image that the model was traced with, where it is known.
        annotations: The ground truth of the samples, if they have any.
        ranks: The processes that share the samples, under a launcher.
        rknn_case: Set by a stage that has run the simulator: its build on some samples, for a repair to work on.
    """

    def __init__(self, deployment: Deployment, settings: ParitySettings, run: Run, export_image: ImageSample | None):
        self.deployment = deployment
        self.settings = settings
        self.run = run
        self.export_image = export_image
        self.pipelines = Pipelines()
        self.keys = CacheKeys(self)
        self.ranks: Ranks | None = None
        self.rknn_case: Callable[[Sequence[ImageSample]], RknnCase] | None = None
        self._digests: dict[Path, str] = {}
        self._reference_steps_of = deployment
        self._outputs: dict[str, dict[str, Detections]] = {}
        dataset = _choose_dataset(deployment, settings, export_image)
        self.samples, self.annotations = dataset.samples, dataset.annotations
        unreadable = {}
        for sample in self.samples:
            try:
                sample.check()
            except UnreadableImageError as error:
                unreadable[sample.name] = error.reason
        self.skip_all(unreadable)
        for notice in deployment.notices:
            run.notice(notice)
        run.depend_on('deploy config', deployment.deploy_cfg.filename)
        run.depend_on('model config', deployment.model_cfg.filename)
        run.depend_on('checkpoint', deployment.checkpoint)
        run.depend_on('annotations', self.annotations.file if self.annotations else None)

    def for_repair(self, deployment: Deployment, run: Run) -> Job:
        """Return the job that checks a repaired deployment against this job's reference."""
        settings = self.settings.model_copy(
            update={'quant_image_dir': None, 'images': [self.samples[0].path], 'test_dataloader': False}
        )
        repaired = Job(deployment, settings, run, self.export_image or self.samples[0])
        repaired.samples, repaired.annotations, repaired._digests = self.samples, self.annotations, self._digests
        repaired._reference_steps_of = self.deployment
        for stale in run.folder.path.glob(f'run/{run.prefix}*.npz'):
            stale.unlink()
        repaired.outputs('pytorch').update(self.outputs('pytorch'))
        # A repair can take an accepted cause away with it, and the reference then stops imitating that one.
        if not self.settings.accept:
            repaired.outputs('reference').update(self.outputs('reference'))
        return repaired

    def skip(self, sample: ImageSample, error: UnreadableImageError) -> None:
        """Go on without an unreadable image, unless it is the last one."""
        self.skip_all({sample.name: error.reason})

    def skip_all(self, reasons: Mapping[str, str]) -> None:
        """Go on without the images of these names, unless no others are left."""
        readable = [sample for sample in self.samples if sample.name not in reasons]
        if not readable:
            raise UnreadableImageError(self.samples[0].path, reasons[self.samples[0].name])
        for sample in self.samples:
            if sample.name in reasons:
                self.run.skip(sample.name, reasons[sample.name])
        self.samples = readable

    def digest(self, sample: ImageSample) -> str:
        """Return the SHA-256 of a sample's file."""
        if sample.path not in self._digests:
            try:
                self._digests[sample.path] = file_digest(sample.path)
            except OSError as error:
                raise UnreadableImageError(sample.path, error.strerror or 'not readable') from None
        return self._digests[sample.path]

    @property
    def input_digests(self) -> dict[str, str]:
        """The SHA-256 of the configs and the checkpoint, by role."""
        roles = ('deploy config', 'model config', 'checkpoint')
        return {file.role: file.sha256 for file in self.run.report.provenance.files if file.role in roles}

    @cached_property
    def scorer(self) -> Scorer | None:
        if self.annotations is None:
            return None
        from mmdeploy_parity.tasks.detection.accuracy import Scorer  # Only detectors have mmdet.

        scorer = Scorer(self.annotations, self.model.class_names)
        if scorer.evaluator.notice:
            self.run.notice(scorer.evaluator.notice)
        return scorer

    @cached_property
    def model(self) -> LoadedModel:
        model = load_model(self.deployment)
        self.run.report.class_names = model.class_names
        if model.mismatch:
            self.run.notice(model.mismatch)
        return model

    @cached_property
    def export(self) -> ExportedDetector:
        return ExportedDetector(self.deployment, self.model.module)

    @cached_property
    def reference(self) -> ReferenceDetector:
        return ReferenceDetector(self.model.module, reference_steps(self._reference_steps_of), self.pipelines)

    def outputs(self, rung: str) -> dict[str, Detections]:
        """Return a rung's detections so far, by sample name, those of this run's earlier processes included."""
        if rung not in self._outputs:
            file = self.run.folder.path / self._stored_name(rung)
            self._outputs[rung] = load_detections(file) if file.exists() else {}
        return self._outputs[rung]

    def store(self, rung: str) -> str:
        """Save a rung's detections, and return the file's path relative to the report."""
        save_detections(self.run.folder.path / self._stored_name(rung), self.outputs(rung))
        return self._stored_name(rung)

    @property
    def samples_file(self) -> str:
        return f'run/{self.run.prefix}samples.json'

    def store_samples(self) -> None:
        """Save which files the samples' names stand for."""
        samples = {sample.name: StoredSample(str(sample.path), self.digest(sample)) for sample in self.samples}
        save_samples(self.run.folder.path / self.samples_file, samples)

    def _stored_name(self, rung: str) -> str:
        return f'run/{self.run.prefix}{rung}.npz'
