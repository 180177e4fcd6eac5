"""The stage that compares a detector's boxes, scores, labels and masks."""

from __future__ import annotations

import tempfile
from functools import partial
from pathlib import Path

from mmdeploy_parity.compare.limits import hold_down
from mmdeploy_parity.compare.matching import Criteria
from mmdeploy_parity.errors import InputError
from mmdeploy_parity.explain.case import DetectorCase
from mmdeploy_parity.explain.causes.catalogue import applicable_causes
from mmdeploy_parity.explain.causes.crashes import foretell_crash
from mmdeploy_parity.registry import STAGES
from mmdeploy_parity.results.report import StageResult
from mmdeploy_parity.runners.host import DeployedDetector, require_host_head
from mmdeploy_parity.settings import Step, Tolerance
from mmdeploy_parity.stages.base import ConvertedModel, Stage
from mmdeploy_parity.stages.detection_causes import explain_stage
from mmdeploy_parity.stages.detection_limits import add_accuracy, further_limits
from mmdeploy_parity.stages.detection_verdict import Measurement
from mmdeploy_parity.stages.job import Job
from mmdeploy_parity.stages.rknn_causes import rknn_case


@STAGES.register_module()
class DetectionParity(Stage):
    """Compares detections in the original image's pixels.

    Args:
        score_threshold: The lowest score that the verdict covers. By default that of ``parity_config``.
        max_map_drop: The most that mAP may fall, from 0 to 1. Likewise.
    """

    def __init__(
        self,
        *,
        after: Step,
        tolerance: Tolerance | None = None,
        score_threshold: float | None = None,
        max_map_drop: float | None = None,
    ):
        super().__init__(after=after, tolerance=tolerance)
        for name, value in (('score_threshold', score_threshold), ('max_map_drop', max_map_drop)):
            if value is not None and not (isinstance(value, (int, float)) and 0 <= value <= 1):
                raise InputError(f'{name} must be a number from 0 to 1, not {value!r}.')
        self.score_threshold = score_threshold
        self.max_map_drop = max_map_drop

    def prepare(self, job: Job) -> None:
        if not job.deployment.is_detector:
            raise InputError('DetectionParity serves the detectors of mmdet and mmyolo. Use TensorParity.')
        if job.deployment.decodes_on_host:
            require_host_head(job.deployment)
        if job.scorer is None and (self.max_map_drop is not None or job.settings.max_map_drop is not None):
            raise InputError(
                'max_map_drop needs annotations. Give a COCO file to --test-img, or --test-dataloader for a model '
                'config that evaluates with CocoMetric.'
            )
        for cause in applicable_causes(job.export):
            warning = None if cause.id in job.settings.accept else cause.foretell(job.export)
            if warning:
                job.run.notice(f'{cause.id}: {warning}.')
        crash = foretell_crash(job.export)
        if crash:
            job.run.notice(crash.message)

    def run(self, job: Job, model: ConvertedModel) -> StageResult:
        with tempfile.TemporaryDirectory(prefix='mmdeploy_parity_') as scratch:
            measurement = Measurement(job, model, self.after, self.case(job, model, Path(scratch)))
            measurement.take()
            result = self.result(model, 'inconclusive', '')
            measurement.judge(result)
            before = result.verdict
            explain_stage(measurement, result)
            result.limits += further_limits(measurement, result, before)
            result.max_map_drop = job.settings.max_map_drop if self.max_map_drop is None else self.max_map_drop
            add_accuracy(measurement, result)
            hold_down(result)
            if model.simulator and measurement.onnx_case:
                job.rknn_case = partial(rknn_case, measurement)
            return result

    def case(self, job: Job, model: ConvertedModel, scratch: Path) -> DetectorCase:
        """Make both models ready to run."""
        threshold = job.settings.score_threshold if self.score_threshold is None else self.score_threshold
        tolerance = Tolerance.for_precision(model.precision, self.tolerance)
        detector = DeployedDetector(job.deployment, job.pipelines, normalises=model.host_normalises)
        return DetectorCase(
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
