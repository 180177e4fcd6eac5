import os

from hypothesis import settings

# Two test processes share the machine, and the zoo's models are too small to gain from threads.
os.environ.setdefault('OMP_NUM_THREADS', '1')

settings.register_profile('seeded', derandomize=True, database=None, deadline=None, max_examples=150)
settings.load_profile('seeded')
