"""What a repair says of the user's program. That loads its own file, so a repair of the model does not reach it."""

from __future__ import annotations

from mmdeploy_parity.programs import application, results
from mmdeploy_parity.results.base import worst_verdict
from mmdeploy_parity.results.explanation import Finding
from mmdeploy_parity.results.report import RepairResult, Report, StageResult

USERS_PROGRAMS = (application.RUNTIME, results.RUNTIME)


def keep_programs_open(first: Report, result: RepairResult, reasons: dict[str, str]) -> None:
    """Let the faults of the program remain, and keep the repair from a pass while there are any."""
    stages = [stage for stage in first.stages if stage.runtime in USERS_PROGRAMS]
    if stages:
        result.not_checked = [*result.not_checked, 'Your program with the repaired model.']
    faulty = list(filter(_has_own_fault, stages))
    for finding in (one for stage in faulty for one in stage.causes if _is_fault(one)):
        reasons[finding.id] = f'It lies in your program. {finding.advice}'
        result.remaining = list(dict.fromkeys([*result.remaining, finding.id]))
    if faulty and result.verdict == 'pass':
        result.verdict = worst_verdict(stage.verdict for stage in faulty)
        result.reason = f'The repaired model passes, but your program has a fault of its own. {faulty[0].reason}'


def _is_fault(finding: Finding) -> bool:
    return finding.in_program and finding.status != 'accepted'


def _has_own_fault(stage: StageResult) -> bool:
    if stage.verdict == 'fail':
        return stage.unexplained or any(map(_is_fault, stage.causes))
    return stage.verdict == 'inconclusive'
