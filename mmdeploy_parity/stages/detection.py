"""The stage that compares a detector's boxes, scores, labels and masks."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence

from mmdeploy_parity.compare.matching import Criteria, ImageComparison, compare_image
from mmdeploy_parity.compare.verdict import judge, summarise
from mmdeploy_parity.errors import InputError, RunnerError
from mmdeploy_parity.explain.causes.catalogue import applicable_causes
from mmdeploy_parity.explain.causes.detector import DetectorCause, Export
from mmdeploy_parity.registry import STAGES
from mmdeploy_parity.report.text import plural
from mmdeploy_parity.results.detections import DetectionSummary, SampleResult
from mmdeploy_parity.results.report import StageResult, StoredOutputs
from mmdeploy_parity.runners.engine import Engine
from mmdeploy_parity.runners.host import DeployedDetector, MalformedOutputError, require_host_head
from mmdeploy_parity.runners.onnx import OnnxEngine
from mmdeploy_parity.samples.images import ImageSample, UnreadableImageError
from mmdeploy_parity.settings import Step, Tolerance
from mmdeploy_parity.stages.base import ConvertedModel, Stage
from mmdeploy_parity.stages.calibration import calibrating_samples
from mmdeploy_parity.stages.job import Job

WORST_SAMPLES = 8
REFERENCE = 'reference'
ONNX = 'torch2onnx'


@STAGES.register_module()
class DetectionParity(Stage):
    """Compares detections in the original image's pixels.

    Args:
        score_threshold: The lowest score that the verdict covers. By default that of ``parity_config``.
    """

    def __init__(self, *, after: Step, tolerance: Tolerance | None = None, score_threshold: float | None = None):
        super().__init__(after=after, tolerance=tolerance)
        if score_threshold is not None and not (
            isinstance(score_threshold, (int, float)) and 0 <= score_threshold <= 1
        ):
            raise InputError(f'score_threshold must be a number from 0 to 1, not {score_threshold!r}.')
        self.score_threshold = score_threshold

    def prepare(self, job: Job) -> None:
        if not job.deployment.is_detector:
            raise InputError('DetectionParity serves the detectors of mmdet and mmyolo.')
        if job.deployment.decodes_on_host:
            require_host_head(job.deployment)
        export = Export(job.deployment, job.model.module)
        for cause in applicable_causes(export):
            warning = None if cause.id in job.settings.accept else cause.foretell(export)
            if warning:
                job.run.notice(f'{cause.id}: {warning}.')

    def run(self, job: Job, model: ConvertedModel) -> StageResult:
        threshold = job.settings.score_threshold if self.score_threshold is None else self.score_threshold
        criteria = Criteria(
            Tolerance.for_precision(model.precision, self.tolerance), threshold, job.reference.selection_rules
        )
        export = Export(job.deployment, job.model.module)
        accepted = [cause for cause in applicable_causes(export) if cause.id in job.settings.accept]
        detector = DeployedDetector(job.deployment, job.pipelines, normalises=model.host_normalises)
        engine = model.open(detector.host)
        try:
            self._measure(job, model, detector, engine, export, accepted)
        except MalformedOutputError as error:
            return self.result(model, 'fail', str(error), unexplained=True)

        calibrating = calibrating_samples(model.simulator.build, job.samples, detector.feed) if model.simulator else []
        samples = [sample for sample in job.samples if sample not in calibrating] or job.samples
        comparisons = _compare(job, REFERENCE, self.after, samples, criteria)
        summary = summarise(comparisons.values(), criteria)
        verdict, reason = judge(summary, criteria)
        if verdict == 'pass' and len(calibrating) == len(job.samples):
            verdict = 'inconclusive'
            reason = 'Every test image also calibrated the model, so agreement proves nothing. Test on other images.'
        result = self.result(
            model,
            verdict,
            reason,
            summary=summary,
            causes=[cause.finding('accepted', str(cause.locate(export))) for cause in accepted],
            unexplained=verdict == 'fail',
            tolerance=criteria.tolerance,
            score_threshold=threshold,
            selection_rules=criteria.rules,
            left_out=[sample.name for sample in job.samples if sample not in samples],
            worst_samples=_worst_samples(job, comparisons),
            outputs=StoredOutputs(reference=job.store(REFERENCE), converted=job.store(self.after)),
        )
        if not model.is_onnx_export:
            result.versus_onnx = self._versus_onnx(job, model, samples, criteria)
        result.notes = _notes(result, summary)
        return result

    def _measure(
        self,
        job: Job,
        model: ConvertedModel,
        detector: DeployedDetector,
        engine: Engine,
        export: Export,
        accepted: Sequence[DetectorCause],
    ) -> None:
        imitations = [cause.imitate(export) for cause in accepted]
        reference, converted = job.outputs(REFERENCE), job.outputs(self.after)
        converted.clear()
        for sample in job.run.terminal.track(job.samples, f'Comparing PyTorch with {model.runtime}'):
            try:
                if sample.name not in reference:
                    reference[sample.name] = job.reference.run(sample, imitations)
                converted[sample.name] = detector.run(sample, engine)
            except UnreadableImageError as error:
                job.skip(sample, error)
                continue
            if reference[sample.name].masks is not None and converted[sample.name].masks is None:
                job.run.notice('The model predicts masks, but the export has none, so only boxes are compared.')

    def _versus_onnx(
        self, job: Job, model: ConvertedModel, samples: Sequence[ImageSample], criteria: Criteria
    ) -> DetectionSummary | None:
        if model.onnx_file is None:
            return None
        outputs = job.outputs(ONNX)
        remaining = [sample for sample in samples if sample.name not in outputs]
        if remaining:
            try:
                detector = DeployedDetector(job.deployment, job.pipelines)
                engine = OnnxEngine(model.onnx_file, detector.host.onnx_output_names)
                for sample in job.run.terminal.track(remaining, 'Running the ONNX model'):
                    outputs[sample.name] = detector.run(sample, engine)
            except (InputError, RunnerError) as error:  # A graph for another backend can hold its own operators.
                job.run.notice(f'There is no comparison with the ONNX model. {error}')
                return None
            job.store(ONNX)
        return summarise(_compare(job, ONNX, self.after, samples, criteria).values(), criteria)


def _compare(
    job: Job, reference: str, converted: str, samples: Sequence[ImageSample], criteria: Criteria
) -> dict[ImageSample, ImageComparison]:
    ours, theirs = job.outputs(reference), job.outputs(converted)
    return {sample: compare_image(ours[sample.name], theirs[sample.name], criteria) for sample in samples}


def _worst_samples(job: Job, comparisons: Mapping[ImageSample, ImageComparison]) -> list[SampleResult]:
    worst = []
    for sample in sorted(comparisons, key=lambda sample: comparisons[sample].severity, reverse=True)[:WORST_SAMPLES]:
        pixels = sample.read()
        thumbnail = job.run.folder.save_thumbnail(hashlib.sha256(sample.name.encode()).hexdigest()[:16], pixels)
        height, width = pixels.shape[:2]
        boxes = comparisons[sample].box_results()
        worst.append(SampleResult(name=sample.name, width=width, height=height, thumbnail=thumbnail, boxes=boxes))
    return worst


def _notes(result: StageResult, summary: DetectionSummary) -> list[str]:
    notes = []
    if summary.too_close_to_call:
        notes.append('The share is too close to call: its 95% interval includes the limit. Test on more images.')
    if result.left_out:
        notes.append(f'Left out, since the model was calibrated on them: {plural(len(result.left_out), "image")}.')
    if summary.differences_below_threshold:
        notes.append(
            f'Differences below score {result.score_threshold:g}: {summary.differences_below_threshold}. '
            'They take no part in the verdict, but can move mAP.'
        )
    return notes
