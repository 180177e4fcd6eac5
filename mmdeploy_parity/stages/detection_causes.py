"""Probe a detector's stage, and explain it if it has failed. Nothing that goes wrong here loses the verdict."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from mmdeploy.utils import is_dynamic_batch, is_dynamic_shape

from mmdeploy_parity.compare.detections import judge
from mmdeploy_parity.explain.case import DetectorCase, Outputs
from mmdeploy_parity.explain.causes.detector import DetectorCause
from mmdeploy_parity.explain.causes.graph import CheckpointMismatch
from mmdeploy_parity.explain.detector import Explanation, Investigation
from mmdeploy_parity.explain.probes import probe_batch, probe_sizes
from mmdeploy_parity.registry import CAUSES
from mmdeploy_parity.results.explanation import Finding, LadderStep
from mmdeploy_parity.results.report import StageResult
from mmdeploy_parity.runners.onnx import OnnxEngine
from mmdeploy_parity.settings import Tolerance
from mmdeploy_parity.stages.detection_verdict import ONNX, REFERENCE, Measurement
from mmdeploy_parity.stages.rknn_causes import explain_rknn


def explain_stage(measurement: Measurement, result: StageResult) -> None:
    job, case = measurement.job, measurement.case
    reference, converted = measurement.outputs(REFERENCE), measurement.outputs(measurement.rung)
    # Probes are held to the fp32 rule that every box agrees. A share means nothing on two images.
    probed = measurement.model.precision == 'fp32'
    if probed and result.verdict == 'pass' and is_dynamic_shape(job.deployment.deploy_cfg):
        with _guarded(measurement, result, 'The probe of other sizes'):
            reference, converted = _probe_sizes(measurement, result, reference, converted)

    # A cause that only an experiment finds cannot be accepted without running it.
    awaited = [name for name in job.settings.accept if not issubclass(CAUSES.module_dict[name], DetectorCause)]
    result.unexplained = result.verdict == 'fail'
    if result.verdict == 'fail' and (job.settings.explain or awaited):
        with _guarded(measurement, result, 'The search for causes'):
            if measurement.onnx_case:
                _explain_backend(measurement, measurement.onnx_case, result)
            else:
                explanation = _investigate(measurement, case, reference, converted, result)
                _accept_discovered(measurement, result, explanation)
    if probed and _has_batch_axis(measurement):
        with _guarded(measurement, result, 'The probe of a batch'):
            _probe_batch(measurement, result, converted)
    if result.verdict == 'pass' and job.model.lacks_weights:
        _doubt_checkpoint(measurement, result)


def _doubt_checkpoint(measurement: Measurement, result: StageResult) -> None:
    """Agreeing with a reference whose own weights are partly untrained is no pass, unless the user says so."""
    cause, evidence = CheckpointMismatch(), str(measurement.job.model.mismatch)
    if cause.id not in measurement.job.settings.accept:
        result.causes.append(cause.finding('suspected', 'checkpoint', evidence=evidence))
        result.verdict, result.reason = (
            'inconclusive',
            f'The two agree here, but neither is the trained model. {evidence}',
        )
    elif all(finding.id != cause.id for finding in result.causes):
        result.causes.append(cause.finding('accepted', 'checkpoint', evidence=evidence))


@contextmanager
def _guarded(measurement: Measurement, result: StageResult, work: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        result.unexplained = result.verdict == 'fail' and (result.unexplained or not result.causes)
        result.notes.append(f'{work} stopped early: {measurement.job.run.explain_error(error)}')


def _probe_sizes(
    measurement: Measurement, result: StageResult, reference: Outputs, converted: Outputs
) -> tuple[Outputs, Outputs]:
    """Return the outputs to explain, which include the probe's if it fails."""
    found = probe_sizes(measurement.case, reference)
    if found:
        result.probes.append(found.probe)
    if not found or found.probe.verdict != 'fail':
        return reference, converted
    result.verdict = 'fail'
    result.reason = f'The test images agree, but all have one size, and {found.probe.name} do not. {found.probe.reason}'
    measurement.show_worst(result, found.reference, found.converted, list(found.reference))
    return {**reference, **found.reference}, {**converted, **found.converted}


