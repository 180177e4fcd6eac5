"""Stages that tests add through ``custom_imports``, as a user would."""

import os
import signal
import time
from pathlib import Path

from mmdeploy_parity.registry import STAGES
from mmdeploy_parity.stages.base import Stage


def toolkit_workers(parent):
    """Return the ids of the toolkit processes that the process ``parent`` started."""
    workers = []
    for process in Path('/proc').glob('[0-9]*'):
        try:
            is_child = f'\nPPid:\t{parent}\n' in (process / 'status').read_text()
            if is_child and b'worker.py' in (process / 'cmdline').read_bytes():
                workers.append(int(process.name))
        except OSError:
            continue
    return workers


def with_stages(*stages):
    """Return the changes to a deploy config that choose these stages."""
    return {
        'custom_imports': dict(imports=['mmdeploy_parity.hooks', 'tests.custom_stages']),
        'parity_config.stages': [{'type': kind, 'after': after, **dict(*more)} for kind, after, *more in stages],
    }


@STAGES.register_module()
class FileSize(Stage):
    def __init__(self, *, max_bytes, **common):
        super().__init__(**common)
        self.max_bytes = max_bytes

    def run(self, job, model):
        size = sum(file.stat().st_size for file in model.files)
        return self.result(model, 'pass' if size <= self.max_bytes else 'fail', f'The model has {size} bytes.')


@STAGES.register_module()
class Raises(Stage):
    def run(self, job, model):
        raise ZeroDivisionError('a bug in a stage')


@STAGES.register_module()
class CrashesTheToolkit(Stage):
    def run(self, job, model):
        for worker in toolkit_workers(os.getpid()):
            os.kill(worker, signal.SIGKILL)
        return self.result(model, 'pass', 'The worker is gone.')


@STAGES.register_module()
class Waits(Stage):
    def run(self, job, model):
        (job.run.folder.path / 'waiting').touch()
        time.sleep(600)


@STAGES.register_module()
class ReadsTheJob(Stage):
    def run(self, job, model):
        words = [job.deployment.deploy_cfg.backend_config.type, *(sample.path.name for sample in job.samples)]
        words += [type(job.model.module).__name__, *(file.name for file in model.files), model.runtime, model.precision]
        return self.result(model, 'pass', ' '.join(words))
