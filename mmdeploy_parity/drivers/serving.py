"""What the ranks after the first do: run their share of the images for each model that rank 0 names."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from pathlib import Path

from mmdeploy_parity.check.measure import measure
from mmdeploy_parity.check.run import Run, open_run
from mmdeploy_parity.drivers.ranks import Order, Ranks, encode, encode_failure
from mmdeploy_parity.errors import InputError, describe, log_error
from mmdeploy_parity.registry import STAGES
from mmdeploy_parity.runtimes import onnxruntime
from mmdeploy_parity.runtimes.onnxruntime import OnnxModel
from mmdeploy_parity.stages import parity  # noqa: F401 - it registers its stages
from mmdeploy_parity.stages.job import Job


def serve(ranks: Ranks, open_job: Callable[[Run], Job]) -> None:
    """Answer rank 0 until it has finished. What goes wrong here is told to rank 0, which reports it."""
    with tempfile.TemporaryDirectory(prefix='mmdeploy_parity_') as scratch, open_run(Path(scratch), quiet=True) as run:
        job = None
        for order in ranks.orders():
            try:
                job = job or open_job(run)
                message = _carry_out(job, order, ranks)
            except Exception as error:
                log_error(error)
                message = encode_failure(describe(error))
            ranks.answer(message)


def _carry_out(job: Job, order: Order, ranks: Ranks) -> bytes:
    different = [role for role, digest in order.inputs.items() if job.input_digests.get(role) != digest]
    different += [str(file) for file, digest in order.files.items() if digest and _digest(job, file) != digest]
    if different:
        raise InputError(f"its {different[0]} is not rank 0's. All ranks must see the same files.")
    checker, files = job.checker(STAGES.module_dict[order.stage_type].task, order.stage_type), list(order.files)
    with job.new_backend() as backend:
        is_onnx = order.runtime == onnxruntime.RUNTIME
        model = OnnxModel(files, precision=order.precision) if is_onnx else backend.reopen(files, order.details)
        comparator = checker.task.comparator(model, None)
        runners = {name: checker.runner(name, model) for name in order.runners}
        return encode(measure(checker.task, comparator, runners, ranks.share(order), job.run, 'Comparing'), comparator)


def _digest(job: Job, file: Path) -> str | None:
    return job.run.digest(file) if file.is_file() else None
