"""A detector: PyTorch with its own test pipeline, against a converted model in mmdeploy's Python wrapper."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mmdeploy_parity.check.interfaces import ConvertedModel, Evidence, Probing, Runner
from mmdeploy_parity.compare.comparator import Criteria, Judgement
from mmdeploy_parity.compare.detections import DetectionComparator
from mmdeploy_parity.detections import Detections
from mmdeploy_parity.errors import InputError, UnusableSampleError, log_error
from mmdeploy_parity.explain.case import DetectorCase
from mmdeploy_parity.explain.causes.crashes import expected_crash, mended_crash
from mmdeploy_parity.explain.causes.detector import DetectorCause
from mmdeploy_parity.explain.causes.export import ExportedDetector
from mmdeploy_parity.explain.causes.fixed_shape import FixedInputShape
from mmdeploy_parity.explain.causes.registered import applicable_causes
from mmdeploy_parity.explain.explanation import Search
from mmdeploy_parity.explain.file_shape import declared_shape
from mmdeploy_parity.explain.progress import Progress
from mmdeploy_parity.models.host import DeployedDetector, require_host_head
from mmdeploy_parity.models.preprocessing import deployed_steps, reference_steps, shape_follows_the_image
from mmdeploy_parity.models.reference import ReferenceDetector
from mmdeploy_parity.results.accuracy import Accuracy
from mmdeploy_parity.samples.images import ImageSample, write_image
from mmdeploy_parity.settings import Tolerance
from mmdeploy_parity.tasks.deployed import Subject
from mmdeploy_parity.tasks.detection.causes import explain_detector, settle_proposal_ties
from mmdeploy_parity.tasks.detection.probing import DetectorProber
from mmdeploy_parity.tasks.wrapper import WrapperTask

if TYPE_CHECKING:
    from mmdeploy_parity.tasks.detection.accuracy import Scorer


class DetectionTask(WrapperTask[Detections]):
    def __init__(self, subject: Subject):
        super().__init__(subject)
        self.has_labels = subject.annotations is not None
        self.export = ExportedDetector(subject.deployment, subject.model.module, subject.original)

    @cached_property
    def causes(self) -> Sequence[DetectorCause]:  # type: ignore[override]
        return applicable_causes(self.export)

    def prepare(self) -> None:
        subject = self.subject
        if not subject.deployment.is_detector:
            raise InputError('DetectionParity serves the detectors of mmdet and mmyolo. Use TensorParity.')
        if subject.deployment.decodes_on_host:
            require_host_head(subject.deployment)
        if self._scorer and self._scorer.evaluator.notice:
            subject.run.notice(self._scorer.evaluator.notice)
        self._warn_of_ignored_settings()
        if crash := expected_crash(self.export):
            subject.run.notice(crash.message)
        if subject.export_image and (mended := mended_crash(self.export)):
            subject.run.notice(mended)
        if self._refuses_other_proportions:
            subject.run.notice(
                f"{FixedInputShape.id}: with no dynamic axes the file takes only the export image's input shape, and "
                'the pipeline gives images of other proportions another.'
            )

    @cached_property
    def _refuses_other_proportions(self) -> bool:
        deployment = self.subject.deployment
        if deployment.has_dynamic_shape:
            return False
        try:
            return shape_follows_the_image(deployed_steps(deployment), self._pipelines, Path(self.scratch.name))
        except UnusableSampleError as error:  # A loader of the user's may need more than an image.
            log_error(error)
            return False

    def comparator(
        self, model: ConvertedModel, tolerance: Tolerance | None, score_threshold: float | None = None
    ) -> DetectionComparator:
        threshold = self.subject.settings.score_threshold if score_threshold is None else score_threshold
        tolerance = Tolerance.for_precision(model.rounding, tolerance)
        return DetectionComparator(Criteria(tolerance, threshold, self._reference.selection_rules))

    def sample_as_traced(self, runner: Runner[Detections]) -> ImageSample | None:
        shape = declared_shape(runner.engine) if self._refuses_other_proportions else None
        if self.export_sample or shape is None:
            return self.export_sample
        return write_image(Path(self.scratch.name, 'as_traced.png'), np.zeros((*shape, 3), np.uint8))

    def settle_ties(self, evidence: Evidence[Detections]) -> tuple[Mapping[str, Detections], list[str]]:
        if evidence.converted.model.rounding != 'fp32':
            return {}, []
        return settle_proposal_ties(self._case(evidence, Progress()), evidence)

    def probe(self, evidence: Evidence[Detections], judgement: Judgement) -> Probing:
        return DetectorProber(self, evidence).run(judgement)

    def accuracy(
        self, predictions: Mapping[str, Mapping[str, Detections]], samples: Sequence[ImageSample]
    ) -> list[Accuracy]:
        return self._scorer.measure(predictions, samples) if self._scorer else []

    def explain(self, evidence: Evidence[Detections], search: Search) -> None:
        explain_detector(self._case(evidence, search.progress), evidence, search, self.subject.model.mismatch)

    def not_checked(self, evidence: Evidence[Detections]) -> list[str]:
        scores = f'Scores below {evidence.comparator.criteria.score_threshold:g}'
        return [
            *self._outside_the_comparison(),
            *super().not_checked(evidence),
            f'{scores}, except in mAP.' if self.has_labels else f'{scores}, and mAP, which needs annotations.',
        ]

    def _outside_the_comparison(self) -> Iterator[str]:
        model_cfg = self.subject.original.model_cfg
        test_cfg = model_cfg.model.get('test_cfg') or {}
        if self._refuses_other_proportions:
            yield "Images of other proportions than the export image's, which the file refuses."
        if ((model_cfg.get('test_dataloader') or {}).get('dataset') or {}).get('batch_shapes_cfg'):
            yield "The shapes that batch_shapes_cfg gives in mmyolo's tests: PyTorch ran the pipeline alone."
        if test_cfg.get('panoptic_on') and test_cfg.get('instance_on'):
            yield 'Instances: only the panoptic map was compared.'

    def _open_wrapper(self, *, normalises: bool) -> DeployedDetector:
        return DeployedDetector(self.subject.deployment, self._pipelines, normalises=normalises)

    def _case(self, evidence: Evidence[Detections], progress: Progress) -> DetectorCase:
        model = evidence.converted.model
        return DetectorCase(
            export=self.export,
            reference=self._reference,
            accepted=[cause for cause in self.causes if cause.id in self.subject.settings.accept],
            detector=self._wrapper,
            engine=evidence.converted.runner.engine,
            onnx_file=model.onnx_file if model.is_onnx_export else None,
            criteria=evidence.comparator.criteria,
            export_image=self.subject.export_image,
            scratch=Path(self.scratch.name),
            progress=progress,
            accept=self.subject.settings.accept,
        )

    @cached_property
    def _reference(self) -> ReferenceDetector:  # type: ignore[override]
        return ReferenceDetector(self.subject.model.module, reference_steps(self.subject.original), self._pipelines)

    @cached_property
    def _scorer(self) -> Scorer | None:
        if self.subject.annotations is None:
            return None
        from mmdeploy_parity.tasks.detection.accuracy import Scorer  # Users of other codebases have no mmdet.

        return Scorer(self.subject.annotations, self.subject.model.class_names)
