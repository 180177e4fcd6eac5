"""The process in which a program runs, and the script that is left for the next one."""

import psutil
import pytest

from mmdeploy_parity.errors import RunnerError
from mmdeploy_parity.programs.process import EarlyCall, Entry, ProgramProcess, ProgramStoppedError
from tests.zoo import EXPORT_IMAGE, Case

pytestmark = pytest.mark.slow

STARTS_A_CHILD = """
import subprocess, sys
def start(path):
    return subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(60)']).pid
"""
COLD = """
calls = []
def count(path):
    calls.append(path)
    return 1 / (len(calls) - 1)
"""
CLASSES = """
class Counter:
    def __init__(self, start=1):
        self.start = start
    def count(self, path):
        return self.start + 1
    __call__ = count
    fixed = staticmethod(lambda path: 2)
made = Counter()
"""


def process_of(folder, source, function):
    (folder / 'app.py').write_text(source)
    return ProgramProcess(Entry(folder / 'app.py', function), 'the program', 60, watches=False)


def test_what_a_program_starts_ends_with_it(tmp_path):
    with process_of(tmp_path, STARTS_A_CHILD, 'start') as process:
        child = psutil.Process(int(process.call_for_arrays(EXPORT_IMAGE)[0]['result']))
    # Where nothing reaps orphans, it stays as a zombie.
    for running in psutil.wait_procs([child], timeout=1)[1]:
        assert running.status() == psutil.STATUS_ZOMBIE


def test_an_error_in_the_first_call_is_that_samples_result(tmp_path):
    with process_of(tmp_path, COLD, 'count') as process:
        ask = EarlyCall(process.call_for_arrays, EXPORT_IMAGE)
        with pytest.raises(RunnerError, match='ZeroDivisionError'):
            ask(EXPORT_IMAGE)
        assert ask(EXPORT_IMAGE)[0]['result'] == 1


def test_the_last_models_script_goes_when_its_model_does(tmp_path, monkeypatch):
    def deploy():
        return Case.of('yolov3').deploy(tmp_path / 'out', '--no-explain', images=[EXPORT_IMAGE])

    def stop(*_):
        raise KeyboardInterrupt

    deploy()
    assert (tmp_path / 'out' / 'infer.py').is_file()
    monkeypatch.setattr('mmdeploy_parity.stages.plan.Plan.run_after', stop)
    assert deploy().exit_code == 130
    assert not (tmp_path / 'out' / 'infer.py').exists()


@pytest.mark.parametrize('path', ['Counter', 'Counter.count', 'Counter(start=1).count', 'made.count', 'Counter.fixed'])
def test_a_class_or_a_method_serves_as_the_function(path, tmp_path):
    (tmp_path / 'app.py').write_text(CLASSES)
    with ProgramProcess(Entry.parse(f'{tmp_path / "app.py"}:{path}'), 'the program', 60, watches=False) as process:
        assert process.call_for_arrays(EXPORT_IMAGE)[0]['result'] == 2


@pytest.mark.parametrize(
    ('source', 'path', 'words'),
    [
        ('class A:\n    def __init__(self, model): pass\n', 'A', 'Write the arguments after its name'),
        ('class A:\n    def detect(self, path): pass\n', 'A', 'after a dot: detect'),
        ('import argparse\nargparse.ArgumentParser().parse_args(["-x"])\ndef f(): pass\n', 'f', 'mmdeploy-parity run'),
    ],
)
def test_what_cannot_be_called_says_what_to_write(source, path, words, tmp_path):
    with process_of(tmp_path, source, path) as process, pytest.raises(ProgramStoppedError, match=words):
        process.call_for_arrays(EXPORT_IMAGE)
