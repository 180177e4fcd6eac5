"""Turn remedies into findings: a cause is proven when the gap comes back without its remedy."""

from __future__ import annotations

from collections.abc import Sequence

from mmdeploy_parity.compare.comparator import Judgement
from mmdeploy_parity.results.explanation import Experiment
from mmdeploy_parity.runtimes.rknn.explain.case import Remedy
from mmdeploy_parity.runtimes.rknn.explain.experiments import NOT_RUN, ON_CONTROL_CHIP, BuildExperiments
from mmdeploy_parity.store.spool import Mapped

# Where the verdict stays the same, only a gap this many times larger shows that a cause is at work.
_CLEAR = 3.0
# Any change to an int8 build shuffles its rounding, which can tip a verdict that is close.
_BEYOND_CHANCE = 1.25


def without(remedies: Sequence[Remedy], remedy: Remedy) -> list[Remedy]:
    return [other for other in remedies if other is not remedy]


def needed(experiments: BuildExperiments, remedies: Sequence[Remedy]) -> list[Remedy]:
    """Drop each change to the build that the result is as good without. Faults of the feed are facts, and stay."""
    kept = list(remedies)
    for remedy in reversed(remedies):
        if not remedy.changes_feed:
            whole, partial = experiments.judge(kept), experiments.judge(without(kept, remedy))
            if partial.passes and (whole.passes or whole is NOT_RUN):
                kept = without(kept, remedy)
    return kept


def prove(experiments: BuildExperiments, remedies: Sequence[Remedy], remedy: Remedy) -> Experiment | None:
    """Return the experiment in which ``remedy`` alone makes the difference, if it does."""
    if remedy.feed:  # Feeding the right arrays outright would undo its fault all the same.
        remedies = [other for other in remedies if not other.replaces_feed]
    partial, whole = experiments.judge(without(remedies, remedy)), experiments.judge(remedies)
    if matters(partial, whole, by_chance=experiments.model.build.quantises):
        if (
            remedy.fp16_tensors
            and experiments.refuses_fp16
            and not fails_on_control(experiments, without(remedies, remedy))
        ):
            return None
        return Experiment(method=remedy.method, gap_with=partial.summary, gap_without=whole.summary)
    if remedy.changes_feed:
        # An open fault of the build can drown one of the feed. ONNX Runtime has none.
        feeds = [other for other in remedies if other.changes_feed]
        partial, whole = (_in_onnx(experiments, chosen) for chosen in (without(feeds, remedy), feeds))
        if not partial.passes and matters(partial, whole, by_chance=False):
            method = f'{remedy.method} Both runs were in ONNX Runtime.'
            return Experiment(method=method, gap_with=partial.summary, gap_without=whole.summary)
    return None


def matters(partial: Judgement, whole: Judgement, *, by_chance: bool) -> bool:
    if whole.passes and not partial.passes:
        return partial.gap > (_BEYOND_CHANCE if by_chance else 1) * whole.gap
    return partial.gap > _CLEAR * whole.gap


def fails_on_control(experiments: BuildExperiments, remedies: Sequence[Remedy]) -> bool:
    judgement = experiments.judge([*remedies, ON_CONTROL_CHIP])
    return judgement is not NOT_RUN and not judgement.passes


def _in_onnx(experiments: BuildExperiments, remedies: Sequence[Remedy]) -> Judgement:
    model = experiments.model_with(remedies)
    return experiments.case.judge(Mapped(lambda fed: experiments.onnx(model.seen(fed)), experiments.fed(remedies)))
