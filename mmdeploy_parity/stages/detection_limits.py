"""What bears on a detector's verdict beside its boxes: probes, the checkpoint and mAP."""

from __future__ import annotations

from mmdeploy.utils import is_dynamic_shape

from mmdeploy_parity.explain.causes.graph import CheckpointMismatch
from mmdeploy_parity.results.base import Verdict
from mmdeploy_parity.results.report import Limit, StageResult
from mmdeploy_parity.stages.detection_verdict import ONNX, Measurement
from mmdeploy_parity.stages.inference import PYTORCH, REFERENCE

_SAMPLES_EXAMINED = 16


def further_limits(measurement: Measurement, result: StageResult, before: Verdict) -> list[Limit]:
    """Return what would keep the stage from passing under a looser tolerance.

    Args:
        before: The verdict from the outputs alone, before the probes and the search for causes.
    """
    if result.verdict == 'pass':
        return []
    job = measurement.job
    limits = [Limit(verdict=result.verdict, reason=result.reason)] if result.verdict != before else []
    for probe in result.probes:
        if probe.verdict == 'fail':
            limits.append(Limit(verdict='fail', reason=f'The probe of {probe.name} fails. {probe.reason}'))
    if job.model.lacks_weights and CheckpointMismatch.id not in job.settings.accept:
        limits.append(Limit(verdict='inconclusive', reason=f'Neither is the trained model. {job.model.mismatch}'))
    if before != 'pass' and _needs_size_probe(measurement):
        reason = 'The images all have one size, and no other was tried. Run the check again with this tolerance.'
        limits.append(Limit(verdict='inconclusive', reason=reason))
    return limits


def _needs_size_probe(measurement: Measurement) -> bool:
    job, samples = measurement.job, measurement.samples
    if measurement.model.precision != 'fp32' or not is_dynamic_shape(job.deployment.deploy_cfg):
        return False
    examined = [*filter(None, [job.export_image]), *samples[:: max(1, len(samples) // _SAMPLES_EXAMINED)]]
    shapes = (measurement.case.detector.feed(sample).shape for sample in examined)
    first = next(shapes)
    return all(shape == first for shape in shapes)


def add_accuracy(measurement: Measurement, result: StageResult) -> None:
    """Put the mAP of every rung into the result, if there are annotations. A failure here loses no verdict."""
    job, model = measurement.job, measurement.model
    if job.scorer is None:
        return
    rungs = {'PyTorch': job.outputs(PYTORCH)}
    if measurement.case.accepted:
        rungs['with the accepted causes'] = job.outputs(REFERENCE)
    if measurement.onnx_case:
        rungs['ONNX'] = job.outputs(ONNX)
    rungs['ONNX' if model.is_onnx_export else f'{model.runtime} {model.precision}'] = job.outputs(measurement.rung)
    job.store(PYTORCH)
    try:
        with job.run.terminal.step('Computing mAP'):
            result.accuracy = job.scorer.measure(rungs, measurement.samples)
    except Exception as error:
        result.notes.append(f'There is no mAP: {job.run.explain_error(error)}')
        return
    if not result.accuracy:
        result.notes.append("There is no mAP: the annotations of these images hold no object of the model's classes.")
