import atexit
import gc
import os
import shutil
import tempfile

import pytest
from filelock import FileLock
from hypothesis import settings

from mmdeploy_parity.runtimes.rknn.toolkit.client import Worker, reusing_workers

# Two test processes share the machine, and the zoo's models are too small to gain from threads.
os.environ.setdefault('OMP_NUM_THREADS', '1')

# At the default, passes over the objects of torch and OpenMMLab take a fifth of the time.
gc.set_threshold(100_000)

# The manual shows output at this width. readline would hand another to the processes that pytest starts.
os.environ['COLUMNS'] = '100'

# The tests neither read nor fill the user's cache.
os.environ['MMDEPLOY_PARITY_CACHE'] = tempfile.mkdtemp(prefix='mmdeploy_parity_cache_')
# Nor do they use a toolkit that the user has installed apart.
os.environ['XDG_DATA_HOME'] = os.environ['MMDEPLOY_PARITY_CACHE']
atexit.register(shutil.rmtree, os.environ['MMDEPLOY_PARITY_CACHE'], ignore_errors=True)

settings.register_profile('seeded', derandomize=True, database=None, deadline=None, max_examples=150)
settings.load_profile('seeded')


def pytest_addoption(parser):
    parser.addoption('--no-skips', action='store_true', help='fail a test that would be skipped')


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption('--no-skips'):
        report.outcome, report.longrepr = 'failed', f'Skipped under --no-skips: {report.longrepr[-1]}'
    return report


@pytest.fixture(scope='session')
def shared_folder(tmp_path_factory):
    """A folder that all test processes see."""
    base = tmp_path_factory.getbasetemp()
    shared = (base.parent if os.environ.get('PYTEST_XDIST_WORKER') else base) / 'exports'
    shared.mkdir(exist_ok=True)
    return shared


@pytest.fixture(scope='session')
def exported(shared_folder):
    """Return a function that gives a zoo model's stock ONNX export, which is made once."""
    from tests.zoo import EXPORT_IMAGE, Case

    def export(model, deploy='ort_dynamic'):
        file = shared_folder / f'{model}_{deploy}' / 'end2end.onnx'
        with FileLock(shared_folder / f'{model}_{deploy}.lock'):
            if not file.exists():
                Case.of(model, deploy).deploy(file.parent, '--no-explain', images=[EXPORT_IMAGE])
        return file

    return export


@pytest.fixture(scope='session', autouse=True)
def warm_toolkit():
    with reusing_workers():
        yield


@pytest.fixture(scope='module')
def worker():
    with Worker() as started:
        yield started
