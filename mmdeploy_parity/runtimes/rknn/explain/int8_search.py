"""Find what keeps an int8 build from agreeing."""

from __future__ import annotations

from collections.abc import Sequence

from mmdeploy_parity.explain.causes.general import CalibrationChannelOrder
from mmdeploy_parity.runtimes.rknn.explain.calibration import VERY_FEW_SAMPLES, calibration_remedies
from mmdeploy_parity.runtimes.rknn.explain.case import Remedy
from mmdeploy_parity.runtimes.rknn.explain.experiments import BuildExperiments
from mmdeploy_parity.runtimes.rknn.explain.proof import matters
from mmdeploy_parity.runtimes.rknn.explain.quantisation import sensitive_layer_remedies, shared_scale_remedy
from mmdeploy_parity.runtimes.rknn.explain.trace import trace_layers

# A remedy that only seems called for is kept for the next step if it leaves no more of the gap than this.
_HELPS = 0.9


def int8_suspects(experiments: BuildExperiments) -> list[Remedy]:
    """Return the remedies that the data and the graph show a sign for. This takes no build."""
    return [*calibration_remedies(experiments.case), *filter(None, [shared_scale_remedy(experiments)])]


def enough_alone(experiments: BuildExperiments, base: Sequence[Remedy], suspects: Sequence[Remedy]) -> list[Remedy]:
    """Return the suspects of which each alone brings a pass. This takes a build for each."""

    def passes(remedy: Remedy) -> bool:
        return experiments.judge([*base, remedy]).passes

    # More calibration data also covers up other faults.
    enough = [remedy for remedy in suspects if not remedy.adds_calibration and passes(remedy)]
    has_few_samples = len(experiments.model.build.calibration) <= VERY_FEW_SAMPLES
    if enough and isinstance(enough[0].cause, CalibrationChannelOrder) and has_few_samples:
        enough += [remedy for remedy in suspects if remedy.adds_calibration and passes(remedy)]
    return enough


def search_int8(
    experiments: BuildExperiments, base: Sequence[Remedy], suspects: Sequence[Remedy]
) -> tuple[list[Remedy], list[Remedy]]:
    """Return the remedies that together come nearest to a pass, and those that would each do instead of them."""
    # More calibration data, or a layer in fp16, also covers up other faults. So these are tried last.
    specific = [remedy for remedy in suspects if not remedy.adds_calibration]
    more_data = [remedy for remedy in suspects if remedy.adds_calibration]

    def passes(remedies: Sequence[Remedy]) -> bool:
        return experiments.judge([*base, *remedies]).passes

    if enough := enough_alone(experiments, base, suspects):
        return enough[:1], enough[1:]
    if passes(specific):
        return specific, []
    chosen = specific
    for remedy in specific:
        others = [other for other in chosen if other is not remedy]
        if not experiments.judge([*base, *chosen]).gap < _HELPS * experiments.judge([*base, *others]).gap:
            chosen = others
    if passes([*chosen, *more_data]):
        return [*chosen, *more_data], []
    if experiments.judge([*base, *chosen, *more_data]).gap < _HELPS * experiments.judge([*base, *chosen]).gap:
        chosen = [*chosen, *more_data]
    # A sensitive layer can drown what the other remedies gain. Only the sign of wrong colours is often mere chance.
    likely = [remedy for remedy in suspects if remedy in chosen or (remedy.cause and remedy.cause.sign == 'strong')]
    experiments.progress.plan('the layers that int8 harms most')
    with experiments.attempt('The search for sensitive layers'):
        # Tensors whose fp16 did not help stay in int8: that build is quicker, and its trace serves the report too.
        idle = [remedy for remedy in likely if remedy.fp16_tensors and remedy not in chosen]
        traced = [remedy for remedy in (*base, *likely) if not (remedy.adds_calibration or remedy in idle)]
        growing = list(sensitive_layer_remedies(experiments, trace_layers(experiments, traced)))
        before = experiments.judge([*base, *likely])

        def helps(remedy: Remedy) -> bool:
            return matters(before, experiments.judge([*base, *likely, remedy]), by_chance=True)

        # If the most layers make no difference, fewer will not, and a build is slow.
        if not growing or not (passes([*likely, growing[0]]) or passes([*likely, growing[-1]]) or helps(growing[-1])):
            return chosen, []
        for remedy in growing:
            if passes([*likely, remedy]):
                return [*likely, remedy], []
        # Layers that carry most of the error are a cause, even if the rest is still too much.
        return [*likely, next(filter(helps, growing))], []
    return chosen, []
