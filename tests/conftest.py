import atexit
import os
import shutil
import tempfile

from hypothesis import settings

# Two test processes share the machine, and the zoo's models are too small to gain from threads.
os.environ.setdefault('OMP_NUM_THREADS', '1')

# The tests neither read nor fill the user's cache.
os.environ['MMDEPLOY_PARITY_CACHE'] = tempfile.mkdtemp(prefix='mmdeploy_parity_cache_')
atexit.register(shutil.rmtree, os.environ['MMDEPLOY_PARITY_CACHE'], ignore_errors=True)

settings.register_profile('seeded', derandomize=True, database=None, deadline=None, max_examples=150)
settings.load_profile('seeded')
