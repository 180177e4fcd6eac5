"""The one place where a stage gets its verdict, in a live run and under ``judge``."""

from __future__ import annotations

from collections.abc import Sequence

from mmdeploy_parity.compare.comparator import Judgement
from mmdeploy_parity.compare.weighing import TENTH
from mmdeploy_parity.explain.explanation import Explanation
from mmdeploy_parity.report.text import percent
from mmdeploy_parity.report.wording import describe_accepted_loss, summary_notes
from mmdeploy_parity.results.base import Verdict, worst_verdict
from mmdeploy_parity.results.explanation import Finding
from mmdeploy_parity.results.report import Limit, StageResult
from mmdeploy_parity.settings import Tolerance

NOTHING_COMPARED = 'Anything: no outputs were compared.'

# With fewer images, or a model that finds next to nothing in them, mAP is noise.
_IMAGES_FOR_MAP, _LEAST_MAP = 30, 0.05
_METRIC_NAMES = {'bbox': 'box', 'segm': 'mask'}
_BEYOND_THE_ACCEPTED: dict[Verdict, str] = {
    'pass': 'Nothing else differs.',
    'fail': 'More differs than what is accepted.',
    'inconclusive': 'Whether anything else differs is undecided.',
}


def conclude(
    stage: StageResult,
    judgement: Judgement,
    limits: Sequence[Limit] = (),
    explanation: Explanation | None = None,
    *,
    failure: Limit | None = None,
    awaited: Sequence[str] = (),
) -> StageResult:
    """Return a copy of ``stage`` with its verdict, which is the worst that anything known about it allows.

    Args:
        stage: The facts: what ran, under which criteria, its mAP, and what the file that ships loses.
        limits: What holds the verdict down whatever the tolerance, such as a failed probe.
        explanation: By default nothing is known about a gap.
        failure: Says that the model gave no result on some samples. It is the reason before all others.
        awaited: The accepted causes that only an experiment can find, while the search for them has not finished.
    """
    explanation = explanation or Explanation(unexplained=judgement.fails or failure is not None)
    on_labels = _judge_by_labels(stage, explanation)
    on_outputs = _judge_by_outputs(judgement, on_labels, awaited)
    failures = [failure] if failure else []
    others = [*limits, *_map_gate(stage), *on_labels, *_own_metric_gate(stage, explanation)]

    result = stage.model_copy(deep=True)
    result.causes = [finding.model_copy() for finding in explanation.findings]
    result.accepted_loss = result.loss if result.causes_with('accepted') else None
    result.remainder = '' if result.accepted_loss is None else on_outputs.reason
    # More samples would not lift a limit, so a limit is the better reason.
    ordered = [*others, on_outputs] if judgement.lacks_only_samples else [on_outputs, *others]
    deciding = _worst([*failures, *ordered])
    has_proof = bool(result.causes_with('proven'))
    result.unexplained = deciding.verdict == 'fail' and (explanation.unexplained or not has_proof)
    if result.accepted_loss is not None:
        deciding = _with_accepted_loss(result, deciding, is_on_outputs=deciding is on_outputs)
    result.verdict = deciding.verdict
    result.reason = f'{deciding.reason} {stage.scope}'.rstrip()
    result.leans_to_fail = result.verdict == 'inconclusive' and (judgement.leans_to_fail or judgement.is_undecided)
    result.causes = _by_loss(result, is_explained=not explanation.unexplained)
    result.summary = judgement.summary
    result.limits = [*failures, *limits]
    result.ladder = [step.model_copy(deep=True) for step in explanation.ladder]
    result.layers = list(explanation.layers)
    result.attachments = [*stage.attachments, *explanation.attachments]
    result.asks_for_task = judgement.asks_for_task and deciding is on_outputs
    result.summary_notes = summary_notes(result)
    result.notes = [*stage.notes, *result.summary_notes, *explanation.notes]
    return result


def _judge_by_outputs(judgement: Judgement, on_labels: Sequence[Limit], awaited: Sequence[str]) -> Limit:
    """Return the verdict on the outputs. mAP can stand in for more samples, and an awaited cause defers a failure."""
    if judgement.lacks_only_samples and {limit.verdict for limit in on_labels} == {'pass'}:
        return on_labels[0]
    if awaited and judgement.fails:
        open_question = f'Whether the accepted {", ".join(awaited)} accounts for that has not been established.'
        return Limit(verdict='inconclusive', reason=f'{judgement.reason} {open_question}')
    return Limit(verdict=judgement.verdict, reason=judgement.reason)


