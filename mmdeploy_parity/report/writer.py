"""Write every form of a report."""

from __future__ import annotations

import json
from pathlib import Path

from mmdeploy_parity.files import write_text
from mmdeploy_parity.report.html import render_html
from mmdeploy_parity.report.junit import render_junit
from mmdeploy_parity.report.markdown import render_markdown
from mmdeploy_parity.results.report import Report


def render_json(report: Report) -> str:
    """Return strict JSON: a figure that is NaN or infinite becomes null."""
    content = json.loads(json.dumps(report.model_dump()), parse_constant=lambda _: None)
    if content['repair'] is None:
        del content['repair']
    first = {key: content.pop(key) for key in ('schema_version', 'verdict')}
    return json.dumps({**first, **content}, indent=1, allow_nan=False) + '\n'


def write_report(report: Report, folder: Path) -> None:
    write_text(folder / 'report.json', render_json(report))
    write_text(folder / 'junit.xml', render_junit(report))
    write_text(folder / 'summary.md', render_markdown(report))
    write_text(folder / 'report.html', render_html(report, folder))
