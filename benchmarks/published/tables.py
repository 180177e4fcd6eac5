"""The stored results as Markdown tables."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from benchmarks.published.builds import MISTAKES, RIGHT, Build
from benchmarks.published.losses import HARMFUL_LOSS

_VERDICTS = ('pass', 'inconclusive', 'fail')
_GROUPS = ('healthy in fp16', 'healthy in int8', 'harmed, with the right settings', 'harmed by a mistake')
_HARMLESS = 'with a mistake that harms less'
_MIN_COSINE = 0.99


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return '\n'.join(f'| {" | ".join(map(str, row))} |' for row in (header, ['---'] * len(header), *rows))


def _group(build: Build) -> str:
    is_harmed = build.result('plain')['loss'] >= HARMFUL_LOSS
    if build.kind in RIGHT:
        return 'harmed, with the right settings' if is_harmed else f'healthy in {build.kind}'
    return 'harmed by a mistake' if is_harmed else _HARMLESS


def _verdicts(build: Build) -> list[str]:
    plain = build.result('plain')
    passes = plain['allclose'], plain['cosine'] >= _MIN_COSINE, plain['analysed_cosine'] >= _MIN_COSINE
    return [build.result('check')['verdict'], *('pass' if passed else 'fail' for passed in passes)]


def _row(build: Build) -> list[object]:
    plain, fix = build.result('plain'), build.result('fix')
    cells = [build.name, build.kind, plain['results'], f'{plain["loss"]:.1%}', build.result('check')['verdict']]
    cells += [f'{plain["cosine"]:.3f}', f'{plain["analysed_cosine"]:.3f}']
    if not fix:
        return [*cells, '', '']
    loss = f', loses {fix["loss"]:.1%}' if 'loss' in fix else ''
    return [*cells, ', '.join(fix['proven']) or 'none', f'{fix["verdict"] or "none"}{loss}']


def _verdict_table(builds: Sequence[Build]) -> str:
    rows = []
    for group in (*_GROUPS, _HARMLESS):
        members = [_verdicts(build) for build in builds if _group(build) == group]
        cells = [' / '.join(str(Counter(column)[verdict]) for verdict in _VERDICTS) for column in zip(*members)]
        rows += [[f'{len(members)} {group}', *cells]] if members else []
    header = ['Pass / inconclusive / fail', 'mmdeploy_parity', '`allclose`', 'Cosine', '`accuracy_analysis`']
    return _table(header, rows)


def _blames_what_is_right(build: Build) -> bool:
    """Whether a fault of the feed or of calibration is called proven that this build does not have."""
    proven = set(build.result('fix')['proven']) - {MISTAKES.get(build.kind)}
    return any(cause.startswith(('input_', 'calibration_')) for cause in proven)


def _repair_table(builds: Sequence[Build]) -> str:
    rows = []
    for kind in (*RIGHT, *MISTAKES):
        members = [build for build in builds if build.kind == kind and build.result('fix')]
        fixes = [build.result('fix') for build in members]
        named = sum(MISTAKES[kind] in fix['proven'] if kind in MISTAKES else bool(fix['proven']) for fix in fixes)
        passed = [fix for fix in fixes if fix['verdict'] == 'pass']
        confirmed = sum(fix.get('loss', 1) < HARMFUL_LOSS for fix in passed)
        counts = [len(members), named, sum(map(_blames_what_is_right, members)), len(passed), confirmed]
        rows += [[f'`{kind}`', *counts]] if members else []
    header = ['Failed build', 'Runs of `--fix`', 'Cause proven', 'Wrong proofs', 'Repair passes', 'And is healthy']
    return _table(header, rows)


def tables(builds: Sequence[Build]) -> str:
    """Return a row for each build that has been measured, why some are inconclusive, and the totals."""
    measured = [build for build in builds if build.result('plain') and build.result('check')]
    header = ['Model', 'Build', 'Results', 'Loss', 'Verdict', 'Cosine', 'Analysed cosine', 'Proven', 'Repair']
    reasons = [
        [build.name, build.kind, build.result('check')['reason']]
        for build in measured
        if build.result('check')['verdict'] == 'inconclusive'
    ]
    parts = [
        _table(header, map(_row, measured)),
        _table(['Inconclusive', 'Build', 'Reason'], reasons),
        _verdict_table(measured),
        _repair_table(measured),
    ]
    return '\n\n'.join(parts)
