"""Write every form of a report."""

from __future__ import annotations

import json

from mmdeploy_parity.files import write_text
from mmdeploy_parity.report.html import render_html
from mmdeploy_parity.report.junit import render_junit
from mmdeploy_parity.report.markdown import render_markdown
from mmdeploy_parity.results.report import Report
from mmdeploy_parity.store.owner import OwnedFolder


def render_json(report: Report) -> str:
    """Return strict JSON: a figure that is NaN or infinite becomes null."""
    content = json.loads(json.dumps(report.model_dump()), parse_constant=lambda _: None)
    if content['repair'] is None:
        del content['repair']
    first = {key: content.pop(key) for key in ('schema_version', 'verdict')}
    return json.dumps({**first, **content}, indent=1, allow_nan=False) + '\n'


def write_report(report: Report, files: OwnedFolder) -> None:
    forms = {
        'report.json': render_json(report),
        'junit.xml': render_junit(report),
        'summary.md': render_markdown(report),
        'report.html': render_html(report, files.path),
    }
    for name, text in forms.items():
        # These stay ours whatever happens to them: a CI job may add its own lines to the summary.
        write_text(files.claim(name), text)
