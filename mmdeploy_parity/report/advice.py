"""The next step. A flag is offered only where it leads to a model that works, and a wider tolerance never is."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import takewhile

from mmdeploy_parity.compare.weighing import TENTH
from mmdeploy_parity.report.headlines import lies_in_program, runs_on_npu
from mmdeploy_parity.report.text import percent
from mmdeploy_parity.results.explanation import Finding
from mmdeploy_parity.results.report import RepairResult, StageResult

NOT_SOUGHT = 'No cause was sought. Run again without --no-explain.'

_NOTHING_CAN = 'No option of this command can make this model work'
_FIX = 'Add --fix to repair the conversion.'


def next_step(stage: StageResult, stages: Sequence[StageResult] = (), *, may_fix: bool = True) -> str | None:
    """Say what to do about one of ``stages`` that has a gap. ``may_fix`` is False once ``--fix`` has been tried."""
    if stage.loses_too_much:
        return _instead_of_accepting(stage.causes_with('accepted'))
    proven = stage.causes_with('proven')
    if not stage.has_gap:
        return f'With the accepted causes set aside: {stage.remainder}' if _hides_its_reason(stage) else None
    if not stage.causes_sought and not proven:
        return NOT_SOUGHT
    if stage.unexplained:
        return _for_unexplained(stage, may_fix)
    if lies_in_program(stage):
        return f'{_who_must_change(stage, stages)} {_corrections(stage)}{_offer(proven, stage.loss)}'
    return _for_proven(proven, stage.loss) if proven else None


def after_repair(repair: RepairResult) -> str | None:
    """Say what to do about a repair that did not end in a pass."""
    if repair.verdict != 'fail':
        return None
    if any(stage.unexplained for stage in repair.stages):
        return f"{_NOTHING_CAN}: the repaired model's gap is unexplained. The report shows where it starts."
    if overspent := [stage for stage in repair.stages if stage.loses_too_much]:
        return next_step(overspent[0])
    if not repair.remaining:
        return None
    if repair.unacceptable:
        return f'{_NOTHING_CAN}: accepting {" and ".join(repair.unacceptable)} would not close the gap.'
    if _is_bearable(repair.loss):
        return _accepting(repair.remaining, repair.loss)
    return f'{_NOTHING_CAN}.{_too_costly(repair.loss)}'


def _for_proven(proven: Sequence[Finding], loss: float | None) -> str:
    """``loss`` is that of all the causes together."""
    fixable = [cause for cause in proven if cause.can_fix]
    others = [cause for cause in proven if not cause.can_fix]
    if not others:
        return _FIX
    unrepaired = f'There is no repair for {" or ".join(_ids(others))}. {_advice(others)}'
    if fixable:  # What the others cost shows once they are all that is left.
        return f'Add --fix to repair {" and ".join(_ids(fixable))}. {unrepaired}'
    if offer := _offer(others, loss):
        return f'{unrepaired}{offer}'
    return f'{_NOTHING_CAN}. {unrepaired}{_too_costly(loss)}'


def _for_unexplained(stage: StageResult, may_fix: bool) -> str:
    proven = stage.causes_with('proven')
    opening = f'{"Part of the" if proven else "The"} gap is unexplained.'
    fixable = [cause for cause in proven if cause.can_fix and not cause.in_program]
    if may_fix and runs_on_npu(stage) and stage.precision == 'int8':
        return f'Add --fix to search for a build that passes. {opening}'
    if may_fix and fixable:
        return f'Add --fix to repair {" and ".join(_ids(fixable))}. {opening}'
    return _where_to_look(stage, opening)


def _where_to_look(stage: StageResult, opening: str) -> str:
    if stage.after == 'torch2onnx' and any(layer.departs for layer in stage.layers):
        return f'{opening} If the model has changed since this export, export it again. Otherwise look at that place.'
    if stage.runtime == 'application' and any(step.differs for step in stage.ladder):
        return ' '.join(filter(None, [opening, _corrections(stage), 'Look at the part of your program that departs.']))
    return ' '.join(
        filter(None, [opening, _advice(stage.causes_with('proven')), 'No option of this command is known to help.'])
    )


def _instead_of_accepting(accepted: Sequence[Finding]) -> str:
    opening = 'Do not ship this: what you accept breaks the results.'
    if all(cause.can_fix and not cause.in_program for cause in accepted):
        return f'{opening} Run again with --fix, and without accepting {" or ".join(_ids(accepted))}.'
    return f'{opening} {_advice(accepted)}'


def _who_must_change(stage: StageResult, stages: Sequence[StageResult]) -> str:
    earlier = takewhile(lambda other: other is not stage, stages)
    is_model_right = all(other.verdict == 'pass' or lies_in_program(other) for other in earlier)
    return 'The model is right, and your program must change.' if is_model_right else 'Your program must change.'


def _corrections(stage: StageResult) -> str:
    """What was seen of a whole program says which line to change, and to what."""
    proven = stage.causes_with('proven')
    if stage.fed_by_program:
        return _advice(proven)
    sentences = [one for cause in proven for one in re.split(r'(?<=\.) (?=[A-Z])', cause.evidence or cause.advice)]
    return ' '.join(reversed(dict.fromkeys(reversed(sentences))))  # One that several causes end with is said once.


def _hides_its_reason(stage: StageResult) -> bool:
    return stage.verdict == 'inconclusive' and bool(stage.remainder) and not stage.limits


def _offer(causes: Sequence[Finding], loss: float | None) -> str:
    can_accept = all(cause.can_accept for cause in causes) and _is_bearable(loss)
    return f' {_accepting(_ids(causes), loss)}' if can_accept else ''


def _is_bearable(loss: float | None) -> bool:
    return loss is not None and loss < TENTH


def _accepting(ids: Sequence[str], loss: float | None) -> str:
    return f'It harms {percent(loss or 0)} of the results. To live with that, add: --accept {" ".join(ids)}'


def _too_costly(loss: float | None) -> str:
    return '' if loss is None or loss < TENTH else f' It harms {percent(loss)} of the results, too many to accept.'


def _advice(causes: Sequence[Finding]) -> str:
    return ' '.join(dict.fromkeys(cause.advice for cause in causes))


def _ids(causes: Sequence[Finding]) -> list[str]:
    return list(dict.fromkeys(cause.id for cause in causes))
