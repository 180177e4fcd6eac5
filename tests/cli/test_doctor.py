"""`doctor`, on this environment and on ones with a package that is broken on purpose."""

import sys
import venv

import pytest

from mmdeploy_parity.cli.doctor.environment import Environment, Import, inspect
from mmdeploy_parity.cli.doctor.toolkit import diagnose_toolkit
from mmdeploy_parity.cli.doctor.traps import NEEDS, diagnose
from tests.zoo import run


@pytest.fixture(scope='module')
def bare_python(tmp_path_factory):
    folder = tmp_path_factory.mktemp('bare env')
    venv.create(folder, symlinks=True)
    return str(folder / 'bin/python')


@pytest.mark.slow
def test_this_environment_is_healthy(capfd):
    assert run('doctor') == 0
    assert 'No problems found' in capfd.readouterr().out


@pytest.mark.slow
def test_a_broken_package_is_told_once_with_its_mend(tmp_path, monkeypatch, capfd, bare_python):
    (tmp_path / 'cv2.py').write_text("raise ImportError('libGL.so.1: cannot open shared object file')")
    monkeypatch.setenv('PYTHONPATH', str(tmp_path))
    assert run('doctor', '--rknn-python', bare_python) == 1
    printed = capfd.readouterr().out
    assert 'opencv-python-headless' in printed
    assert f"'{bare_python}' -m pip install rknn-toolkit2" in printed
    assert '2 problems found' in printed


def test_an_interpreter_that_is_none_is_bad_input(tmp_path, capfd):
    assert run('doctor', '--rknn-python', tmp_path / 'python') == 2
    assert 'Cannot start' in capfd.readouterr().err


def test_a_crash_in_one_import_does_not_hide_the_others(tmp_path, monkeypatch):
    (tmp_path / 'crashes.py').write_text('import os; print(\'{"noise": 1}\', flush=True); os._exit(139)')
    monkeypatch.setenv('PYTHONPATH', str(tmp_path))
    imports = inspect(sys.executable, ['crashes', 'json', 'not_there']).imports
    assert 'crashed' in imports['crashes'].error
    assert imports['json'].error is None
    assert imports['not_there'].absent


def test_an_empty_environment_is_told_what_every_command_needs(bare_python):
    findings = diagnose(inspect(bare_python, [need.module for need in NEEDS]))
    problems = [finding.text.split()[0] for finding in findings if finding.severity == 'problem']
    assert problems == ['numpy', 'onnx', 'onnxruntime']


HEALTHY = {
    **dict.fromkeys(['aenum', 'grpcio', 'multiprocess', 'prettytable', 'six', 'terminaltables'], '1'),
    **dict(numpy='1.26.4', onnx='1.16.2', torch='2.1.2+cpu', mmdet='3.3.0', mmdeploy='1.3.1'),
    'rknn-toolkit2': '2.3.2',
}


@pytest.mark.parametrize(
    ('versions', 'errors', 'mend'),
    [
        (dict(onnx='1.18.0'), {}, 'onnx==1.16.2'),
        ({'numpy': '2.2.6', 'rknn-toolkit2': ''}, {'torch': 'RuntimeError: Numpy is not available'}, 'numpy<2'),
        (dict(torch='1.11.0'), {}, '"torch==2.1.2" "torchvision==0.16.2"'),
        (dict(torch='2.5.1'), {}, 'mmdeploy-parity install-rknn'),
        ({}, {'mmdeploy.apis': "ModuleNotFoundError: No module named 'pkg_resources'"}, 'setuptools<80'),
        ({}, {'mmcv.ops': "ModuleNotFoundError: No module named 'mmcv._ext'"}, 'uninstall -y mmcv mmcv-lite'),
        ({}, {'mmdet': 'AssertionError: MMCV==2.2.0 is used but incompatible.'}, 'mmcv==2.1.0'),
        (dict(mmdet='3.1.0'), {'mmdet': 'AssertionError: MMCV==2.1.0 is used but incompatible.'}, 'mmcv==2.0.1'),
        ({}, dict.fromkeys(['onnx', 'mmdeploy.apis'], 'TypeError: unheard of'), 'uninstall -y onnx'),
    ],
)
def test_each_trap_gets_its_own_mend_and_no_other(versions, errors, mend):
    imports = {need.module: Import(error=errors.get(need.module)) for need in NEEDS}
    env = Environment('python', {**HEALTHY, **versions}, imports)
    findings = diagnose(env) + diagnose_toolkit(env, is_apart=False)
    (command,) = {finding.mend for finding in findings if finding.severity == 'problem'}
    assert mend in command


@pytest.mark.parametrize('versions', [{}, {'rknn-toolkit2': '2.3.2', 'numpy': '2.2.6'}])
def test_no_mend_for_the_toolkit_changes_the_users_own_packages(versions):
    env = Environment('python', dict(versions, torch='2.6.0'))
    assert {finding.mend for finding in diagnose_toolkit(env, is_apart=False)} == {'mmdeploy-parity install-rknn'}
    assert all(finding.mend.startswith('python -m pip install') for finding in diagnose_toolkit(env, is_apart=True))


def test_windows_is_told_no_way_to_install_the_toolkit(monkeypatch):
    monkeypatch.setattr(sys, 'platform', 'win32')
    (finding,) = diagnose_toolkit(Environment('python'), is_apart=False)
    assert (finding.severity, finding.mend, 'only for Linux' in finding.text) == ('note', None, True)
