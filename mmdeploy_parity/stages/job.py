"""All that the stages of one run share."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from mmengine import Config

from mmdeploy_parity.detections import Detections
from mmdeploy_parity.errors import InputError
from mmdeploy_parity.explain.causes.catalogue import check_ids
from mmdeploy_parity.explain.causes.detector import Export
from mmdeploy_parity.runners.checkpoint import LoadedModel, load_model
from mmdeploy_parity.runners.deployment import Deployment
from mmdeploy_parity.runners.preprocessing import Pipelines, reference_steps
from mmdeploy_parity.runners.reference import ReferenceDetector
from mmdeploy_parity.samples.images import ImageSample, UnreadableImageError, find_images
from mmdeploy_parity.settings import ParitySettings, parse_settings
from mmdeploy_parity.stages.run import Run
from mmdeploy_parity.store.detections import load_detections, save_detections


def read_settings(deploy_cfg: Config, overrides: Mapping[str, Any] | None = None) -> ParitySettings:
    """Return ``parity_config`` with the command line's values in place of its own. Accepted causes add up."""
    settings = parse_settings(ParitySettings, _plain(deploy_cfg.get('parity_config') or {}), 'parity_config')
    overrides = dict(overrides or {})
    overrides['accept'] = list(dict.fromkeys([*settings.accept, *overrides.get('accept', ())]))
    settings = parse_settings(ParitySettings, {**settings.model_dump(exclude_unset=True), **overrides}, 'options')
    check_ids(settings.accept)
    return settings


def _plain(value: Any) -> Any:
    return value.to_dict() if hasattr(value, 'to_dict') else value


class Job:
    """A deployment under test, with its samples and its run.

    Attributes:
        export_image: The image that the model was traced with, where it is known.
    """

    def __init__(self, deployment: Deployment, settings: ParitySettings, run: Run, export_image: ImageSample | None):
        self.deployment = deployment
        self.settings = settings
        self.run = run
        self.export_image = export_image
        self.pipelines = Pipelines()
        self._reference_steps_of = deployment
        self._stored_prefix = ''
        self._outputs: dict[str, dict[str, Detections]] = {}
        if not settings.images and not export_image:
            raise InputError('There are no images to compare on. Give --test-img, or images in parity_config.')
        self.samples = find_images(settings.images or [export_image.path])  # type: ignore[union-attr]
        for sample in list(self.samples):
            try:
                sample.check()
            except UnreadableImageError as error:
                self.skip(sample, error)
        for notice in deployment.notices:
            run.notice(notice)
        run.depend_on('deploy config', deployment.deploy_cfg.filename)
        run.depend_on('model config', deployment.model_cfg.filename)
        run.depend_on('checkpoint', deployment.checkpoint)

    def for_repair(self, deployment: Deployment, run: Run) -> Job:
        """Return the job that checks a repaired deployment against this job's reference."""
        settings = self.settings.model_copy(update={'quant_image_dir': None, 'images': [self.samples[0].path]})
        repaired = Job(deployment, settings, run, self.export_image or self.samples[0])
        repaired.samples = self.samples
        repaired._reference_steps_of, repaired._stored_prefix = self.deployment, 'repaired_'
        for stale in run.folder.path.glob('run/repaired_*.npz'):
            stale.unlink()
        # A repair can take an accepted cause away with it, and the reference then stops imitating that one.
        if not self.settings.accept:
            repaired.outputs('reference').update(self.outputs('reference'))
        return repaired

    def skip(self, sample: ImageSample, error: UnreadableImageError) -> None:
        """Go on without an unreadable image, unless it is the last one."""
        self.samples = [other for other in self.samples if other != sample]
        if not self.samples:
            raise error
        self.run.skip(sample.name, error.reason)

    @cached_property
    def model(self) -> LoadedModel:
        model = load_model(self.deployment)
        self.run.report.class_names = model.class_names
        if model.mismatch:
            self.run.notice(model.mismatch)
        return model

    @cached_property
    def export(self) -> Export:
        return Export(self.deployment, self.model.module)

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

    def _stored_name(self, rung: str) -> str:
        return f'run/{self._stored_prefix}{rung}.npz'
