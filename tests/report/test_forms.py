import json
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from mmdeploy_parity.report.terminal import Terminal
from mmdeploy_parity.report.writer import write_report
from mmdeploy_parity.results.detections import Box, BoxResult, DetectionSummary, SampleResult
from mmdeploy_parity.results.report import Provenance, RepairResult, Report, SkippedSample, StageResult
from mmdeploy_parity.store.owner import InputFiles, OwnedFolder

MARKUP = '"><script>x</script>[bold]\x1b[2J{{ 7 * 7 }}'


def write(report, folder):
    write_report(report, OwnedFolder(folder, folder / 'ledger', InputFiles()))


def stage(verdict, **more):
    return StageResult(type='Any', after='torch2onnx', runtime='onnxruntime', precision='fp32', verdict=verdict, **more)


def test_json_is_strict(tmp_path):
    summary = DetectionSummary(samples=1, max_shift_px=float('inf'), min_iou=float('nan'))
    write(Report(stages=[stage('fail', summary=summary)]), tmp_path)
    report = json.loads((tmp_path / 'report.json').read_bytes(), parse_constant=pytest.fail)
    assert (report['schema_version'], report['verdict']) == (1, 'fail')
    assert report['stages'][0]['summary']['max_shift_px'] is report['stages'][0]['summary']['min_iou'] is None


@pytest.mark.parametrize(
    ('report', 'exit_code', 'tests_failures_errors'),
    [
        (Report(stages=[stage('pass')]), 0, '100'),
        (Report(stages=[stage('pass'), stage('inconclusive'), stage('fail')]), 1, '311'),
        (Report(stages=[stage('pass')], pending=['onnx2rknn']), 3, '201'),
        (Report(stages=[stage('pass')], error='Interrupted'), 3, '201'),
        (Report(), 3, '101'),
        (Report(stages=[stage('fail')], error='A crash', repair=RepairResult(verdict='pass')), 0, '300'),
        (Report(stages=[stage('fail')], repair=RepairResult(verdict='fail')), 1, '220'),
    ],
)
def test_junit_is_green_only_for_a_pass(tmp_path, report, exit_code, tests_failures_errors):
    write(report, tmp_path)
    suite = ElementTree.parse(tmp_path / 'junit.xml').find('testsuite')
    assert ''.join(suite.get(key) for key in ('tests', 'failures', 'errors')) == tests_failures_errors
    assert report.exit_code == exit_code


def test_users_text_stays_text(tmp_path, capsys):
    box = BoxResult(outcome='missing', reference=Box(corners=(0, 0, 5, 5), score=0.9, label=0))
    sample = SampleResult(name=MARKUP, width=9, height=9, thumbnail=MARKUP, boxes=[box])
    report = Report(
        stages=[stage('fail', reason=MARKUP, notes=[MARKUP], model_files=[MARKUP], worst_samples=[sample])],
        error=MARKUP,
        notices=[MARKUP],
        class_names=[MARKUP],
        skipped_samples=[SkippedSample(name=MARKUP, reason=MARKUP)],
        provenance=Provenance(command=[MARKUP], directory=MARKUP),
    )
    write(report, tmp_path)
    tags, text, page = [], [], HTMLParser()
    page.handle_starttag, page.handle_data = lambda tag, _: tags.append(tag), text.append
    page.feed((tmp_path / 'report.html').read_text(encoding='utf-8'))
    assert 'svg' in tags and 'script' not in tags
    assert '"><script>x</script>[bold]' in ''.join(text)
    assert '<script>' in ElementTree.parse(tmp_path / 'junit.xml').find('.//failure').get('message')
    Terminal().summary(report, tmp_path)
    printed = capsys.readouterr().out
    assert '[bold]' in printed and '\x1b[2J' not in printed
