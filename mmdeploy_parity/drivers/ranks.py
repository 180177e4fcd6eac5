"""The processes of a launcher such as torchrun. Rank 0 converts and reports, and all ranks share the images."""

from __future__ import annotations

import io
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine import dist
from pydantic import BaseModel

from mmdeploy_parity.check.checker import Checker, Sharing
from mmdeploy_parity.check.interfaces import ConvertedModel, Runner
from mmdeploy_parity.check.measure import Failure, Measured, measure
from mmdeploy_parity.check.run import AbortedRun
from mmdeploy_parity.compare.comparator import Comparator
from mmdeploy_parity.errors import InputError, describe
from mmdeploy_parity.samples.images import ImageSample
from mmdeploy_parity.settings import Precision
from mmdeploy_parity.stages.job import Job
from mmdeploy_parity.upstream.mmengine_fixes import seen_as_distributed, without_choosing_a_gpu

_VARIABLES = {
    'pytorch': ('RANK', 'LOCAL_RANK', 'WORLD_SIZE', 'MASTER_ADDR', 'MASTER_PORT'),
    'slurm': ('SLURM_PROCID', 'SLURM_LOCALID', 'SLURM_NTASKS', 'SLURM_NODELIST'),
}
_JOIN_SECONDS = 600
# The others wait while rank 0 converts and explains. A rank that dies is noticed at once, by its closed connection.
_WAIT = timedelta(days=7)
RESUME_ADVICE = 'Run the same command again to resume.'


class LostRankError(AbortedRun):
    """Another process of the run has ended, or could not do its share."""


class DismissedError(AbortedRun):
    """Rank 0 has stopped early, and has said why."""


class Order(BaseModel):
    """What rank 0 asks of the others.

    Attributes:
        inputs: The SHA-256 of the configs and the checkpoint, by role, which every rank must have alike.
        files: The converted files, with their SHA-256.
        details: What else the backend needs to open the model.
        samples: Every image's path and name. A rank takes each ``world size``-th.
    """

    inputs: dict[str, str]
    stage_type: str
    runtime: str
    precision: Precision
    files: dict[Path, str]
    details: dict[str, Any]
    runners: list[str]
    samples: list[tuple[str, str]]


class Ranks:
    """This process's place among the others. Only JSON and arrays pass between them."""

    def __init__(self, group: Any):
        self._group = group
        self._in_step = True
        self.rank, self.size = torch.distributed.get_rank(), torch.distributed.get_world_size()

    def sharing(self, job: Job, stage_type: str) -> Sharing:
        """On rank 0: return what has every rank run its share of a stage's images, and gives it all."""

        def measure_together(
            checker: Checker, model: ConvertedModel, comparator: Comparator, runners: Mapping[str, Runner]
        ) -> Measured:
            order = Order(
                inputs=job.input_digests,
                stage_type=stage_type,
                runtime=model.runtime,
                precision=model.precision,
                files={file: job.run.digest(file) if file.is_file() else '' for file in model.files},
                details=model.for_other_ranks(),
                runners=list(runners),
                samples=[(str(sample.path), sample.name) for sample in checker.samples],
            )
            self._exchange(json.dumps(order.model_dump(mode='json')).encode(), 0)
            self._in_step = False
            try:
                measured = measure(
                    checker.task, comparator, runners, self.share(order), job.run, f'Comparing with {model.runtime}'
                )
            except Exception:
                self._collect(b'')  # The others must not be left in the middle of an exchange.
                raise
            for rank, message in enumerate(self._collect(b''), 1):
                measured.add(_decode(message, rank, comparator, order.runners))
            return measured

        return measure_together

    def share(self, order: Order) -> list[ImageSample]:
        return [ImageSample(Path(path), name) for path, name in order.samples[self.rank :: self.size]]

    def orders(self) -> Iterator[Order]:
        """On the other ranks: yield each order, which must be answered, until rank 0 has finished."""
        while message := self._exchange(b'', 0):
            if message == b'stopped':
                raise DismissedError
            yield Order.model_validate(json.loads(message))

    def answer(self, message: bytes) -> None:
        """Send what `encode` or `encode_failure` has made."""
        self._collect(message)

    def dismiss(self, *, finished: bool) -> None:
        """On rank 0: let the others go. Those in the middle of an order end when the connection closes."""
        with suppress(LostRankError):
            if self._in_step:
                self._exchange(b'' if finished else b'stopped', 0)

    def _collect(self, message: bytes) -> list[bytes]:
        messages = []
        for source in range(1, self.size):
            received = self._exchange(message, source)
            messages += [received] if self.rank == 0 else []
        self._in_step = True
        return messages

    def _exchange(self, message: bytes, source: int) -> bytes:
        """Return, on every rank, the message of rank ``source``."""
        try:
            with seen_as_distributed(True):
                length = torch.tensor([len(message)])
                dist.broadcast(length, source, self._group)
                content = bytearray(message) if source == self.rank else bytearray(int(length))
                if content:
                    dist.broadcast(torch.frombuffer(content, dtype=torch.uint8), source, self._group)
        except RuntimeError as error:
            self._in_step = False
            raise LostRankError(f'A rank of this run was lost. {RESUME_ADVICE}') from error
        return bytes(content)


@contextmanager
def joining(launcher: str, device: str) -> Iterator[Ranks]:
    """Join the launcher's other processes, and hide them from all but the `Ranks` that is yielded."""
    absent = [name for name in _VARIABLES[launcher] if name not in os.environ]
    if absent:
        starter = 'torchrun' if launcher == 'pytorch' else 'srun'
        raise InputError(f'--launcher {launcher} finds no {absent[0]} in the environment. Start it with {starter}.')
    with ExitStack() as stack:
        with ExitStack() as patches:
            if device != 'cuda' or not torch.cuda.is_available():
                patches.enter_context(without_choosing_a_gpu())
            try:
                dist.init_dist(launcher, backend='gloo', timeout=_JOIN_SECONDS)
                stack.callback(torch.distributed.destroy_process_group)
                ranks = Ranks(torch.distributed.new_group(timeout=_WAIT))
            except (RuntimeError, ValueError, OSError) as error:
                raise LostRankError(f'The ranks could not reach one another: {describe(error)}') from error
        stack.enter_context(seen_as_distributed(False))
        yield ranks


def encode(measured: Measured, comparator: Comparator) -> bytes:
    arrays = {}
    for runner, predictions in measured.predictions.items():
        arrays.update({f'{runner}.{key}': array for key, array in comparator.pack(predictions)})
    return _message({key: value for key, value in vars(measured).items() if key != 'predictions'}, arrays)


def encode_failure(reason: str) -> bytes:
    return _message({'failure': reason}, {})


def _message(facts: Mapping[str, Any], arrays: Mapping[str, Any]) -> bytes:
    stream = io.BytesIO()
    np.savez(stream, facts=json.dumps(facts), **arrays)
    return stream.getvalue()


def _decode(message: bytes, rank: int, comparator: Comparator, runners: Sequence[str]) -> Measured:
    arrays = dict(np.load(io.BytesIO(message), allow_pickle=False))
    facts = json.loads(arrays.pop('facts').item())
    if 'failure' in facts:
        raise LostRankError(f'Rank {rank} could not do its share: {facts["failure"]}')
    measured: Measured = Measured({}, **facts)
    measured.failures = {name: Failure(*failure) for name, failure in measured.failures.items()}
    for runner in runners:
        own = {key.partition('.')[2]: array for key, array in arrays.items() if key.startswith(f'{runner}.')}
        measured.predictions[runner] = comparator.unpack(own)
    return measured
