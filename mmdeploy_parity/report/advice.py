"""The next step after a failure. A flag is offered only for the causes on which it works."""

from __future__ import annotations

from collections.abc import Sequence

from mmdeploy_parity.results.explanation import Finding
from mmdeploy_parity.results.report import RepairResult, StageResult

NOT_SOUGHT = 'No cause was sought. Run again without --no-explain.'

_NOTHING_CAN = 'No option of this command can make this model pass'
_IF_HARMLESS = 'The report shows where it starts. If it does no harm, give the stage a wider tolerance.'


def proven_causes(stage: StageResult) -> list[Finding]:
    return [cause for cause in stage.causes if cause.status == 'proven']


def next_step(stage: StageResult) -> str | None:
    """Say what to do about a failed stage."""
    if stage.verdict != 'fail':
        return None
    proven = proven_causes(stage)
    if stage.unexplained and not stage.causes_sought:
        return NOT_SOUGHT
    if stage.unexplained:
        return f'{"Part of the" if proven else "The"} gap is unexplained. {_IF_HARMLESS}'
    fixable = [cause for cause in proven if cause.can_fix]
    others = [cause for cause in proven if not cause.can_fix]
    stuck = [cause for cause in others if not cause.can_accept]
    if stuck:
        return f'{_NOTHING_CAN}, because of {_ids(stuck, " and ")}. {_advice(stuck)}'
    if fixable and others:
        return f'Only {_ids(fixable, ", ")} can be repaired. To live with the rest, add: --fix --accept {_ids(others)}'
    if others:
        return f'There is no repair. {_advice(others)} To live with it, add: --accept {_ids(others)}'
    if all(cause.can_accept for cause in fixable):
        return f'Add --fix to repair the conversion or, to live with it: --accept {_ids(fixable)}' if fixable else None
    return 'Add --fix to repair the conversion.'


def after_repair(repair: RepairResult) -> str | None:
    """Say what to do about a repair that did not end in a pass."""
    if repair.verdict == 'pass':
        return None
    if any(stage.unexplained for stage in repair.stages):
        return f"The repaired model's gap is unexplained. {_IF_HARMLESS}"
    stuck = [cause for cause in repair.remaining if cause in repair.unacceptable]
    if stuck:
        return f'{_NOTHING_CAN}: accepting {" and ".join(stuck)} would not close the gap.'
    return f'To live with what remains, add: --accept {" ".join(repair.remaining)}' if repair.remaining else None


def _advice(causes: Sequence[Finding]) -> str:
    return ' '.join(dict.fromkeys(cause.advice for cause in causes))


def _ids(causes: Sequence[Finding], separator: str = ' ') -> str:
    return separator.join(dict.fromkeys(cause.id for cause in causes))
