"""Find what keeps an int8 build from agreeing."""

from __future__ import annotations

from collections.abc import Sequence

from mmdeploy_parity.explain.causes.general import CalibrationChannelOrder
from mmdeploy_parity.runtimes.rknn.explain.calibration import VERY_FEW_SAMPLES, calibration_changes
from mmdeploy_parity.runtimes.rknn.explain.case import BuildChange
from mmdeploy_parity.runtimes.rknn.explain.experiments import BuildExperiments
from mmdeploy_parity.runtimes.rknn.explain.proof import matters, without
from mmdeploy_parity.runtimes.rknn.explain.quantisation import shared_scale_change
from mmdeploy_parity.runtimes.rknn.explain.sensitive import ranked_changes, traced_changes
from mmdeploy_parity.runtimes.rknn.int8.layers import Layers

# A change that only seems called for is kept for the next step if it leaves no more of the gap than this.
_HELPS = 0.9


def int8_suspects(experiments: BuildExperiments) -> list[BuildChange]:
    """Return the changes that the data and the graph show a sign for. This takes no build."""
    return [*calibration_changes(experiments.case), *filter(None, [shared_scale_change(experiments)])]


def enough_alone(
    experiments: BuildExperiments, base: Sequence[BuildChange], suspects: Sequence[BuildChange]
) -> list[BuildChange]:
    """Return the suspects of which each alone brings a pass. This takes a build for each."""

    def passes(change: BuildChange) -> bool:
        return experiments.judge([*base, change]).passes

    # More calibration data also covers up other faults.
    enough = [change for change in suspects if not change.adds_calibration and passes(change)]
    has_few_samples = len(experiments.model.build.calibration) <= VERY_FEW_SAMPLES
    if enough and isinstance(enough[0].cause, CalibrationChannelOrder) and has_few_samples:
        enough += [change for change in suspects if change.adds_calibration and passes(change)]
    return enough


def search_int8(
    experiments: BuildExperiments, base: Sequence[BuildChange], suspects: Sequence[BuildChange]
) -> tuple[list[BuildChange], list[BuildChange]]:
    """Return the changes that together come nearest to a pass, and those that would each do instead of them."""
    # More calibration data, or a layer in fp16, also covers up other faults. So these are tried last.
    specific = [change for change in suspects if not change.adds_calibration]
    more_data = [change for change in suspects if change.adds_calibration]

    def passes(changes: Sequence[BuildChange]) -> bool:
        return experiments.judge([*base, *changes]).passes

    if enough := enough_alone(experiments, base, suspects):
        return enough[:1], enough[1:]
    if passes(specific):
        return specific, []
    chosen = _those_that_help(experiments, base, specific)
    if passes([*chosen, *more_data]):
        return [*chosen, *more_data], []
    if _helps(experiments, [*base, *chosen, *more_data], [*base, *chosen]):
        chosen = [*chosen, *more_data]
    # A sensitive layer can drown what the other changes gain. Only the sign of wrong colours is often mere chance.
    likely = [change for change in suspects if change in chosen or (change.cause and change.cause.sign == 'strong')]
    experiments.progress.plan('the layers that int8 harms most')
    with experiments.attempt('The search for sensitive layers'):
        if layers := _sensitive_layers(experiments, base, likely, chosen):
            return [*likely, layers], []
    return chosen, []


def _helps(experiments: BuildExperiments, more: Sequence[BuildChange], fewer: Sequence[BuildChange]) -> bool:
    """Whether the build with more changes has a clearly smaller gap."""
    return experiments.judge(more).gap < _HELPS * experiments.judge(fewer).gap


def _those_that_help(
    experiments: BuildExperiments, base: Sequence[BuildChange], changes: list[BuildChange]
) -> list[BuildChange]:
    """Drop, one at a time, each change without which the gap is much the same."""
    chosen = changes
    for change in changes:
        others = without(chosen, change)
        if not _helps(experiments, [*base, *chosen], [*base, *others]):
            chosen = others
    return chosen


def _sensitive_layers(
    experiments: BuildExperiments,
    base: Sequence[BuildChange],
    likely: Sequence[BuildChange],
    chosen: Sequence[BuildChange],
) -> BuildChange | None:
    """Return the change for the layers that carry most of the error, even if the rest is still too much."""
    # Tensors whose fp16 did not help stay in int8: that build is quicker, and its trace serves the report too.
    idle = [change for change in likely if change.fp16_tensors and change not in chosen]
    ranked_with = [change for change in (*base, *likely) if not (change.adds_calibration or change in idle)]
    layers = Layers(experiments.graph)
    growing = ranked_changes(experiments, layers, ranked_with)
    found = _first_that_helps(experiments, [*base, *likely], growing)
    if found:
        return found
    # The ranking leaves out the tail. One build tells whether a trace, which is far slower, could find anything there.
    tail = BuildChange(
        None, '', '', 'Kept the layers after the heads in fp16.', fp16_tensors=layers.tensors_of(layers.tail)
    )
    if growing and not (tail.fp16_tensors and _first_that_helps(experiments, [*base, *likely], [tail])):
        return None
    return _first_that_helps(experiments, [*base, *likely], traced_changes(experiments, layers, ranked_with))


def _first_that_helps(
    experiments: BuildExperiments, base: Sequence[BuildChange], growing: Sequence[BuildChange]
) -> BuildChange | None:
    """Prefer a change that brings a pass."""
    helping = []
    for change in growing:
        judgement = experiments.judge([*base, change])
        if judgement.passes:
            return change
        if matters(experiments.judge(base), judgement, by_chance=True):
            helping.append(change)
    return helping[0] if helping else None
