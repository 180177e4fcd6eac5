"""A codebase's own inference, against a converted model in mmdeploy's wrapper, in the SDK or in an application."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from mmdeploy_parity.check.interfaces import ConvertedModel, Evidence, Runner
from mmdeploy_parity.compare.comparator import Criteria
from mmdeploy_parity.compare.final.base import FinalComparator
from mmdeploy_parity.compare.kinds import FINAL_COMPARATORS
from mmdeploy_parity.errors import InputError
from mmdeploy_parity.explain.causes.base import Cause, NoRepair, Repair
from mmdeploy_parity.explain.causes.codebase import CodebaseCause, ExportedModel, Host, Suspect
from mmdeploy_parity.explain.explanation import Search
from mmdeploy_parity.models.codebase import Codebase
from mmdeploy_parity.models.engine import Arrays, Engine
from mmdeploy_parity.models.preprocessing import Pipelines, reference_steps
from mmdeploy_parity.models.reference import Imitation
from mmdeploy_parity.models.wrapped import ReferenceModel, WrappedModel
from mmdeploy_parity.results.accuracy import OwnMetric
from mmdeploy_parity.results.explanation import Finding
from mmdeploy_parity.samples.images import ImageSample, UnreadableImageError
from mmdeploy_parity.settings import Tolerance
from mmdeploy_parity.store.samples import StoredSample
from mmdeploy_parity.tasks.codebases.investigation import Case, Investigation
from mmdeploy_parity.tasks.codebases.metric import own_metrics
from mmdeploy_parity.tasks.deployed import DeployedTask, Subject
from mmdeploy_parity.tasks.detection.cache_keys import CacheKeys
from mmdeploy_parity.tasks.detection.fingerprint import digest_of
from mmdeploy_parity.upstream.mmdeploy_fixes import private_copy, supply_preprocessor


class CodebaseTask(DeployedTask[Arrays]):
    """One codebase's models.

    Attributes:
        kind: That of its comparator.
        causes: Those that its models can have, in the order in which their imitations are applied.
        faults: Yields those of an application.
        served: Names the models that it serves, for the error that says so.
    """

    has_own_pipeline = True
    has_ladder = True
    metric_name = 'accuracy'

    kind: ClassVar[str]
    codebase_type: ClassVar[type[Codebase]]
    causes: ClassVar[Sequence[CodebaseCause]]
    faults: ClassVar[Callable[[ExportedModel], Iterable[Suspect]]]
    served: ClassVar[str]

    def __init__(self, subject: Subject):
        super().__init__(subject)
        self.has_labels = subject.labels is not None
        self.codebase = self.codebase_type(subject.deployment, subject.boxes)
        self.export = ExportedModel(self.codebase, subject.model.module)
        self._pipelines = Pipelines(self.codebase.start)

    @classmethod
    def serves(cls, deployment: Any, model: Any) -> bool:
        return cls.codebase_type.serves(deployment, model)

    def hosted_by(self, host: Host, pipeline: Any = None) -> CodebaseTask:
        """Return the task for a model around which something else than mmdeploy's wrapper does the processing."""
        task = copy.copy(self)
        task.export = replace(self.export, host=host, pipeline=pipeline)
        return task

    def prepare(self) -> None:
        subject = self.subject
        if not self.serves(subject.deployment, subject.model.module):
            raise InputError(f'This stage serves {self.served}. Leave out stages, or use TensorParity.')
        if subject.settings.max_map_drop is not None:
            raise InputError("max_map_drop is for detectors. Leave it out: the codebase's own metric is reported.")
        if 'test_pipeline' not in subject.deployment.model_cfg:
            raise InputError('The model config needs a test_pipeline or a test_dataloader with a pipeline.')
        if subject.annotations and not (subject.labels or subject.boxes):
            subject.run.notice(f'{subject.annotations.file.name} gives only the images. For labels: --test-dataloader.')
        if supply_preprocessor(private_copy(subject.deployment.model_cfg), subject.deployment.codebase):
            subject.run.notice(
                "mmdeploy's wrapper does not find this config's data_preprocessor, and was given it for this check. "
                'Set it both at the top of the config and in the model.'
            )
        for cause in self._applicable():
            warning = None if cause.id in subject.settings.accept else cause.foretell(self.export)
            if warning:
                subject.run.notice(f'{cause.id}: {warning}.')

    @cached_property
    def output_names(self) -> Sequence[str] | None:  # type: ignore[override]
        return self._wrapped.host.onnx_output_names

    def comparator(
        self, model: ConvertedModel, tolerance: Tolerance | None, score_threshold: float | None = None
    ) -> FinalComparator:
        return FINAL_COMPARATORS[self.kind](Criteria(Tolerance.for_results(model.rounding, tolerance, self.kind)))

    def reference(self) -> Runner[Arrays]:
        return self._reference_with([suspect.imitation for suspect in self._accepted()])

    def plain_reference(self) -> Runner[Arrays]:
        return self._reference_with([])

    def imitated(self) -> list[Finding]:
        return [suspect.cause.finding('accepted', suspect.where) for suspect in self._accepted()]

    def feed(self, sample: ImageSample) -> Arrays:
        return self._wrapped.prepare(sample)[0]

    def raw_feed(self, sample: ImageSample) -> Arrays:
        return self._unnormalised.prepare(sample)[0]

    def decode(self, sample: ImageSample, outputs: Arrays) -> Arrays:
        return self._wrapped.run(sample, lambda _: list(outputs))

    def predict(self, sample: ImageSample, engine: Engine) -> Arrays:
        return self._wrapped.run(sample, engine)

    def identify(self, sample: ImageSample) -> StoredSample:
        try:
            return StoredSample(str(sample.path), self.subject.run.digest(sample.path))
        except OSError as error:
            raise UnreadableImageError(sample.path, error.strerror or 'not readable') from None

    def sample_key(self, sample: ImageSample) -> str:
        image = self._keys.sample(sample.path, self.identify(sample).sha256)
        return digest_of(image, {key: value for key, value in self.codebase.start(sample).items() if key != 'img_path'})

    def cache_key(self, model: ConvertedModel) -> str | None:
        return self._keys.converted(model)

    def settle_ties(self, evidence: Evidence[Arrays]) -> tuple[Mapping[str, Arrays], list[str]]:
        notes: list[str] = []
        with self.subject.run.guarding('The search for ties', notes):
            return Investigation(self._case(evidence), evidence).settle()
        return {}, notes

    def explain(self, evidence: Evidence[Arrays], search: Search) -> None:
        # A program's task has other suspects than the wrapper's, whose own stage explains the model beneath it.
        if self.export.host == 'wrapper' or evidence.converted.model.processes_images:
            Investigation(self._case(evidence), evidence, search).run()

    def own_metrics(
        self, predictions: Mapping[str, Mapping[str, Arrays]], samples: Sequence[ImageSample]
    ) -> list[OwnMetric]:
        labels = self.subject.labels
        return own_metrics(labels, self.export, predictions, samples) if labels else []

    def not_checked(self, evidence: Evidence[Arrays]) -> list[str]:
        sentences = []
        if not evidence.converted.model.processes_images:
            sentences.append("Your own program's pre- and post-processing: mmdeploy's Python wrapper did both.")
        sentences.append('Batches of several images, and other sizes than those of the samples.')
        if not self.has_labels:
            sentences.append("The codebase's own metric, which needs --test-dataloader.")
        return sentences

    def repairs(self, pipeline: Any = None) -> dict[str, Repair | NoRepair]:
        tasks = [self, self.hosted_by('sdk', pipeline)] if pipeline else [self]
        return {cause.id: cause.remedy(task.export) for task in tasks for cause in task._applicable()}

    def why_no_repair(self, cause: Cause) -> str | None:
        own = next((one for one in self._applicable() if one.id == cause.id), None)
        if own is None:
            return cause.advice if self.export.host == 'application' else super().why_no_repair(cause)
        remedy = own.remedy(self.export)
        return remedy.reason if isinstance(remedy, NoRepair) else None

    def mend_pipeline(self, pipeline: dict[str, Any]) -> list[str]:
        """Edit the SDK's pipeline so that it is rid of the causes that it can be, and return the changes in words."""
        export = self.hosted_by('sdk', pipeline).export
        changes = (cause.mend(export) for cause in self.causes if cause.suspects(export))
        return [change for change in changes if change]

    def sdk_crash_warning(self, pipeline: dict[str, Any]) -> str | None:
        return None

    def _applicable(self) -> list[CodebaseCause]:
        return [cause for cause in self.causes if cause.suspects(self.export)]

    def _accepted(self) -> list[Suspect]:
        accepted = (cause for cause in self.causes if cause.id in self.subject.settings.accept)
        return [suspect for cause in accepted for suspect in cause.suspects(self.export)[:1]]

    def _reference_with(self, imitations: Sequence[Imitation]) -> Runner[Arrays]:
        key = self._keys.reference(imitations)
        if key and imitations:
            key = digest_of(key, self.export.host, self.export.pipeline)
        return Runner(lambda sample: self._reference.run(sample, imitations), cache_key=key, is_reference=True)

    def _case(self, evidence: Evidence[Arrays]) -> Case:
        onnx_file: Path | None = evidence.converted.model.onnx_file
        export = replace(self.export, onnx_file=onnx_file)
        return Case(
            subject=self.subject,
            export=export,
            reference=self._reference,
            wrapped=self._wrapped,
            suspects=[suspect for cause in self.causes for suspect in cause.suspects(export)],
            faults=list(type(self).faults(export)) if export.host == 'application' else [],
        )

    @cached_property
    def _reference(self) -> ReferenceModel:
        steps = self.codebase.loading(reference_steps(self.subject.original))
        return ReferenceModel(self.codebase, self.subject.model.module, steps, self._pipelines)

    @cached_property
    def _wrapped(self) -> WrappedModel:
        return WrappedModel(self.codebase, self._pipelines)

    @cached_property
    def _unnormalised(self) -> WrappedModel:
        return WrappedModel(self.codebase, self._pipelines, normalises=False)

    @cached_property
    def _keys(self) -> CacheKeys:
        return CacheKeys(self.subject, self._reference)
