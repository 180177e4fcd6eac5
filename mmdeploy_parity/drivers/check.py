"""Judge a model that is already converted."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from pathlib import Path

from mmdeploy_parity.errors import InputError
from mmdeploy_parity.models import export
from mmdeploy_parity.models.outline import load_outline
from mmdeploy_parity.runtimes.backend import Backend, NotRunnableError
from mmdeploy_parity.runtimes.onnxruntime import OnnxModel
from mmdeploy_parity.settings import Step
from mmdeploy_parity.stages.job import Job
from mmdeploy_parity.stages.plan import Plan


def check(job: Job, files: Sequence[Path]) -> None:
    """Run the stages that the given files allow. Nothing is written beside those files."""
    # A repair may still need a partition that is cut here.
    scratch = Path(job.run.cleanup.enter_context(tempfile.TemporaryDirectory(prefix='mmdeploy_parity_')))
    exported, reduced = _onnx_models(job, [file for file in files if file.suffix.lower() == '.onnx'], scratch)
    others = [file for file in files if file.suffix.lower() != '.onnx']
    with job.new_backend() as backend:
        plan = Plan(job, backend, _steps(backend, exported, reduced, others))
        plan.keep_to(onnx=exported is not None, backend=bool(others or reduced))
        job.run.expect(plan.steps)
        plan.prepare()
        if exported:
            plan.run_after(['torch2onnx'], exported)
        if reduced:
            plan.run_after(plan.backend_steps, OnnxModel(reduced.files, exported))
        elif others:
            _check_saved_files(plan, others, exported.onnx_file if exported else None)
        elif exported:
            plan.run_after(plan.backend_steps, exported)


def _steps(
    backend: Backend, exported: OnnxModel | None, reduced: OnnxModel | None, others: Sequence[Path]
) -> list[Step]:
    """Return the conversion steps that made the given models. Raise `InputError` for files that the backend refuses."""
    steps: list[Step] = ['torch2onnx'] if exported else []
    if others and reduced:
        raise InputError(f'{others[0]} is no .onnx file, and does not go with this deploy config and these models.')
    if others:
        backend.refuse_files(others)
        steps.append(backend.step)
    elif reduced:
        steps.append('to_backend')
    return steps


def _check_saved_files(plan: Plan, files: Sequence[Path], onnx_file: Path | None) -> None:
    unopened = plan.backend.unconverted(files)
    try:
        with plan.recording_a_crash(plan.backend_steps, unopened):
            model = plan.backend.adopt(files, onnx_file)
    except NotRunnableError as error:
        plan.give_up(plan.backend_steps, unopened, str(error), crashed=False)
    else:
        plan.run_after(plan.backend_steps, model)


def _onnx_models(job: Job, files: Sequence[Path], scratch: Path) -> tuple[OnnxModel | None, OnnxModel | None]:
    """Return the fp32 export and the model of lower precision, where the files hold them."""
    marked = [file for file in files if _has_marks(file)]
    runnable = [file for file in files if file not in marked]
    if marked and not runnable:
        if not job.deployment.is_partitioned:
            raise InputError(f'{marked[0]} was exported for partitioning. Use the deploy config that made it.')
        runnable = export.partition(job.deployment, marked[0], scratch)[:1]
        job.has_lasting_model = False
    models = [OnnxModel([file]) for file in runnable]
    by_kind = {model.is_onnx_export: model for model in models}
    if len(by_kind) < len(models):
        raise InputError('--model takes the files of one conversion. Check each ONNX model in a run of its own.')
    return by_kind.get(True), by_kind.get(False)


def _has_marks(file: Path) -> bool:
    return any(node.op_type == 'Mark' for node in load_outline(file).graph.node)
