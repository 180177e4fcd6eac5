"""Rewrite the files that derive from the code: the report's JSON Schema, and the manual's catalogue of causes."""

from __future__ import annotations

import json
import re
from pathlib import Path

from mmdeploy_parity.explain.causes.catalogue import all_causes
from mmdeploy_parity.explain.causes.codebase import CodebaseCause
from mmdeploy_parity.explain.causes.detector import DetectorCause
from mmdeploy_parity.files import write_text
from mmdeploy_parity.results.report import SCHEMA_VERSION, Report
from mmdeploy_parity.tasks import table  # noqa: F401 - it fills the catalogue

ROOT = Path(__file__).resolve().parent.parent
SCHEMA = ROOT / 'mmdeploy_parity' / 'report.schema.json'
CAUSES_PAGE = ROOT / 'docs' / 'causes.md'


def schema() -> str:
    content = Report.model_json_schema(mode='serialization')
    content['required'] = ['schema_version', 'verdict', 'stages']
    content['properties']['schema_version'] = {'const': SCHEMA_VERSION}
    # A figure that is not finite is written as null.
    text = json.dumps({'$schema': 'https://json-schema.org/draft/2020-12/schema', **content}, indent=1)
    return text.replace('"type": "number"', '"type": ["number", "null"]') + '\n'


def causes_page() -> str:
    groups: dict[str, list[str]] = {}
    for cause in all_causes():
        if type(cause).__module__.startswith('mmdeploy_parity.'):
            title = f'Detectors: {cause.step}' if isinstance(cause, DetectorCause) else 'Any model'
            title = cause.heading if isinstance(cause, CodebaseCause) else title
            groups.setdefault(title, []).append(f'`{cause.id}`')
    tables = [f'- **{title}.** {", ".join(sorted(groups[title]))}' for title in sorted(groups)[::-1]]
    page, catalogue = CAUSES_PAGE.read_text(encoding='utf-8'), '\n'.join(tables)
    return re.sub(r'(?<=<!-- catalogue -->\n).*(?=<!-- end -->)', lambda _: f'{catalogue}\n', page, flags=re.S)


if __name__ == '__main__':
    write_text(SCHEMA, schema())
    write_text(CAUSES_PAGE, causes_page())
