"""What the ranks after the first do: run their share of the images for each model that rank 0 names."""

from __future__ import annotations

import tempfile
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from mmdeploy_parity.check.run import Run, open_run
from mmdeploy_parity.drivers.ranks import Order, Ranks
from mmdeploy_parity.errors import InputError, describe
from mmdeploy_parity.runtimes.rknn.toolkit.client import Worker
from mmdeploy_parity.runtimes.rknn.toolkit.simulator import Simulator
from mmdeploy_parity.stages.base import ConvertedModel
from mmdeploy_parity.stages.detection import DetectionParity
from mmdeploy_parity.stages.inference import Inferred, infer
from mmdeploy_parity.stages.job import Job


def serve(ranks: Ranks, open_job: Callable[[Run], Job]) -> None:
    """Answer rank 0 until it has finished. What goes wrong here is told to rank 0, which reports it."""
    with tempfile.TemporaryDirectory(prefix='mmdeploy_parity_') as scratch, open_run(Path(scratch), quiet=True) as run:
        job = None
        for order in ranks.orders():
            result: Inferred | str
            try:
                job = job or open_job(run)
                result = _carry_out(job, order, ranks, Path(scratch))
            except Exception as error:
                traceback.print_exc()
                result = describe(error)
            ranks.answer(result)


def _carry_out(job: Job, order: Order, ranks: Ranks, scratch: Path) -> Inferred:
    different = [role for role, digest in order.inputs.items() if job.input_digests.get(role) != digest]
    different += [str(file) for file, digest in order.files.items() if digest and _digest(job, file) != digest]
    if different:
        raise InputError(f"its {different[0]} is not rank 0's. All ranks must see the same files.")
    with ExitStack() as stack:
        # A saved .rknn file cannot be simulated, so each rank makes the same build.
        simulator = (
            Simulator(stack.enter_context(Worker(job.settings.rknn_python)), order.build) if order.build else None
        )
        model = ConvertedModel(
            order.runtime,
            order.precision,
            list(order.files),
            simulator=simulator,
            host_normalises=order.host_normalises,
        )
        case = DetectionParity(after='to_backend').case(job, model, scratch)
        return infer(job, model, case, ranks.share(order), order.sides)


def _digest(job: Job, file: Path) -> str | None:
    return job.run.digest(file) if file.is_file() else None
