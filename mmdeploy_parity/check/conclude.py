"""The one place where a stage gets its verdict, in a live run and under ``judge``."""

from __future__ import annotations

from collections.abc import Sequence

from mmdeploy_parity.compare.comparator import Judgement
from mmdeploy_parity.compare.weighing import TENTH
from mmdeploy_parity.explain.explanation import Explanation
from mmdeploy_parity.report.wording import summary_notes
from mmdeploy_parity.results.base import worst_verdict
from mmdeploy_parity.results.report import Limit, StageResult

NOTHING_COMPARED = 'Anything: no outputs were compared.'

# With fewer images, or a model that finds next to nothing in them, mAP is noise.
_IMAGES_FOR_MAP, _LEAST_MAP = 30, 0.05
_METRIC_NAMES = {'bbox': 'box', 'segm': 'mask'}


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
        stage: The facts: what ran, under which criteria, and its mAP.
        limits: What holds the verdict down whatever the tolerance, such as a failed probe.
        explanation: By default nothing is known about a gap.
        failure: Says that the model gave no result on some samples. It is the reason before all others.
        awaited: The accepted causes that only an experiment can find, while the search for them has not finished.
    """
    explanation = explanation or Explanation(unexplained=judgement.fails or failure is not None)
    on_outputs = Limit(verdict=judgement.verdict, reason=judgement.reason)
    if awaited and judgement.fails:
        open_question = f'Whether the accepted {", ".join(awaited)} accounts for that has not been established.'
        on_outputs = Limit(verdict='inconclusive', reason=f'{judgement.reason} {open_question}')
    on_labels = _judge_by_labels(stage, explanation)
    if judgement.lacks_only_samples and on_labels and all(limit.verdict == 'pass' for limit in on_labels):
        on_outputs = on_labels[0]
    failures = [failure] if failure else []
    candidates = [*failures, on_outputs, *limits, *_map_gate(stage), *on_labels, *_own_metric_gate(stage, explanation)]
    verdict = worst_verdict(candidate.verdict for candidate in candidates)
    reason = next(candidate.reason for candidate in candidates if candidate.verdict == verdict)
    has_proof = any(finding.status == 'proven' for finding in explanation.findings)

    result = stage.model_copy(deep=True)
    result.verdict = verdict
    result.reason = f'{reason} {stage.scope}'.rstrip()
    result.unexplained = verdict == 'fail' and (explanation.unexplained or not has_proof)
    result.leans_to_fail = verdict == 'inconclusive' and judgement.leans_to_fail
    result.summary = judgement.summary
    result.limits = [*failures, *limits]
    result.causes = [finding.model_copy() for finding in explanation.findings]
    result.ladder = [step.model_copy(deep=True) for step in explanation.ladder]
    result.layers = list(explanation.layers)
    result.attachments = [*stage.attachments, *explanation.attachments]
    result.notes = [*stage.notes, *summary_notes(result), *explanation.notes]
    return result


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
    if not stage.tolerance or stage.tolerance.max_loss is None:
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
    if not stage.accuracy:
        return [Limit(verdict='inconclusive', reason='A limit is set on the drop in mAP, but there is no mAP.')]
    return [
        Limit(
            verdict='fail',
            reason=f'The {_METRIC_NAMES[row.metric]} mAP drops by {row.drop:.4f}; {allowed:g} is allowed.',
        )
        for row in stage.accuracy
        if row.drop > allowed
    ]
