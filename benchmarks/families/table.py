"""The table of docs/families.md."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from benchmarks.families.cases import Case
from mmdeploy_parity.results.report import Report


def ends_in_a_pass(reports: Sequence[Report]) -> bool:
    """Whether the stock conversion is fully explained, and the last run passes."""
    return reports[-1].exit_code == 0 and not any(stage.unexplained for stage in reports[0].stages)


def render(runs: Mapping[Case, Sequence[Report]]) -> str:
    """Return a row for each case, from its first run and those that followed the advice."""
    rows = ['| Family | Runtime | Stock | Causes | With `--fix` |', '|---|---|---|---|---|']
    for case, reports in runs.items():
        first = reports[0]
        runtime = 'RKNN fp16' if case.side else 'ONNX Runtime'
        rows.append(f'| {case.family} | {runtime} | {first.verdict} | {_causes(first)} | {_result(reports[-1])} |')
    passing = sum(map(ends_in_a_pass, runs.values()))
    return '\n'.join([f'{passing} of {len(runs)} conversions are fully explained and end in a pass.', '', *rows])


def _causes(report: Report) -> str:
    proven = _listed(cause.id for stage in report.stages for cause in stage.causes if cause.status == 'proven')
    unexplained = 'unexplained' if any(stage.unexplained for stage in report.stages) else ''
    return '; '.join(filter(None, [proven, unexplained]))


def _result(report: Report) -> str:
    repair = report.repair
    if repair is None or repair.verdict != 'pass':
        reason = repair.reason if repair else report.error
        return f'{repair.verdict if repair else report.verdict}: {reason}'
    stages = repair.stages or report.stages
    accepted = _listed(cause.id for stage in stages for cause in stage.causes if cause.status == 'accepted')
    return f'pass, accepting {accepted}' if accepted else 'pass'


def _listed(ids: Iterable[str]) -> str:
    return ', '.join(f'`{cause}`' for cause in sorted(set(ids)))
