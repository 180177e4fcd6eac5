"""The one place where a stage gets its verdict, in a live run and under ``judge``."""

from __future__ import annotations

from collections.abc import Sequence

from mmdeploy_parity.compare.comparator import Judgement
from mmdeploy_parity.explain.explanation import Explanation
from mmdeploy_parity.report.wording import summary_notes
from mmdeploy_parity.results.base import worst_verdict
from mmdeploy_parity.results.report import Limit, StageResult

NOTHING_COMPARED = 'Anything: no outputs were compared.'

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
    failures = [failure] if failure else []
    candidates = [*failures, on_outputs, *limits, *_map_gate(stage)]
    verdict = worst_verdict(candidate.verdict for candidate in candidates)
    reason = next(candidate.reason for candidate in candidates if candidate.verdict == verdict)
    has_proof = any(finding.status == 'proven' for finding in explanation.findings)

    result = stage.model_copy(deep=True)
    result.verdict = verdict
    result.reason = reason
    result.unexplained = verdict == 'fail' and (explanation.unexplained or not has_proof)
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
