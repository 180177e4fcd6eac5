"""Explain the gap between a detector's ONNX model and its RKNN build, judged on detections."""

from __future__ import annotations

import math
from collections.abc import Sequence

from mmdeploy_parity.compare.detections import judge, summarise
from mmdeploy_parity.compare.matching import Criteria, compare_image
from mmdeploy_parity.detections import Detections
from mmdeploy_parity.errors import RunnerError
from mmdeploy_parity.explain.causes.general import RKNN_CAUSES
from mmdeploy_parity.results.report import StageResult
from mmdeploy_parity.runtimes.rknn.explain.case import BuildCase, Judgement
from mmdeploy_parity.runtimes.rknn.explain.contract import input_contract
from mmdeploy_parity.runtimes.rknn.toolkit.model import Arrays, RknnModel
from mmdeploy_parity.samples.datasets import seeded_subset
from mmdeploy_parity.samples.images import ImageSample
from mmdeploy_parity.stages.detection_verdict import ONNX, REFERENCE, Measurement
from mmdeploy_parity.stages.job import Job
from mmdeploy_parity.stages.tensor_judge import seek_causes

# Each codebase's data preprocessor has its own name for swapping the channels.
_SWAP_FLAGS = ('_channel_conversion', 'channel_conversion', 'to_rgb')
_SAMPLES_TO_SEARCH = 64


def explain_rknn(measurement: Measurement, result: StageResult, *, export_passes: bool) -> None:
    """Find the causes, in a worker of its own: the build that ships stays alive."""
    job, case = measurement.job, measurement.case
    export_unexplained, result.unexplained = result.unexplained, True  # It stays so if the search breaks off.
    samples = _samples_to_search(measurement)
    built = rknn_case(measurement, samples)
    found = seek_causes(job.run, job.settings, built)
    result.causes += found.findings
    result.layers = found.layers
    result.attachments += found.attachments
    if any(finding.id.startswith('input_') for finding in found.findings):
        result.attachments += input_contract(built.model, built.inputs, takes_bgr=built.takes_bgr)
    result.unexplained = export_unexplained or found.unexplained
    if found.accepted_outputs and export_passes and all(finding.status == 'accepted' for finding in found.findings):
        undone = {sample: case.decode(sample, outputs) for sample, outputs in zip(samples, found.accepted_outputs)}
        measurement.rejudge(result, measurement.outputs(REFERENCE), undone)
        measurement.store_reconciled(result, measurement.outputs(REFERENCE), undone)
    result.notes += found.notes
    if len(samples) < len(measurement.samples):
        result.notes.append(f'The experiments in the simulator were run on {len(samples)} of the images.')


def _samples_to_search(measurement: Measurement) -> list[ImageSample]:
    """Return a random part that still fails. The worst images would make any other build look better by chance."""
    samples, case = measurement.samples, measurement.case
    # The verdict comes from a run without the accepted cause, so that run must cover every image.
    if any(cause.id in measurement.job.settings.accept for cause in RKNN_CAUSES):
        return samples
    onnx, converted, count = measurement.outputs(ONNX), measurement.outputs(measurement.rung), _SAMPLES_TO_SEARCH
    while count < len(samples):
        chosen = seeded_subset(samples, count)
        gap = case.gap(onnx, converted, chosen)
        if judge(gap, case.criteria)[0] == 'fail' and (count >= 4 * _SAMPLES_TO_SEARCH or not gap.too_close_to_call):
            return chosen
        count *= 2
    return samples


def rknn_case(measurement: Measurement, samples: Sequence[ImageSample]) -> BuildCase:
    """Return the simulator's build against its ONNX model on these samples, judged on detections."""
    job, case, model, onnx_case = measurement.job, measurement.case, measurement.model, measurement.onnx_case
    if model.simulator is None or onnx_case is None:
        raise RunnerError('An RKNN build can be examined only beside an ONNX model that runs.')
    known = job.outputs(ONNX)
    expected = [
        known[one.name] if one.name in known else onnx_case.detector.run(one, onnx_case.engine) for one in samples
    ]

    def judge_outputs(outputs: Sequence[Arrays]) -> Judgement:
        return _judge(expected, list(map(case.decode, samples, outputs)), case.criteria)

    built = RknnModel(model.simulator.build)
    inputs = [[onnx_case.detector.feed(sample)] for sample in samples]
    fed = [[built.ports[0].feed(case.detector.feed(sample))] for sample in samples]
    modules = dict(job.model.module.named_modules()).keys()
    return BuildCase(built, model.simulator, inputs, fed, judge_outputs, takes_bgr(job), modules)


def takes_bgr(job: Job) -> bool | None:
    """Tell the model's colour order from its data preprocessor. mmcv reads images as BGR."""
    swaps = [getattr(getattr(job.model.module, 'data_preprocessor', None), name, None) for name in _SWAP_FLAGS]
    loads_rgb = "'rgb'" in repr(job.deployment.model_cfg.get('test_pipeline')).lower()
    return None if loads_rgb or all(flag is None for flag in swaps) else not any(swaps)


def _judge(expected: Sequence[Detections], found: Sequence[Detections], criteria: Criteria) -> Judgement:
    summary = summarise((compare_image(*pair, criteria) for pair in zip(expected, found)), criteria)
    # Half a box, so that two runs without a fault have a ratio.
    gap = (summary.disagreeing + 0.5) / max(summary.matched + summary.disagreeing, 1)
    return Judgement(judge(summary, criteria)[0] != 'fail', summary, math.inf if summary.non_finite_samples else gap)
