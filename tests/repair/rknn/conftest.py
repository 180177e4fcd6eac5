import pytest

from mmdeploy_parity.runners.rknn.client import Worker


@pytest.fixture(scope='module')
def worker():
    with Worker() as started:
        yield started
