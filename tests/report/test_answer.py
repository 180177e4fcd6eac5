"""What the terminal says by default, and that every form of the report agrees with the exit code."""

import io
import re
import time
from pathlib import Path

import pytest

from mmdeploy_parity.explain.causes.catalogue import find_cause
from mmdeploy_parity.report import activity
from mmdeploy_parity.report.html import render_html
from mmdeploy_parity.report.markdown import render_markdown
from mmdeploy_parity.report.terminal import Terminal
from mmdeploy_parity.results.detections import DetectionSummary
from mmdeploy_parity.results.report import BuildOption, Price, RepairResult, Report, StageResult

SIMULATOR = dict(after='onnx2rknn', runtime='rknn-simulator', precision='int8')
PROGRAM = dict(after='to_backend', runtime='application', model_files=[])


def stage(verdict, *causes, **fields):
    usual = dict(type='DetectionParity', after='torch2onnx', runtime='onnxruntime', precision='fp32')
    usual.update(reference='PyTorch', reason='The figures.', summary=DetectionSummary(samples=9))
    usual.update(model_files=['/work/model'], not_checked=['A board. It is far away.'], notes=['A small note.'])
    return StageResult(**{**usual, **fields}, verdict=verdict, causes=list(causes))


def cause(cause_id, **fields):
    return find_cause(cause_id).finding('proven', 'here').model_copy(update=fields)


def repaired(verdict='pass', **fields):
    return RepairResult(**{'model_files': ['/fixed/model'], 'stages': [stage(verdict)], **fields}, verdict=verdict)


def printed(report, *, verbose=False):
    output = io.StringIO()
    terminal = Terminal(output, output)
    terminal.verbose = verbose
    for result in report.stages:
        terminal.verdict(result)
    terminal.summary(report, Path('/report.html'))
    return output.getvalue()


def test_a_failure_comes_first_and_nothing_is_said_twice():
    overflow = cause('fp16_overflow', loss=0.4)
    stages = [stage('pass'), stage('fail', overflow, **SIMULATOR), stage('fail', overflow, **PROGRAM)]
    text = printed(Report(stages=stages))
    assert text.startswith('FAIL  The RKNN model (int8, simulator) does not match PyTorch. The figures.\n')
    assert 'FAIL  Your program does not match' in text and re.search(r'fp16_overflow +40%', text)
    assert [text.count(part) for part in ('The RKNN model', 'fp16_overflow', 'Not checked', 'Next')] == [1] * 4
    assert not any(part in text for part in ('to_backend', 'A small note', 'far away', 'Ship'))
    assert all(part in printed(Report(stages=stages), verbose=True) for part in ('A small note', 'far away'))


def test_only_a_model_for_onnx_runtime_is_given_its_latency_there():
    price = Price(onnxruntime_latency_ms=(10, 18))
    assert 'takes 1.8 times' in printed(Report(stages=[stage('fail')], repair=repaired(price=price)))
    on_npu = Report(stages=[stage('fail')], repair=repaired(price=price, stages=[stage('pass', **SIMULATOR)]))
    assert '1.8' not in printed(on_npu) + printed(on_npu, verbose=True) + render_markdown(on_npu)


def test_the_builds_to_choose_among_are_in_every_form():
    builds = [
        BuildOption(name='int8, cut', verdict='pass', loss=0.02, fp16_share=0, same_outputs=False, chosen=True),
        BuildOption(name='plain fp16', verdict='pass', loss=0, fp16_share=1, traffic_bytes=20_800_000),
    ]
    report = Report(stages=[stage('fail')], repair=repaired(builds=builds))
    for text in (printed(report), render_markdown(report), render_html(report, Path())):
        assert all(part in text for part in ('int8, cut (chosen)', 'changed', '20.8 MB'))


FED_BGR = stage('fail', cause('input_channel_order', in_program=True), **SIMULATOR)


@pytest.mark.parametrize(
    ('report', 'verdict', 'headline'),
    [
        (Report(stages=[stage('fail')], repair=repaired()), 'pass', 'The repaired model matches PyTorch'),
        (Report(stages=[stage('fail')], repair=repaired('fail')), 'fail', 'The repaired model does not match'),
        (Report(stages=[stage('pass'), stage('fail', **PROGRAM)]), 'fail', 'Your program does not match'),
        (Report(stages=[stage('fail'), stage('fail', **PROGRAM)]), 'fail', 'The ONNX model does not match'),
        (Report(stages=[stage('pass'), stage('fail', runtime='recorded')]), 'fail', 'The board does not match'),
        (Report(stages=[FED_BGR]), 'fail', 'Your program feeds the model wrongly'),
        (Report(stages=[FED_BGR], repair=repaired(changes_model=False)), 'pass', 'The model is right as it is'),
        (
            Report(stages=[stage('fail'), stage('fail', **PROGRAM)], repair=repaired('fail', stages=[stage('pass')])),
            'fail',
            'Your program does not match',
        ),
        (Report(stages=[stage('pass')], pending=['onnx2rknn']), 'inconclusive', 'This run cannot tell'),
    ],
)
def test_the_headline_agrees_with_the_exit_code_and_blames_the_right_party(report, verdict, headline):
    header = re.search(r'<header class="(\w+)">\s*<h1>(.*?)</h1>', render_html(report, Path()), re.S)
    assert (header[1], headline in header[2]) == (verdict, True)
    assert render_markdown(report).startswith(f'## Conversion parity: {verdict}\n\n{headline}')
    assert re.findall(r'^[A-Z]+', printed(report), re.M)[-1] == verdict.upper()


def test_a_long_step_shows_that_it_is_alive_where_there_is_no_terminal(monkeypatch):
    monkeypatch.setattr(activity, 'SILENCE_SECONDS', 0.01)
    errors = io.StringIO()
    terminal = Terminal(io.StringIO(), errors)
    with terminal.showing_activity(), terminal.step('Building'):
        for _ in range(6000):
            if errors.getvalue().count('Building (') < 2:
                time.sleep(0.01)
    assert errors.getvalue().count('Building (') >= 2


def test_the_live_line_gives_the_time_left(monkeypatch):
    monkeypatch.setattr(time, 'monotonic', lambda: 130.0)
    assert activity.Work('Comparing', total=50, done=10, started=100).describe() == 'Comparing, 10 of 50 (2:00 left)'
    assert activity.Work('Tracing', deadline=200, started=100).describe() == 'Tracing (at most 1:10 left)'
