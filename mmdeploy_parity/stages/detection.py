"""The stage that compares a detector's boxes, scores, labels and masks."""

from __future__ import annotations

import tempfile
from pathlib import Path

from mmdeploy_parity.compare.matching import Criteria
from mmdeploy_parity.errors import InputError
from mmdeploy_parity.explain.case import Case
from mmdeploy_parity.explain.causes.catalogue import applicable_causes
from mmdeploy_parity.explain.causes.crashes import foretell_crash
from mmdeploy_parity.registry import STAGES
from mmdeploy_parity.results.report import StageResult
from mmdeploy_parity.runners.host import DeployedDetector, require_host_head
from mmdeploy_parity.settings import Step, Tolerance
from mmdeploy_parity.stages.base import ConvertedModel, Stage
from mmdeploy_parity.stages.detection_causes import explain_stage
from mmdeploy_parity.stages.detection_verdict import Measurement
from mmdeploy_parity.stages.job import Job


@STAGES.register_module()
class DetectionParity(Stage):
    """Compares detections in the original image's pixels.

    Args:
        score_threshold: The lowest score that the verdict covers. By default that of ``parity_config``.
    """

    def __init__(self, *, after: Step, tolerance: Tolerance | None = None, score_threshold: float | None = None):
        super().__init__(after=after, tolerance=tolerance)
        is_fraction = isinstance(score_threshold, (int, float)) and 0 <= score_threshold <= 1
        if score_threshold is not None and not is_fraction:
            raise InputError(f'score_threshold must be a number from 0 to 1, not {score_threshold!r}.')
        self.score_threshold = score_threshold

    def prepare(self, job: Job) -> None:
        if not job.deployment.is_detector:
            raise InputError('DetectionParity serves the detectors of mmdet and mmyolo. Use TensorParity.')
        if job.deployment.decodes_on_host:
            require_host_head(job.deployment)
        for cause in applicable_causes(job.export):
            warning = None if cause.id in job.settings.accept else cause.foretell(job.export)
            if warning:
                job.run.notice(f'{cause.id}: {warning}.')
        crash = foretell_crash(job.export)
        if crash:
            job.run.notice(crash.message)

    def run(self, job: Job, model: ConvertedModel) -> StageResult:
        with tempfile.TemporaryDirectory(prefix='mmdeploy_parity_') as scratch:
            measurement = Measurement(job, model, self.after, self._case(job, model, Path(scratch)))
            measurement.take()
            result = self.result(model, 'inconclusive', '')
            measurement.judge(result)
            explain_stage(measurement, result)
            return result

    def _case(self, job: Job, model: ConvertedModel, scratch: Path) -> Case:
        threshold = job.settings.score_threshold if self.score_threshold is None else self.score_threshold
        tolerance = Tolerance.for_precision(model.precision, self.tolerance)
        detector = DeployedDetector(job.deployment, job.pipelines, normalises=model.host_normalises)
        return Case(
            export=job.export,
            reference=job.reference,
            accepted=[cause for cause in applicable_causes(job.export) if cause.id in job.settings.accept],
            detector=detector,
            engine=model.open(detector.host),
            onnx_file=model.onnx_file if model.is_onnx_export else None,
            criteria=Criteria(tolerance, threshold, job.reference.selection_rules),
            export_image=job.export_image,
            scratch=scratch,
            terminal=job.run.terminal,
        )
