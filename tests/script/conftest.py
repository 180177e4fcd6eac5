import shutil

import pytest
from filelock import FileLock

from tests.plain.conftest import yolo_folder  # noqa: F401
from tests.script.scripts import run_script


@pytest.fixture(scope='session')
def converted_folder(yolo_folder, shared_folder):  # noqa: F811
    """The example's YOLO, after its convert.py has made an int8 model under `run`."""
    folder = shared_folder / 'converted_yolo'
    with FileLock(shared_folder / 'converted_yolo.lock'), pytest.MonkeyPatch.context() as patch:
        if not (folder / 'model.rknn').exists():
            patch.chdir(shutil.copytree(yolo_folder, folder, dirs_exist_ok=True))
            run_script('convert.py', 'model.onnx', 'rk3588', 'i8')
    return folder


@pytest.fixture
def yolo(yolo_folder, tmp_path, monkeypatch):  # noqa: F811
    """The current folder, with the example's ONNX model and scripts."""
    monkeypatch.chdir(shutil.copytree(yolo_folder, tmp_path / 'yolo'))
    return tmp_path / 'yolo'


@pytest.fixture
def converted(converted_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(converted_folder, tmp_path / 'yolo'))
    return tmp_path / 'yolo'


@pytest.fixture
def empty(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path
