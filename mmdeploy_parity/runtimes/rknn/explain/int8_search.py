"""Find what keeps an int8 build from agreeing."""

from __future__ import annotations

from collections.abc import Sequence

from mmdeploy_parity.explain.causes.general import CalibrationChannelOrder
from mmdeploy_parity.runtimes.rknn.explain.calibration import VERY_FEW_SAMPLES, calibration_remedies
from mmdeploy_parity.runtimes.rknn.explain.case import BuildChange
from mmdeploy_parity.runtimes.rknn.explain.experiments import BuildExperiments
from mmdeploy_parity.runtimes.rknn.explain.proof import matters
from mmdeploy_parity.runtimes.rknn.explain.quantisation import shared_scale_remedy
from mmdeploy_parity.runtimes.rknn.explain.sensitive import ranked_remedies, traced_remedies
from mmdeploy_parity.runtimes.rknn.int8.layers import Layers

# A remedy that only seems called for is kept for the next step if it leaves no more of the gap than this.
_HELPS = 0.9


def int8_suspects(experiments: BuildExperiments) -> list[BuildChange]:
    """Return the remedies that the data and the graph show a sign for. This takes no build."""
    return [*calibration_remedies(experiments.case), *filter(None, [shared_scale_remedy(experiments)])]


def enough_alone(
    experiments: BuildExperiments, base: Sequence[BuildChange], suspects: Sequence[BuildChange]
) -> list[BuildChange]:
    """Return the suspects of which each alone brings a pass. This takes a build for each."""

    def passes(remedy: BuildChange) -> bool:
        return experiments.judge([*base, remedy]).passes

    # More calibration data also covers up other faults.
    enough = [remedy for remedy in suspects if not remedy.adds_calibration and passes(remedy)]
    has_few_samples = len(experiments.model.build.calibration) <= VERY_FEW_SAMPLES
    if enough and isinstance(enough[0].cause, CalibrationChannelOrder) and has_few_samples:
        enough += [remedy for remedy in suspects if remedy.adds_calibration and passes(remedy)]
    return enough


def search_int8(
    experiments: BuildExperiments, base: Sequence[BuildChange], suspects: Sequence[BuildChange]
) -> tuple[list[BuildChange], list[BuildChange]]:
    """Return the remedies that together come nearest to a pass, and those that would each do instead of them."""
    # More calibration data, or a layer in fp16, also covers up other faults. So these are tried last.
    specific = [remedy for remedy in suspects if not remedy.adds_calibration]
    more_data = [remedy for remedy in suspects if remedy.adds_calibration]

    def passes(remedies: Sequence[BuildChange]) -> bool:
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
        if layers := _sensitive_layers(experiments, base, likely, chosen):
            return [*likely, layers], []
    return chosen, []


def _sensitive_layers(
    experiments: BuildExperiments,
    base: Sequence[BuildChange],
    likely: Sequence[BuildChange],
    chosen: Sequence[BuildChange],
) -> BuildChange | None:
    """Return the remedy for the layers that carry most of the error, even if the rest is still too much."""
    # Tensors whose fp16 did not help stay in int8: that build is quicker, and its trace serves the report too.
    idle = [remedy for remedy in likely if remedy.fp16_tensors and remedy not in chosen]
    ranked_with = [remedy for remedy in (*base, *likely) if not (remedy.adds_calibration or remedy in idle)]
    layers = Layers(experiments.graph)
    growing = ranked_remedies(experiments, layers, ranked_with)
    found = _first_that_helps(experiments, [*base, *likely], growing)
    if found:
        return found
    # The ranking leaves out the tail. One build tells whether a trace, which is far slower, could find anything there.
    tail = BuildChange(
        None, '', '', 'Kept the layers after the heads in fp16.', fp16_tensors=layers.tensors_of(layers.tail)
    )
    if growing and not (tail.fp16_tensors and _first_that_helps(experiments, [*base, *likely], [tail])):
        return None
    return _first_that_helps(experiments, [*base, *likely], traced_remedies(experiments, layers, ranked_with))


def _first_that_helps(
    experiments: BuildExperiments, base: Sequence[BuildChange], growing: Sequence[BuildChange]
) -> BuildChange | None:
    """Prefer a remedy that brings a pass."""
    helping = []
    for remedy in growing:
        judgement = experiments.judge([*base, remedy])
        if judgement.passes:
            return remedy
        if matters(experiments.judge(base), judgement, by_chance=True):
            helping.append(remedy)
    return helping[0] if helping else None
