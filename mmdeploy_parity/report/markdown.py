"""A short summary to paste into a pull request."""

from __future__ import annotations

import re
from collections.abc import Sequence

from mmdeploy_parity.report.advice import next_step
from mmdeploy_parity.report.headlines import repair_title, run_headline, stage_title
from mmdeploy_parity.report.text import printable
from mmdeploy_parity.report.wording import (
    blame,
    build_table,
    describe_cause,
    not_checked_facts,
    repair_facts,
    stage_facts,
)
from mmdeploy_parity.results.base import Verdict
from mmdeploy_parity.results.report import Report

_MARKUP = re.compile(r'[\\`*_\[\]<>|~&#!$]')
# Forges make a link of an address and a mention of @name, whatever is escaped.
_AUTOLINK = re.compile(r'(@|:(?=//)|www(?=\.))')


def render_markdown(report: Report) -> str:
    blocks = [f'## Conversion parity: {report.final_verdict}', _text(f'{run_headline(report)}.')]
    if report.assumed:
        blocks.append(_text(f'Assumed: {report.assumed}'))
    if report.error:
        blocks.append(_text(report.error))
    for stage in report.stages:
        rows = [('Result', stage.reason), *not_checked_facts(stage), *stage_facts(stage)]
        rows += [('Step', step) for step in blame(stage)]
        rows += [(cause.status.capitalize(), describe_cause(cause)) for cause in stage.causes]
        if stage.unexplained and stage.causes_sought:
            rows.append(('Unexplained', 'Some of the gap has no proven cause.'))
        elif not report.repair and (advice := next_step(stage, report.stages)):
            rows.append(('Next', advice))
        blocks.append(_section(stage.verdict, stage_title(stage), rows))
    if report.repair:
        blocks.append(_section(report.repair.verdict, repair_title(report.repair), repair_facts(report.repair)))
        blocks += [_table(build_table(report.repair))] if report.repair.builds else []
    if report.pending:
        blocks.append(_text(f'Not run: the stages after {", ".join(report.pending)}.'))
    return '\n\n'.join(blocks) + '\n'


def _section(verdict: Verdict, title: str, rows: list[tuple[str, str]]) -> str:
    lines = [f'- **{_text(label)}:** {_text(text)}' for label, text in rows]
    return '\n'.join([f'### {verdict.upper()}: {_text(title)}', '', *lines])


def _table(rows: Sequence[Sequence[str]]) -> str:
    heading, *body = (f'| {" | ".join(map(_text, row))} |' for row in rows)
    return '\n'.join([heading, '|---' * len(rows[0]) + '|', *body])


def _text(text: str) -> str:
    escaped = _MARKUP.sub(r'\\\g<0>', ' '.join(printable(text).split()))
    return _AUTOLINK.sub('\\g<0>\u200b', escaped)
