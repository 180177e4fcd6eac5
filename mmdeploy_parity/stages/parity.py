"""The built-in stages. Each names a task, and the one pipeline does the rest."""

from __future__ import annotations

from typing import ClassVar

from mmdeploy_parity.check.causes import with_remedies
from mmdeploy_parity.check.conclude import refused_by_runtime
from mmdeploy_parity.check.interfaces import ConvertedModel
from mmdeploy_parity.check.pipeline import check_model
from mmdeploy_parity.errors import InputError, MissingOperatorError, log_error
from mmdeploy_parity.explain.explanation import Explanation
from mmdeploy_parity.explain.missing_operator import name_missing_operator
from mmdeploy_parity.registry import STAGES
from mmdeploy_parity.results.report import StageResult
from mmdeploy_parity.settings import Step, Tolerance
from mmdeploy_parity.stages.base import Stage
from mmdeploy_parity.stages.job import Job
from mmdeploy_parity.tasks.classification.task import ClassificationTask
from mmdeploy_parity.tasks.deployed import DeployedTask
from mmdeploy_parity.tasks.detection.task import DetectionTask
from mmdeploy_parity.tasks.pose.task import PoseTask
from mmdeploy_parity.tasks.rewritten import RewrittenTask
from mmdeploy_parity.tasks.segmentation.task import SegmentationTask


class ParityStage(Stage):
    """Checks a model as its ``task`` says."""

    task: ClassVar[type[DeployedTask]]
    score_threshold: float | None = None

    def prepare(self, job: Job) -> None:
        job.task(self.task).prepare()

    def run(self, job: Job, model: ConvertedModel) -> StageResult:
        comparator = job.task(self.task).comparator(model, self.tolerance, self.score_threshold)
        if unused := comparator.unused_limits(self.tolerance):
            job.run.notice(f'The tolerance after {self.after}: {comparator.describe_unused(unused)}')
        checker = job.checker(self.task, type(self).__name__)
        try:
            result, job.evidence = check_model(checker, model, self.blank_result(job, model), comparator)
        except MissingOperatorError as error:
            # Another backend may have the operator, and so may a GPU in half precision.
            if job.deployment.backend != model.runtime or not model.is_onnx_export:
                raise
            log_error(error)
            finding = name_missing_operator(error, model.files[0], checker.task.module_paths)
            explanation = with_remedies(Explanation([finding]), checker.task.why_no_repair)
            reason = f'ONNX Runtime cannot load the model: it has no {error.operator}, which {finding.where} needs.'
            return refused_by_runtime(self.blank_result(job, model), reason, explanation)
        return result

    def blank_result(self, job: Job, model: ConvertedModel) -> StageResult:
        return model.blank_result(type(self).__name__, self.after)


@STAGES.register_module()
class TensorParity(ParityStage):
    """Compares the converted model's output tensors with those of the PyTorch model that was exported."""

    task = RewrittenTask


class ResultStage(ParityStage):
    """Judges a task's results, and so can limit what its metric loses.

    Args:
        max_map_drop: The most that the task's metric may fall, from 0 to 1. By default that of ``parity_config``.
    """

    def __init__(self, *, after: Step, tolerance: Tolerance | None = None, max_map_drop: float | None = None):
        super().__init__(after=after, tolerance=tolerance)
        self.max_map_drop = _fraction('max_map_drop', max_map_drop)

    def blank_result(self, job: Job, model: ConvertedModel) -> StageResult:
        return super().blank_result(job, model).model_copy(update=dict(max_map_drop=self._allowed_drop(job)))

    def _allowed_drop(self, job: Job) -> float | None:
        return job.settings.max_map_drop if self.max_map_drop is None else self.max_map_drop


def _fraction(name: str, value: float | None) -> float | None:
    if value is not None and not (isinstance(value, (int, float)) and 0 <= value <= 1):
        raise InputError(f'{name} must be a number from 0 to 1, not {value!r}.')
    return value


@STAGES.register_module()
class DetectionParity(ResultStage):
    """Compares detections in the original image's pixels.

    Args:
        score_threshold: The lowest score that the verdict covers. By default that of ``parity_config``.
        max_map_drop: The most that mAP may fall, from 0 to 1. Likewise.
    """

    task = DetectionTask

    def __init__(
        self,
        *,
        after: Step,
        tolerance: Tolerance | None = None,
        score_threshold: float | None = None,
        max_map_drop: float | None = None,
    ):
        super().__init__(after=after, tolerance=tolerance, max_map_drop=max_map_drop)
        self.score_threshold = _fraction('score_threshold', score_threshold)

    def prepare(self, job: Job) -> None:
        super().prepare(job)
        if job.dataset.annotations is None and self._allowed_drop(job) is not None:
            raise InputError(
                'max_map_drop needs annotations. Give a COCO file to --test-img, or --test-dataloader for a model '
                'config that evaluates with CocoMetric.'
            )


@STAGES.register_module()
class SegmentationParity(ResultStage):
    """Compares an mmseg model's label maps, at the original image's size."""

    task = SegmentationTask


@STAGES.register_module()
class PoseParity(ResultStage):
    """Compares a top-down mmpose model's keypoints, in the original image's pixels."""

    task = PoseTask


@STAGES.register_module()
class ClassificationParity(ResultStage):
    """Compares an mmpretrain classifier's scores."""

    task = ClassificationTask


def default_stage(job: Job) -> type[ParityStage]:
    """Return the stage that judges the model's results, or else the one that judges any model's tensors."""
    return STAGES.module_dict[job.support.stage] if job.support else TensorParity
