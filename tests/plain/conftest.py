import pytest
from filelock import FileLock

from examples import yolo


@pytest.fixture(scope='session')
def yolo_folder(shared_folder):
    """The example's trained model in YOLOv8's form, with its settings and its faulty program."""
    folder = shared_folder / 'yolo'
    with FileLock(shared_folder / 'yolo.lock'):
        if not (folder / 'app.py').exists():
            yolo.write(folder)
    return folder
