import atexit
import functools
import os
import shutil
import tempfile

import pytest
from hypothesis import settings

# Two test processes share the machine, and the zoo's models are too small to gain from threads.
os.environ.setdefault('OMP_NUM_THREADS', '1')

# The tests neither read nor fill the user's cache.
os.environ['MMDEPLOY_PARITY_CACHE'] = tempfile.mkdtemp(prefix='mmdeploy_parity_cache_')
atexit.register(shutil.rmtree, os.environ['MMDEPLOY_PARITY_CACHE'], ignore_errors=True)

settings.register_profile('seeded', derandomize=True, database=None, deadline=None, max_examples=150)
settings.load_profile('seeded')


@pytest.fixture(scope='session')
def exported(tmp_path_factory):
    """Return a function that gives a zoo model's stock ONNX export, which is made once."""
    from tests.zoo import EXPORT_IMAGE, Case

    @functools.cache
    def export(model, deploy='ort_dynamic'):
        work_dir = tmp_path_factory.mktemp(model) / 'work'
        Case.of(model, deploy).deploy(work_dir, '--no-explain', images=[EXPORT_IMAGE])
        return work_dir / 'end2end.onnx'

    return export