def _worst(limits: Sequence[Limit]) -> Limit:
    verdict = worst_verdict(limit.verdict for limit in limits)
    return next(limit for limit in limits if limit.verdict == verdict)


def _with_accepted_loss(stage: StageResult, deciding: Limit, *, is_on_outputs: bool) -> Limit:
    """Accepting excuses a difference and never a broken model, and the reason is about the file that ships."""
    cost = describe_accepted_loss(stage)
    if stage.loses_too_much:
        allowed = (stage.tolerance or Tolerance()).max_accepted_loss
        return Limit(verdict='fail', reason=f'{cost} The limit, max_accepted_loss, is {percent(allowed)}.')
    rest = _BEYOND_THE_ACCEPTED[deciding.verdict] if is_on_outputs else deciding.reason
    return Limit(verdict=deciding.verdict, reason=f'{cost} {rest}')


def _by_loss(stage: StageResult, *, is_explained: bool) -> list[Finding]:
    """Return the causes with the most harmful first. One that is the whole gap has the stage's own loss."""
    established = [cause for cause in stage.causes if cause.status != 'suspected']
    if is_explained and len(established) == 1 and stage.loss is not None:
        established[0].loss = stage.loss
    return sorted(stage.causes, key=lambda cause: 1 if cause.loss is None else -cause.loss)


def without_outputs(stage: StageResult, reason: str, *, crashed: bool) -> StageResult:
    """Return the result of a stage that has nothing to judge."""
    error = reason if crashed else None
    return stage.model_copy(
        update=dict(verdict='inconclusive', reason=reason, error=error, not_checked=[NOTHING_COMPARED])
    )


def refused_by_runtime(stage: StageResult, reason: str, explanation: Explanation) -> StageResult:
    """Return the result of a model that the runtime it was made for cannot load."""
    return stage.model_copy(
        update=dict(verdict='fail', reason=reason, causes=explanation.findings, not_checked=[NOTHING_COMPARED])
    )


def _judge_by_labels(stage: StageResult, explanation: Explanation) -> list[Limit]:
    """At reduced precision, mAP may lose what the objects may. A drop that the user has allowed is not judged again."""
    is_allowed = stage.max_map_drop is not None or any(finding.status == 'accepted' for finding in explanation.findings)
    if is_allowed or not stage.tolerance or stage.tolerance.max_loss is None:
        return []
    found, share = [], max(stage.tolerance.max_loss, TENTH)
    for row in stage.accuracy:
        before = row.models[0].map
        if row.drop_interval is None or row.images < _IMAGES_FOR_MAP or before < _LEAST_MAP:
            continue
        low, high = row.drop_interval
        reason = (
            f'The {_METRIC_NAMES[row.metric]} mAP goes from {before:.3f} to {before - row.drop:.3f} '
            f'(a drop of {low:.3f} to {high:.3f} at 95%); it may lose {share:.0%} of itself.'
        )
        if row.drop > share * before:
            found.append(Limit(verdict='fail' if low > share * before else 'inconclusive', reason=reason))
        elif high <= share * before:
            found.append(Limit(verdict='pass', reason=reason))
    return found


def _own_metric_gate(stage: StageResult, explanation: Explanation) -> list[Limit]:
    """A codebase's metric comes with no interval, so a large loss of it stops a pass and proves no failure."""
    if not stage.tolerance or stage.tolerance.max_loss is None or stage.max_map_drop is not None:
        return []
    if any(finding.status == 'accepted' for finding in explanation.findings):
        return []
    share = max(stage.tolerance.max_loss, TENTH)
    return [
        Limit(verdict='inconclusive', reason=f'The results are alike, yet {row.name} loses {row.lost:.0%} of itself.')
        for row in stage.metrics
        if row.samples >= _IMAGES_FOR_MAP and (row.lost or 0) > share
    ]


def _map_gate(stage: StageResult) -> list[Limit]:
    allowed = stage.max_map_drop
    if allowed is None:
        return []
    drops = {f'The {_METRIC_NAMES[row.metric]} mAP': row.drop for row in stage.accuracy}
    drops.update((f'On a scale of 0 to 1, {row.name}', row.drop) for row in stage.metrics if row.drop is not None)
    if not drops:
        name = 'mAP' if stage.summary.kind == 'detections' else 'metric'
        return [Limit(verdict='inconclusive', reason=f'A limit is set on the drop in {name}, but there is no {name}.')]
    return [
        Limit(verdict='fail', reason=f'{name} drops by {drop:.4f}; {allowed:g} is allowed.')
        for name, drop in drops.items()
        if drop > allowed
    ]
