"""The int8 error that is left when every specific cause has been ruled out."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from mmdeploy_parity.explain.causes.general import QuantDiffuseError
from mmdeploy_parity.explain.status import Contrast, tested_finding
from mmdeploy_parity.results.explanation import Finding
from mmdeploy_parity.runtimes.rknn.explain.calibration import VERY_FEW_SAMPLES
from mmdeploy_parity.runtimes.rknn.explain.case import BuildChange
from mmdeploy_parity.runtimes.rknn.explain.experiments import IN_FP16, BuildExperiments
from mmdeploy_parity.runtimes.rknn.explain.proof import fails_on_control

_WHERE = 'the whole network'


def in_fp16(changes: Sequence[BuildChange]) -> list[BuildChange]:
    """Return the changes that still mean something without quantisation, and the one that switches it off."""
    return [*(change for change in changes if change.family not in ('calibration', 'quantisation')), IN_FP16]


def diffuse_error(
    experiments: BuildExperiments, proven: Sequence[BuildChange], tried: Sequence[BuildChange], accept: Collection[str]
) -> Finding | None:
    """Return the finding, if the model that fails with its proven causes undone agrees in fp16.

    Args:
        tried: The changes that came nearest to a pass, the unproven ones too.
    """
    int8, fp16 = experiments.judge(proven), experiments.judge(in_fp16(proven))
    if not (int8.fails and fp16.passes):
        return None
    rivals = _rivals(experiments, tried)
    evidence = 'The same model agrees in fp16.'
    if not rivals:
        evidence += ' No fault of the call or of the calibration data closes the gap, and nor do a few layers in fp16.'
    contrast = Contrast(IN_FP16.method, int8, fp16)
    finding = tested_finding(QuantDiffuseError(), _WHERE, contrast, evidence=evidence, rivals=rivals, accept=accept)
    finding.loss = None if rivals else contrast.loss
    return finding


def has_untestable_calibration(experiments: BuildExperiments) -> bool:
    """Tell whether there is very little calibration data, and no second sample with which to test more."""
    return len(experiments.case.inputs) == 1 and len(experiments.model.build.calibration) <= VERY_FEW_SAMPLES


def _rivals(experiments: BuildExperiments, tried: Sequence[BuildChange]) -> list[str]:
    """Name the specific causes that may yet be behind the gap."""
    if has_untestable_calibration(experiments):
        return ['too little calibration data']
    if not experiments.judge(tried).fails:
        return ['a cause whose repair makes int8 agree too, though its effect was not clear']
    if experiments.refuses_fp16 and not fails_on_control(experiments, tried):
        return ['the chip, since the fp16 build is for another, on which int8 agrees too']
    return [] if experiments.all_ran else ['a specific cause whose experiment could not be run']