def _has_batch_axis(measurement: Measurement) -> bool:
    engine, deployment = measurement.case.engine, measurement.job.deployment
    if isinstance(engine, OnnxEngine):
        return bool(engine.inputs[0].shape) and not isinstance(engine.inputs[0].shape[0], int)
    return is_dynamic_batch(deployment.deploy_cfg)


def _probe_batch(measurement: Measurement, result: StageResult, converted: Outputs) -> None:
    probe, finding = probe_batch(measurement.case, converted)
    result.probes.append(probe)
    if finding is None:
        return
    if finding.id in measurement.job.settings.accept:
        finding.status = 'accepted'
    elif result.verdict != 'fail':
        result.verdict, result.reason = 'fail', f'Single images agree, but a batch of two does not. {probe.reason}'
        result.unexplained = finding.status != 'proven'
    result.causes.append(finding)


def _investigate(
    measurement: Measurement, case: DetectorCase, reference: Outputs, converted: Outputs, result: StageResult
) -> Explanation:
    investigation = Investigation(case, reference, converted)
    explanation = investigation.explanation
    with _guarded(measurement, result, 'The search for causes'):
        investigation.run()
    mismatch = measurement.job.model.mismatch
    found = next((finding for finding in explanation.findings if finding.id == CheckpointMismatch.id), None)
    if mismatch and found:
        found.evidence += f' {mismatch}'
    elif mismatch and explanation.unexplained:
        explanation.findings.append(CheckpointMismatch().finding('suspected', 'checkpoint', evidence=mismatch))
    result.causes += explanation.findings
    result.ladder, result.layers = explanation.ladder, explanation.layers
    result.notes += explanation.notes
    result.unexplained = explanation.unexplained
    return explanation


def _accept_discovered(measurement: Measurement, result: StageResult, explanation: Explanation) -> None:
    """Let the reference take on the accepted causes that the investigation has proven."""
    accept = measurement.job.settings.accept
    for finding in explanation.findings:
        if finding.id in accept and finding.status == 'proven':
            finding.status = 'accepted'
    if explanation.reconciled and all(finding.status == 'accepted' for finding in explanation.findings):
        measurement.rejudge(result, *explanation.reconciled)
        measurement.store_reconciled(result, *explanation.reconciled)


def _explain_backend(measurement: Measurement, onnx_case: DetectorCase, result: StageResult) -> None:
    """Split a backend's gap at the ONNX model, and explain each part that is past the backend's tolerance."""
    case = measurement.case
    reference, onnx, converted = (measurement.outputs(rung) for rung in (REFERENCE, ONNX, measurement.rung))
    export_gap, backend_gap = case.gap(reference, onnx), case.gap(onnx, converted)
    backend_fails = judge(backend_gap, case.criteria)[0] == 'fail'
    export_fails = judge(export_gap, case.criteria)[0] == 'fail'
    result.unexplained = False
    if export_fails or not backend_fails:
        _explain_export(measurement, onnx_case, result)
    result.ladder.append(LadderStep(step=measurement.model.runtime, differs=backend_fails, gap=backend_gap))
    if backend_fails and measurement.model.simulator:
        explain_rknn(measurement, result, export_passes=not export_fails)
    elif backend_fails or not any(finding.status == 'proven' for finding in result.causes):
        result.unexplained = True


def _explain_export(measurement: Measurement, onnx_case: DetectorCase, result: StageResult) -> None:
    earlier = next((stage for stage in measurement.job.run.report.stages if stage.after == ONNX and stage.ladder), None)
    if earlier:
        inherited: list[Finding] = [finding for finding in earlier.causes if finding.status != 'accepted']
        result.causes += inherited
        result.ladder, result.unexplained = list(earlier.ladder), earlier.unexplained
        return
    exact = replace(onnx_case, criteria=replace(onnx_case.criteria, tolerance=Tolerance()))
    reference, onnx = measurement.outputs(REFERENCE), measurement.outputs(ONNX)
    if judge(exact.gap(reference, onnx), exact.criteria)[0] == 'fail':
        _investigate(measurement, exact, reference, onnx, result)
