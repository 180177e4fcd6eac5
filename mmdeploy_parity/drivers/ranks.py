"""The processes of a launcher such as torchrun. Rank 0 converts and reports, and all ranks share the images."""

from __future__ import annotations

import io
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, Optional

import numpy as np
import torch
from mmengine import dist
from pydantic import BaseModel

from mmdeploy_parity.check.run import AbortedRun
from mmdeploy_parity.errors import InputError, describe
from mmdeploy_parity.runtimes.rknn.toolkit.build import RknnBuild
from mmdeploy_parity.samples.images import ImageSample
from mmdeploy_parity.settings import Precision
from mmdeploy_parity.stages.inference import Inferred, infer
from mmdeploy_parity.store.detections import pack_detections, unpack_detections
from mmdeploy_parity.upstream.patching import replaced

if TYPE_CHECKING:
    from mmdeploy_parity.explain.case import DetectorCase
    from mmdeploy_parity.stages.base import ConvertedModel
    from mmdeploy_parity.stages.job import Job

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
        samples: Every image's path and name. A rank takes each ``world size``-th.
    """

    inputs: dict[str, str]
    runtime: str
    precision: Precision
    files: dict[Path, str]
    host_normalises: bool
    build: Optional[RknnBuild]
    sides: list[str]
    samples: list[tuple[str, str]]


class Ranks:
    """This process's place among the others. Only JSON and arrays pass between them."""

    def __init__(self, group: Any):
        self._group = group
        self._in_step = True
        self.rank, self.size = torch.distributed.get_rank(), torch.distributed.get_world_size()

    def infer(self, job: Job, model: ConvertedModel, case: DetectorCase, sides: Sequence[str]) -> Inferred:
        """On rank 0: have every rank run its share of the job's images, and return it all."""
        order = Order(
            inputs=job.input_digests,
            runtime=model.runtime,
            precision=model.precision,
            files={file: job.run.digest(file) if file.is_file() else '' for file in model.files},
            host_normalises=model.host_normalises,
            build=model.simulator.build if model.simulator else None,
            sides=list(sides),
            samples=[(str(sample.path), sample.name) for sample in job.samples],
        )
        self._exchange(json.dumps(order.model_dump(mode='json')).encode(), 0)
        self._in_step = False
        try:
            inferred = infer(job, model, case, self.share(order), sides)
        except Exception:
            self._collect(b'')  # The others must not be left in the middle of an exchange.
            raise
        for rank, message in enumerate(self._collect(b''), 1):
            inferred.add(_decode(message, rank))
        return inferred

    def share(self, order: Order) -> list[ImageSample]:
        return [ImageSample(Path(path), name) for path, name in order.samples[self.rank :: self.size]]

    def orders(self) -> Iterator[Order]:
        """On the other ranks: yield each order, which must be answered, until rank 0 has finished."""
        while message := self._exchange(b'', 0):
            if message == b'stopped':
                raise DismissedError
            yield Order.model_validate(json.loads(message))

    def answer(self, result: Inferred | str) -> None:
        """Send this rank's outputs, or the reason why it has none."""
        self._collect(_encode(result))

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
            with replaced(dist.utils, 'is_distributed', lambda: True):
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
                # mmengine gives each rank a GPU, whether or not there is one.
                patches.enter_context(replaced(torch.cuda, 'set_device', lambda _: None))
            try:
                dist.init_dist(launcher, backend='gloo', timeout=_JOIN_SECONDS)
                stack.callback(torch.distributed.destroy_process_group)
                ranks = Ranks(torch.distributed.new_group(timeout=_WAIT))
            except (RuntimeError, ValueError, OSError) as error:
                raise LostRankError(f'The ranks could not reach one another: {describe(error)}') from error
        # mmengine would otherwise shard rank 0's calibration data, and wait for the others when it downloads.
        stack.enter_context(replaced(dist.utils, 'is_distributed', lambda: False))
        yield ranks


def _encode(result: Inferred | str) -> bytes:
    arrays: dict[str, Any] = {}
    if isinstance(result, str):
        facts: dict[str, Any] = {'failure': result}
    else:
        facts = dict(errors=result.errors, unreadable=result.unreadable, reused=result.reused)
        for side, outputs in result.outputs.items():
            arrays.update({f'{side}.{key}': array for key, array in pack_detections(outputs).items()})
    stream = io.BytesIO()
    np.savez(stream, facts=json.dumps(facts), **arrays)
    return stream.getvalue()


def _decode(message: bytes, rank: int) -> Inferred:
    arrays = dict(np.load(io.BytesIO(message), allow_pickle=False))
    facts = json.loads(arrays.pop('facts').item())
    if 'failure' in facts:
        raise LostRankError(f'Rank {rank} could not do its share: {facts["failure"]}')
    inferred = Inferred(**facts)
    for side in inferred.outputs:
        own = {key.partition('.')[2]: array for key, array in arrays.items() if key.startswith(f'{side}.')}
        inferred.outputs[side] = unpack_detections(own)
    return inferred
