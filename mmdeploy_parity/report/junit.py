"""JUnit XML, with a test case for each stage."""

from __future__ import annotations

from functools import partial
from xml.etree import ElementTree

from mmdeploy_parity.report.headlines import repair_headline
from mmdeploy_parity.report.text import printable
from mmdeploy_parity.report.wording import build_table, describe_cause, not_checked_facts, repair_facts, stage_facts
from mmdeploy_parity.results.base import Verdict
from mmdeploy_parity.results.report import Report, StageResult

# An inconclusive stage is an error, not a skip: CI systems show a skip as success.
_ELEMENTS: dict[Verdict, str] = {'pass': 'system-out', 'fail': 'failure', 'inconclusive': 'error'}


def render_junit(report: Report) -> str:
    suite = ElementTree.Element('testsuite', name='mmdeploy_parity')
    # The exit code is the repaired model's, so what its pass has replaced must not fail the suite.
    is_replaced = report.repair is not None and report.repair.verdict == 'pass'
    add_case = partial(_add_case, suite, is_replaced=is_replaced)
    for stage in report.stages:
        lines = [f'{label}: {text}' for label, text in (*not_checked_facts(stage), *stage_facts(stage))]
        lines += [f'{cause.status}: {describe_cause(cause)}' for cause in stage.causes]
        add_case(_case_name(stage), stage.verdict, stage.reason, lines + stage.notes)
    if report.repair:
        lines = [f'{label}: {text}' for label, text in repair_facts(report.repair)[1:]]
        lines += [', '.join(row) for row in build_table(report.repair)]
        name = 'the repaired model' if report.repair.changes_model else 'the unchanged model, fed rightly'
        add_case(name, report.repair.verdict, repair_headline(report.repair), lines)
    for step in report.pending:
        add_case(f'after {step}', 'inconclusive', report.error or 'The stage has not run.', [])
    if not report.pending and (report.error or not report.stages):
        add_case('run', 'inconclusive', report.error or 'No stage has run.', [])
    suite.set('tests', str(len(suite)))
    suite.set('failures', str(len(suite.findall('*/failure'))))
    suite.set('errors', str(len(suite.findall('*/error'))))
    suite.set('skipped', str(len(suite.findall('*/skipped'))))
    root = ElementTree.Element('testsuites', suite.attrib)
    root.append(suite)
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding='utf-8', xml_declaration=True).decode() + '\n'


def _case_name(stage: StageResult) -> str:
    """CI systems follow a test by its name, so this one does not change with the wording of the report."""
    rebuilt = ', rebuilt from the ONNX file' if stage.rebuilt else ''
    return f'{stage.type} after {stage.after} ({stage.runtime}, {stage.precision}{rebuilt})'


def _add_case(
    suite: ElementTree.Element, name: str, verdict: Verdict, reason: str, lines: list[str], *, is_replaced: bool
) -> None:
    case = ElementTree.SubElement(suite, 'testcase', classname='mmdeploy_parity', name=printable(name))
    outcome = ElementTree.SubElement(case, 'skipped' if is_replaced and verdict != 'pass' else _ELEMENTS[verdict])
    if verdict != 'pass':
        outcome.set('message', printable(reason))
    outcome.text = printable('\n'.join([reason, *lines]))
