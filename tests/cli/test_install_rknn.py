"""`install-rknn`. So that nothing is downloaded, pip gets a wheel that only points to this environment's packages."""

import sysconfig
import zipfile

import pytest

from mmdeploy_parity.cli import install_rknn
from mmdeploy_parity.settings import ParitySettings
from tests.zoo import run


@pytest.fixture(autouse=True)
def python(tmp_path, monkeypatch):
    monkeypatch.setenv('XDG_DATA_HOME', str(tmp_path / 'my data'))
    monkeypatch.setenv('PIP_NO_INDEX', '1')
    monkeypatch.setattr(install_rknn, '_COMPANIONS', ())
    return tmp_path / 'my data/mmdeploy_parity/rknn/bin/python'


def wheel_pointing_to(target, folder):
    with zipfile.ZipFile(folder / 'pointer-1-py3-none-any.whl', 'w') as wheel:
        wheel.writestr('pointer.pth', str(target))
        wheel.writestr('pointer-1.dist-info/METADATA', 'Metadata-Version: 2.1\nName: pointer\nVersion: 1\n')
        wheel.writestr('pointer-1.dist-info/WHEEL', 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n')
        wheel.writestr('pointer-1.dist-info/RECORD', '')
    return wheel.filename


@pytest.mark.slow
def test_a_working_toolkit_becomes_the_default(python, tmp_path):
    assert ParitySettings().rknn_python is None
    assert run('install-rknn', wheel_pointing_to(sysconfig.get_path('purelib'), tmp_path)) == 0
    assert ParitySettings().rknn_python == ParitySettings(rknn_python=None).rknn_python == python
    assert ParitySettings(rknn_python='other').rknn_python.name == 'other'


@pytest.mark.slow
def test_a_toolkit_that_does_not_start_is_not_used(tmp_path, capfd):
    assert run('install-rknn', wheel_pointing_to(tmp_path, tmp_path)) == 2
    assert 'cannot import the RKNN toolkit' in capfd.readouterr().err
    assert ParitySettings().rknn_python is None


def test_an_interpreter_that_is_none_is_bad_input(tmp_path, capfd):
    assert run('install-rknn', '--python', tmp_path / 'python') == 2
    assert 'Cannot start' in capfd.readouterr().err
