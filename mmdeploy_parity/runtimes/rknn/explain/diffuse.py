"""The int8 error that is left when every specific cause has been ruled out."""

from __future__ import annotations

from collections.abc import Sequence

from mmdeploy_parity.explain.causes.general import QuantDiffuseError
from mmdeploy_parity.results.explanation import Experiment, Finding
from mmdeploy_parity.runtimes.rknn.explain.calibration import VERY_FEW_SAMPLES
from mmdeploy_parity.runtimes.rknn.explain.case import Remedy
from mmdeploy_parity.runtimes.rknn.explain.experiments import IN_FP16, BuildExperiments
from mmdeploy_parity.runtimes.rknn.explain.proof import fails_on_control

_WHERE = 'the whole network'


def in_fp16(remedies: Sequence[Remedy]) -> list[Remedy]:
    """Return the remedies that still mean something without quantisation, and the one that switches it off."""
    return [*(remedy for remedy in remedies if remedy.family not in ('calibration', 'quantisation')), IN_FP16]


def diffuse_error(experiments: BuildExperiments, proven: Sequence[Remedy], tried: Sequence[Remedy]) -> Finding | None:
    """Return the finding, if the model that fails with its proven causes undone agrees in fp16.

    Args:
        tried: The remedies that came nearest to a pass, the unproven ones too.
    """
    int8, fp16 = experiments.judge(proven), experiments.judge(in_fp16(proven))
    if not (int8.fails and fp16.passes):
        return None
    cause = QuantDiffuseError()
    if doubt := _doubt(experiments, tried):
        return cause.finding('suspected', _WHERE, evidence=f'The same model agrees in fp16, but {doubt}.')
    evidence = (
        'The same model agrees in fp16. No fault of the call or of the calibration data closes the gap, and nor does '
        f'keeping the most harmful layers in fp16. {cause.advice}'
    )
    experiment = Experiment(method=IN_FP16.method, gap_with=int8.summary, gap_without=fp16.summary)
    return cause.finding('proven', _WHERE, evidence=evidence, experiment=experiment)


def has_untestable_calibration(experiments: BuildExperiments) -> bool:
    """Tell whether there is very little calibration data, and no second sample with which to test more."""
    return len(experiments.case.inputs) == 1 and len(experiments.model.build.calibration) <= VERY_FEW_SAMPLES


def _doubt(experiments: BuildExperiments, tried: Sequence[Remedy]) -> str | None:
    """Say why a specific cause may yet be behind the gap."""
    if has_untestable_calibration(experiments):
        return 'too little calibration data is not ruled out'
    if not experiments.judge(tried).fails:
        return 'a change of which no clear effect could be shown makes it agree in int8 too'
    if experiments.refuses_fp16 and not fails_on_control(experiments, tried):
        return 'on another chip, for which int8 agrees too'
    return None if experiments.all_ran else 'not every experiment for a specific cause could be run'
