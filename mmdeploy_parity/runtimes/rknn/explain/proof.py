"""Turn changes into findings: a cause is proven when the gap comes back without its change."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from mmdeploy_parity.compare.comparator import Judgement
from mmdeploy_parity.explain.status import BEYOND_ROUNDING, Contrast, decide_status
from mmdeploy_parity.results.explanation import Finding
from mmdeploy_parity.runtimes.rknn.explain.case import BuildChange
from mmdeploy_parity.runtimes.rknn.explain.experiments import NOT_RUN, ON_CONTROL_CHIP, BuildExperiments
from mmdeploy_parity.store.spool import Mapped


def without(changes: Sequence[BuildChange], change: BuildChange) -> list[BuildChange]:
    return [other for other in changes if other is not change]


def needed(experiments: BuildExperiments, changes: Sequence[BuildChange]) -> list[BuildChange]:
    """Drop each change to the build that the result is as good without. Faults of the feed are facts, and stay."""
    kept = list(changes)
    for change in reversed(changes):
        if not change.changes_feed:
            whole, partial = experiments.judge(kept), experiments.judge(without(kept, change))
            if partial.passes and (whole.passes or whole is NOT_RUN):
                kept = without(kept, change)
    return kept


def contrast_for(experiments: BuildExperiments, changes: Sequence[BuildChange], change: BuildChange) -> Contrast | None:
    """Return the two runs between which ``change`` alone is changed. None if they cannot be trusted."""
    if change.feed:  # Feeding the right arrays outright would undo its fault all the same.
        changes = [other for other in changes if not other.replaces_feed]
    others = without(changes, change)
    margin = BEYOND_ROUNDING if experiments.model.build.quantises else 1
    contrast = Contrast(change.method, experiments.judge(others), experiments.judge(changes), margin)
    if contrast.shows_effect:
        is_on_other_chip = change.fp16_tensors and experiments.refuses_fp16
        return None if is_on_other_chip and not fails_on_control(experiments, others) else contrast
    if not change.changes_feed:
        return None
    # An open fault of the build can drown one of the feed. ONNX Runtime has none.
    feeds = [other for other in changes if other.changes_feed]
    method = f'{change.method} Both runs were in ONNX Runtime.'
    return Contrast(method, _in_onnx(experiments, without(feeds, change)), _in_onnx(experiments, feeds))


def change_finding(
    change: BuildChange, contrast: Contrast | None, accept: Collection[str], rivals: Sequence[str] = ()
) -> Finding:
    """Return the finding of a change's cause. Its loss is what the change alone wins back."""
    status = decide_status(change.id or '', contrast, rivals=rivals, accept=accept)
    if contrast is None or not contrast.shows_effect:
        finding = change.finding(status, 'Undoing it alone made no clear difference to the outputs.')
    else:
        doubt = f'The same could come of {" or ".join(rivals)}.' if rivals else ''
        finding = change.finding(status, doubt, contrast.record())
        finding.loss = contrast.loss
    finding.in_program = change.changes_feed and not change.corrects_settings
    return finding


def matters(partial: Judgement, whole: Judgement, *, by_chance: bool) -> bool:
    return Contrast('', partial, whole, BEYOND_ROUNDING if by_chance else 1).shows_effect


def fails_on_control(experiments: BuildExperiments, changes: Sequence[BuildChange]) -> bool:
    judgement = experiments.judge([*changes, ON_CONTROL_CHIP])
    return judgement is not NOT_RUN and not judgement.passes


def _in_onnx(experiments: BuildExperiments, changes: Sequence[BuildChange]) -> Judgement:
    model = experiments.model_with(changes)
    return experiments.case.judge(Mapped(lambda fed: experiments.onnx(model.seen(fed)), experiments.fed(changes)))
