"""JUnit XML, with a test case for each stage."""

from __future__ import annotations

from xml.etree import ElementTree

from mmdeploy_parity.report.text import printable
from mmdeploy_parity.report.wording import not_checked_facts, repair_facts, stage_facts, stage_title
from mmdeploy_parity.results.base import Verdict
from mmdeploy_parity.results.report import Report

# An inconclusive stage is an error, not a skip: CI systems show a skip as success.
_ELEMENTS: dict[Verdict, str] = {'pass': 'system-out', 'fail': 'failure', 'inconclusive': 'error'}


def render_junit(report: Report) -> str:
    suite = ElementTree.Element('testsuite', name='mmdeploy_parity')
    for stage in report.stages:
        lines = [f'{label}: {text}' for label, text in (*not_checked_facts(stage), *stage_facts(stage))]
        lines += [f'{cause.status}: {cause.id} at {cause.where}' for cause in stage.causes]
        _add_case(suite, f'{stage.type} {stage_title(stage)}', stage.verdict, stage.reason, lines + stage.notes)
    if report.repair:
        lines = [f'{label}: {text}' for label, text in repair_facts(report.repair)[1:]]
        _add_case(suite, 'the repaired model', report.repair.verdict, report.repair.reason, lines)
    for step in report.pending:
        _add_case(suite, f'after {step}', 'inconclusive', report.error or 'The stage has not run.', [])
    if not report.pending and (report.error or not report.stages):
        _add_case(suite, 'run', 'inconclusive', report.error or 'No stage has run.', [])
    suite.set('tests', str(len(suite)))
    suite.set('failures', str(len(suite.findall('*/failure'))))
    suite.set('errors', str(len(suite.findall('*/error'))))
    root = ElementTree.Element('testsuites', suite.attrib)
    root.append(suite)
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding='utf-8', xml_declaration=True).decode() + '\n'


def _add_case(suite: ElementTree.Element, name: str, verdict: Verdict, reason: str, lines: list[str]) -> None:
    case = ElementTree.SubElement(suite, 'testcase', classname='mmdeploy_parity', name=printable(name))
    outcome = ElementTree.SubElement(case, _ELEMENTS[verdict])
    if verdict != 'pass':
        outcome.set('message', printable(reason))
    outcome.text = printable('\n'.join([reason, *lines]))
