"""Turn remedies into findings: a cause is proven when the gap comes back without its remedy."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from mmdeploy_parity.compare.comparator import Judgement
from mmdeploy_parity.explain.status import BEYOND_ROUNDING, Contrast, decide_status
from mmdeploy_parity.results.explanation import Finding
from mmdeploy_parity.runtimes.rknn.explain.case import BuildChange
from mmdeploy_parity.runtimes.rknn.explain.experiments import NOT_RUN, ON_CONTROL_CHIP, BuildExperiments
from mmdeploy_parity.store.spool import Mapped


def without(remedies: Sequence[BuildChange], remedy: BuildChange) -> list[BuildChange]:
    return [other for other in remedies if other is not remedy]


def needed(experiments: BuildExperiments, remedies: Sequence[BuildChange]) -> list[BuildChange]:
    """Drop each change to the build that the result is as good without. Faults of the feed are facts, and stay."""
    kept = list(remedies)
    for remedy in reversed(remedies):
        if not remedy.changes_feed:
            whole, partial = experiments.judge(kept), experiments.judge(without(kept, remedy))
            if partial.passes and (whole.passes or whole is NOT_RUN):
                kept = without(kept, remedy)
    return kept


def contrast_for(
    experiments: BuildExperiments, remedies: Sequence[BuildChange], remedy: BuildChange
) -> Contrast | None:
    """Return the two runs between which ``remedy`` alone is changed. None if they cannot be trusted."""
    if remedy.feed:  # Feeding the right arrays outright would undo its fault all the same.
        remedies = [other for other in remedies if not other.replaces_feed]
    others = without(remedies, remedy)
    margin = BEYOND_ROUNDING if experiments.model.build.quantises else 1
    contrast = Contrast(remedy.method, experiments.judge(others), experiments.judge(remedies), margin)
    if contrast.shows_effect:
        is_on_other_chip = remedy.fp16_tensors and experiments.refuses_fp16
        return None if is_on_other_chip and not fails_on_control(experiments, others) else contrast
    if not remedy.changes_feed:
        return None
    # An open fault of the build can drown one of the feed. ONNX Runtime has none.
    feeds = [other for other in remedies if other.changes_feed]
    method = f'{remedy.method} Both runs were in ONNX Runtime.'
    return Contrast(method, _in_onnx(experiments, without(feeds, remedy)), _in_onnx(experiments, feeds))


def remedy_finding(
    remedy: BuildChange, contrast: Contrast | None, accept: Collection[str], rivals: Sequence[str] = ()
) -> Finding:
    """Return the finding of a remedy's cause. Its loss is what the remedy alone wins back."""
    status = decide_status(remedy.id or '', contrast, rivals=rivals, accept=accept)
    if contrast is None or not contrast.shows_effect:
        finding = remedy.finding(status, 'Undoing it alone made no clear difference to the outputs.')
    else:
        doubt = f'The same could come of {" or ".join(rivals)}.' if rivals else ''
        finding = remedy.finding(status, doubt, contrast.record())
        finding.loss = contrast.loss
    finding.in_program = remedy.changes_feed and not remedy.corrects_settings
    return finding


def matters(partial: Judgement, whole: Judgement, *, by_chance: bool) -> bool:
    return Contrast('', partial, whole, BEYOND_ROUNDING if by_chance else 1).shows_effect


def fails_on_control(experiments: BuildExperiments, remedies: Sequence[BuildChange]) -> bool:
    judgement = experiments.judge([*remedies, ON_CONTROL_CHIP])
    return judgement is not NOT_RUN and not judgement.passes


def _in_onnx(experiments: BuildExperiments, remedies: Sequence[BuildChange]) -> Judgement:
    model = experiments.model_with(remedies)
    return experiments.case.judge(Mapped(lambda fed: experiments.onnx(model.seen(fed)), experiments.fed(remedies)))
