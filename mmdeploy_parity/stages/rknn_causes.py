"""Explain the gap between a detector's ONNX model and its RKNN build, judged on detections."""

from __future__ import annotations

import math
from collections.abc import Sequence

from mmdeploy_parity.compare.matching import Criteria, compare_image
from mmdeploy_parity.compare.verdict import judge, summarise
from mmdeploy_parity.detections import Detections
from mmdeploy_parity.explain.rknn.case import Case, Judgement, RknnExplanation
from mmdeploy_parity.explain.rknn.contract import input_contract
from mmdeploy_parity.runners.host import DeployedDetector, MalformedOutputError
from mmdeploy_parity.runners.rknn.model import Arrays, RknnModel
from mmdeploy_parity.samples.images import ImageSample
from mmdeploy_parity.stages.base import ConvertedModel
from mmdeploy_parity.stages.job import Job
from mmdeploy_parity.stages.tensor_judge import seek_causes

# Each codebase's data preprocessor has its own name for swapping the channels.
_SWAP_FLAGS = ('_channel_conversion', 'channel_conversion', 'to_rgb')


def explain_rknn_stage(
    job: Job,
    model: ConvertedModel,
    detector: DeployedDetector,
    criteria: Criteria,
    samples: Sequence[ImageSample],
    *,
    rung: str = 'onnx2rknn',
    onnx_rung: str = 'torch2onnx',
) -> RknnExplanation:
    """Find the causes, in a worker of its own: the build that ships stays alive.

    Where an accepted cause is found, ``accepted_outputs`` holds the raw outputs to judge in place of the simulator's,
    and `decode` turns them into detections.

    Args:
        detector: The host side of ``model``.
        samples: Those of the verdict, for which the job holds the detections of both rungs.
    """
    if model.simulator is None:
        return RknnExplanation(notes=['No cause was sought, since that takes a live build in the simulator.'])
    expected = [job.outputs(onnx_rung)[sample.name] for sample in samples]
    shipped = _judge(expected, [job.outputs(rung)[sample.name] for sample in samples], criteria)
    if shipped.passes:
        return RknnExplanation(unexplained=False)

    def judge_outputs(outputs: Sequence[Arrays]) -> Judgement:
        return _judge(expected, [decode(detector, *pair) for pair in zip(samples, outputs)], criteria)

    built = RknnModel(model.simulator.build)
    normalising = detector if model.host_normalises else DeployedDetector(job.deployment, job.pipelines)
    inputs = [[normalising.feed(sample)] for sample in samples]
    fed = [[built.ports[0].feed(detector.feed(sample))] for sample in samples]
    modules = dict(job.model.module.named_modules()).keys()
    case = Case(built, model.simulator, inputs, fed, judge_outputs, takes_bgr(job), modules)
    explanation = seek_causes(job.run, job.settings, case)
    if any(finding.id.startswith('input_') for finding in explanation.findings):
        explanation.attachments += input_contract(built, inputs, takes_bgr=case.takes_bgr)
    return explanation


def decode(detector: DeployedDetector, sample: ImageSample, outputs: Arrays) -> Detections:
    """Post-process raw outputs on the host. Outputs that it cannot read give no detections."""
    try:
        return detector.run(sample, lambda _: list(outputs))
    except MalformedOutputError:
        return Detections()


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
