"""The tables of docs/families.md."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence

from benchmarks.families.cases import Case
from mmdeploy_parity.results.report import Report

_HEAD = ['| Family | Runtime | Stock | Causes | With `--fix` |', '|---|---|---|---|---|']
_ACCEPTING = 'pass, accepting'
_UNEXPLAINED = 'unexplained'


def ends_in_a_pass(reports: Sequence[Report]) -> bool:
    """Whether the stock conversion is fully explained, and the last run passes."""
    return bool(reports) and reports[-1].exit_code == 0 and not _is_unexplained(reports[0])


def with_table(page: str, title: str, cases: Sequence[Case], runs: Mapping[str, Sequence[Report]]) -> str:
    """Return the page with a new row for each case that has reports. The others keep the rows that they have."""
    start = f'<!-- {title} -->\n'
    before, _, rest = page.partition(start)
    table, end, after = rest.partition('<!-- end -->')
    rows = []
    for case in cases:
        label = f'| {case.family} | {case.runtime} |'
        kept = re.findall(f'^{re.escape(label)}.*', table, flags=re.M)
        rows += [row(label, runs[case.name])] if runs[case.name] else kept or [f'{label} | | not run |']
    return '\n'.join([f'{before}{start}{_count(rows)}', '', *_HEAD, *rows, f'{end}{after}'])


def row(label: str, reports: Sequence[Report]) -> str:
    """Return a case's row, from its first run and those that followed the advice."""
    return f'{label} {reports[0].verdict} | {_causes(reports[0])} | {_result(reports[-1])} |'


def _count(rows: Sequence[str]) -> str:
    explained = [one for one in rows if _UNEXPLAINED not in one]
    passing = sum(one.endswith('| pass |') for one in explained)
    accepting = sum(f'| {_ACCEPTING}' in one for one in explained)
    return (
        f'Of {len(rows)} conversions, {passing} pass as they are or after `--fix`, {accepting} pass only with '
        f'`--accept`, and {len(rows) - passing - accepting} do not pass or are not fully explained.'
    )


def _is_unexplained(report: Report) -> bool:
    return any(stage.unexplained for stage in report.stages)


def _causes(report: Report) -> str:
    proven = _listed(cause.id for stage in report.stages for cause in stage.causes if cause.status == 'proven')
    repaired = [cause for cause in (report.repair.applied if report.repair else ()) if f'`{cause}`' not in proven]
    later = f'in the repair {_listed(repaired)}' if repaired else ''
    return '; '.join(filter(None, [proven, later, _UNEXPLAINED if _is_unexplained(report) else '']))


def _result(report: Report) -> str:
    repair = report.repair
    if repair and repair.verdict == 'fail' and repair.remaining and not repair.unacceptable and repair.loss:
        return f'fail: {_listed(repair.remaining)} remains at a loss of {repair.loss:.1%}'
    if repair is None or repair.verdict != 'pass':
        reason = repair.reason if repair else report.error
        return f'{repair.verdict if repair else report.verdict}: {" ".join(str(reason).split())}'
    stages = repair.stages or report.stages
    accepted = _listed(cause.id for stage in stages for cause in stage.causes if cause.status == 'accepted')
    if not accepted:
        return 'pass'
    loss = max(stage.accepted_loss or 0 for stage in stages)
    return f'{_ACCEPTING} {accepted} at a loss of {loss:.1%}'


def _listed(ids: Iterable[str]) -> str:
    return ', '.join(f'`{cause}`' for cause in sorted(set(ids)))
