"""The pipeline with a task and a runtime that are a few lines of NumPy each."""

import json
import tracemalloc

import numpy as np
import pytest

from mmdeploy_parity.check.checker import Checker
from mmdeploy_parity.check.interfaces import ConvertedModel, engine_runner
from mmdeploy_parity.check.run import open_run
from mmdeploy_parity.compare.raw import MAX_STORED_BYTES
from mmdeploy_parity.drivers.simulate import judge_model
from mmdeploy_parity.errors import InputError, RunnerError
from mmdeploy_parity.results.explanation import Finding
from mmdeploy_parity.settings import ParitySettings
from mmdeploy_parity.tasks.tensors import TensorSample, TensorTask
from tests.zoo import Outcome, run


class Doubling(TensorTask):
    def __init__(self, explain=lambda search: None, crashes_on=()):
        self._explain, self._crashes_on = explain, crashes_on

    def reference_outputs(self, sample):
        if sample.name in self._crashes_on:
            raise RuntimeError('the kernel is larger than the input')
        return [2 * sample.inputs()[0]]

    def explain(self, evidence, search):
        self._explain(search)


class Function(ConvertedModel):
    def __init__(self, function, calibrated=()):
        super().__init__('numpy', 'fp32', [])
        self._function, self._calibrated = function, calibrated

    def open(self, task):
        return engine_runner(task, lambda inputs: [self._function(inputs[0])], None)

    def calibrated_on(self, task, samples):
        return set(self._calibrated)

    def not_checked(self):
        return ['The moon.']


RIGHT, WRONG = Function(lambda x: 2 * x), Function(lambda x: 2.02 * x)


def samples(count=4, size=8):
    return [TensorSample(str(n), lambda n=n: [np.arange(size, dtype=np.float32) + n]) for n in range(count)]


def check(folder, model, task=None, given=None, fitted=(), **settings):
    with open_run(folder) as opened:
        opened.expect(['to_backend'])
        checker = Checker(task or Doubling(), given or samples(), opened, ParitySettings(**settings), fitted=fitted)
        return judge_model(checker, model, 'to_backend')[0]


def saved(folder):
    return json.loads((folder / 'report.json').read_bytes())


def prove(search):
    search.explanation.findings.append(Finding(id='gain', status='proven', where='here'))
    search.save()


def test_the_verdict_is_saved_and_printed_before_the_search_and_each_finding_as_it_comes(tmp_path, capfd):
    seen = []

    def explain(search):
        seen.extend([saved(tmp_path), capfd.readouterr().out])
        prove(search)
        seen.append(saved(tmp_path))

    check(tmp_path, WRONG, Doubling(explain))
    before, printed, after = seen
    assert (before['verdict'], before['pending'], before['stages'][0]['causes']) == ('fail', [], [])
    assert 'FAIL  The converted model (numpy, fp32) does not match the reference.' in printed
    assert [cause['id'] for cause in after['stages'][0]['causes']] == ['gain']
    assert 'not finished' in after['stages'][0]['notes'][-1]
    assert not saved(tmp_path)['stages'][0]['notes']


def test_a_stopped_search_keeps_its_verdict_and_can_be_judged_again(tmp_path):
    def explain(search):
        prove(search)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        check(tmp_path / 'run', WRONG, Doubling(explain))
    assert (saved(tmp_path / 'run')['verdict'], Outcome(130, tmp_path / 'run').causes()) == ('fail', {'gain'})
    assert run('judge', tmp_path / 'run') == 1
    assert run('judge', tmp_path / 'run', '--tolerance', 'max_relative_l2=0.05') == 0


def slow_search(search):
    search.progress.plan('the slow causes')
    prove(search)
    search.progress.check_time()
    search.explanation.unexplained = False


def test_a_search_out_of_time_says_what_it_had_no_time_for(tmp_path):
    result = check(tmp_path, WRONG, Doubling(slow_search), explain_seconds=0)
    assert (result.verdict, result.unexplained, len(result.causes)) == ('fail', True, 1)
    assert 'no time for: the slow causes' in result.notes[-1]
    assert not check(tmp_path, WRONG, Doubling(slow_search)).unexplained


def test_an_accepted_cause_that_there_was_no_time_for_raises_no_alarm(tmp_path):
    options = dict(accept=['operator_mismatch'], explain=False)
    assert check(tmp_path, WRONG, Doubling(slow_search), explain_seconds=0, **options).verdict == 'inconclusive'
    assert check(tmp_path, WRONG, Doubling(slow_search), **options).verdict == 'fail'


@pytest.mark.parametrize('model', [RIGHT, WRONG])
def test_what_was_not_checked_is_in_every_form(tmp_path, model, capfd):
    assert 'The moon.' in check(tmp_path / 'run', model).not_checked
    run('judge', tmp_path / 'run')
    assert 'The moon.' in ' '.join(capfd.readouterr().out.split())
    for name in ('report.json', 'report.html', 'summary.md', 'junit.xml'):
        assert 'The moon.' in (tmp_path / 'run' / name).read_text(encoding='utf-8')


def test_a_sample_that_the_reference_cannot_take_is_skipped_and_named(tmp_path):
    result = check(tmp_path, RIGHT, Doubling(crashes_on='2'))
    assert (result.summary.samples, result.not_checked[0]) == (3, '1 sample that had to be skipped: 2.')
    assert 'kernel is larger' in saved(tmp_path)['skipped_samples'][0]['reason']
    with pytest.raises(RunnerError, match='kernel is larger'):
        check(tmp_path, RIGHT, Doubling(crashes_on='0123'))


def test_a_sample_that_only_the_converted_model_cannot_take_fails(tmp_path):
    def picky(x):
        if x[0] == 2:
            raise RunnerError('Not this one.')
        return 2 * x

    assert check(tmp_path, Function(picky)).reason == 'No result for 1 of 4 samples. Not this one.'


def test_bad_input_is_not_taken_for_an_unusable_sample(tmp_path):
    def unreadable():
        raise InputError('a typo')

    with pytest.raises(InputError, match='a typo'):
        check(tmp_path, RIGHT, given=[*samples(), TensorSample('bad', unreadable)])


def test_samples_that_calibrated_the_model_are_no_evidence(tmp_path):
    assert check(tmp_path, Function(lambda x: 2 * x, calibrated='01')).left_out == ['0', '1']
    assert check(tmp_path, Function(lambda x: 2 * x, calibrated='0123')).verdict == 'inconclusive'
    assert check(tmp_path, Function(lambda x: 3 * x, calibrated='0123')).verdict == 'fail'


def test_a_repair_must_pass_on_all_samples_and_only_the_unseen_are_evidence(tmp_path):
    assert check(tmp_path, RIGHT, fitted='012').summary.samples == 1
    assert check(tmp_path, RIGHT, fitted='0123').verdict == 'inconclusive'
    assert check(tmp_path, Function(lambda x: (3 if x[0] == 0 else 2) * x), fitted='012').verdict == 'fail'


def test_neither_memory_nor_the_stored_run_grows_with_the_samples(tmp_path):
    peaks = []
    for count in (10, 100):
        given = [TensorSample(str(n), lambda n=n: [np.full((64, 64, 64), n + 1, np.float32)]) for n in range(count)]
        tracemalloc.start()
        assert check(tmp_path / str(count), RIGHT, given=given).summary.samples == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.15 * peaks[0]
    assert all(file.stat().st_size < 1.01 * MAX_STORED_BYTES for file in (tmp_path / '100/run').iterdir())
