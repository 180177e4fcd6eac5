"""The manual's example of `Task` and `Runtime`, and what becomes of faults in them."""

import pytest

from mmdeploy_parity.api import Runtime, check_task
from mmdeploy_parity.errors import InputError
from tests.test_docs import blocks


@pytest.fixture
def example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {}
    exec(next(block for block in blocks('docs/api.md', 'python') if 'check_task' in block), scope)
    return scope


def check(example, function, **options):
    runtime = type('Mine', (Runtime,), dict(run=lambda _, inputs: function(inputs[0])))
    return check_task(example['Linear'](), runtime(), example['random'].normal(size=(50, 16)), **options)


def test_the_example_passes(example, tmp_path):
    (stage,) = example['report'].stages
    assert (stage.verdict, stage.precision, stage.summary.results) == ('pass', 'fp16', 50)
    assert (tmp_path / 'parity' / 'report.html').is_file()


def test_a_wrong_runtime_fails_unless_the_tolerance_allows_it(example):
    def gain(inputs):
        return [1.05 * inputs @ example['weights']]

    assert check(example, gain).verdict == 'fail'
    assert check(example, gain, tolerance=dict(max_drift=0.1, max_loss=0.2)).verdict == 'pass'


def test_a_runtime_that_raises_is_inconclusive(example):
    (stage,) = check(example, lambda inputs: 1 / 0).stages
    assert (stage.verdict, 'Mine raised ZeroDivisionError' in stage.error) == ('inconclusive', True)


def test_bad_arguments_are_refused(example):
    with pytest.raises(InputError, match='run must return a list'):
        check(example, lambda inputs: inputs)
    with pytest.raises(InputError, match='an instance'):
        check_task(example['Linear'], example['Half'](), [0])
    with pytest.raises(InputError, match='no samples'):
        check_task(example['Linear'](), example['Half'](), [])
