"""Judge a model that is already converted."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from pathlib import Path

from mmdeploy_parity.drivers.deploy import recording_a_crash
from mmdeploy_parity.errors import InputError
from mmdeploy_parity.files import file_digest
from mmdeploy_parity.runners import export
from mmdeploy_parity.runners.onnx import load_graph
from mmdeploy_parity.runtimes.rknn.toolkit.build import RknnBuild
from mmdeploy_parity.runtimes.rknn.toolkit.client import Worker
from mmdeploy_parity.runtimes.rknn.toolkit.simulator import RUNTIME, Simulator
from mmdeploy_parity.settings import Step
from mmdeploy_parity.stages import rknn
from mmdeploy_parity.stages.base import ONNX_RUNTIME, ConvertedModel
from mmdeploy_parity.stages.job import Job
from mmdeploy_parity.stages.plan import Plan


def check(job: Job, files: Sequence[Path]) -> None:
    """Run the stages that the given files allow. Nothing is written beside those files."""
    with tempfile.TemporaryDirectory(prefix='mmdeploy_parity_') as folder:
        scratch = Path(folder)
        onnx_models = _onnx_models(job, [file for file in files if file.suffix.lower() == '.onnx'], scratch)
        exported = next((model for model in onnx_models if model.is_onnx_export), None)
        reduced = next((model for model in onnx_models if not model.is_onnx_export), None)
        backend_files = [file for file in files if file.suffix.lower() != '.onnx']
        _check_backend_files(job, backend_files, reduced)

        backend_step: Step = 'onnx2rknn' if job.deployment.backend == 'rknn' and backend_files else 'to_backend'
        steps: list[Step] = ['torch2onnx'] if exported else []
        plan = Plan(job, [*steps, backend_step] if backend_files or reduced else steps)
        plan.keep_to(onnx=exported is not None, backend=bool(backend_files or reduced))
        job.run.expect(plan.steps)
        plan.prepare()
        if exported:
            plan.run_after(['torch2onnx'], exported)
        onnx_file = exported.onnx_file if exported else None
        if reduced:
            plan.run_after(
                plan.backend_steps, ConvertedModel(ONNX_RUNTIME, reduced.precision, reduced.files, onnx_file)
            )
        elif backend_step == 'onnx2rknn':
            _check_rknn(plan, backend_files[0], onnx_file, scratch)
        elif backend_files:
            plan.run_after(plan.backend_steps, export.backend_model(job.deployment, backend_files, onnx_file))


def _onnx_models(job: Job, files: Sequence[Path], scratch: Path) -> list[ConvertedModel]:
    """Return at most one fp32 model and one of lower precision."""
    marked = [file for file in files if _has_marks(file)]
    runnable = [file for file in files if file not in marked]
    if marked and not runnable:
        if not job.deployment.is_partitioned:
            raise InputError(f'{marked[0]} was exported for partitioning. Use the deploy config that made it.')
        runnable = export.partition(job.deployment, marked[0], scratch)[:1]
    models = [export.onnx_model([file]) for file in runnable]
    if len({model.is_onnx_export for model in models}) < len(models):
        raise InputError('--model takes the files of one conversion. Check each ONNX model in a run of its own.')
    return models


def _has_marks(file: Path) -> bool:
    return any(node.op_type == 'Mark' for node in load_graph(file, weights=False).graph.node)


def _check_backend_files(job: Job, files: Sequence[Path], reduced: ConvertedModel | None) -> None:
    backend = job.deployment.backend
    if files and (backend == ONNX_RUNTIME or reduced):
        raise InputError(f'{files[0]} is no .onnx file, and does not go with this deploy config and these models.')
    if files and backend == 'rknn':
        with open(files[0], 'rb') as stream:
            if len(files) > 1 or stream.read(4) != b'RKNN':
                raise InputError(f'--model takes one .rknn file and its ONNX file, not {", ".join(map(str, files))}.')


def _check_rknn(plan: Plan, rknn_file: Path, onnx_file: Path | None, scratch: Path) -> None:
    job = plan.job
    unbuilt = ConvertedModel(RUNTIME, job.deployment.backend_precision, [rknn_file])
    if onnx_file is None:
        reason = 'A saved .rknn file cannot run in the simulator. Add the ONNX file that it was made from to --model.'
        plan.give_up(plan.backend_steps, unbuilt, reason, crashed=False)
        return
    with Worker(job.settings.rknn_python) as worker:
        rknn.check_settings(job, worker)
        recipe = _recipe(job, rknn_file, onnx_file, scratch)
        if isinstance(recipe, str):
            plan.give_up(plan.backend_steps, unbuilt, recipe, crashed=False)
            return
        build, host_normalises = recipe
        with recording_a_crash(plan, plan.backend_steps, unbuilt), job.run.terminal.step('Rebuilding the RKNN model'):
            simulator = Simulator(worker, build)
        model = ConvertedModel(RUNTIME, build.precision, [rknn_file], onnx_file, simulator, True, host_normalises)
        plan.run_after(plan.backend_steps, model)


def _recipe(job: Job, rknn_file: Path, onnx_file: Path, scratch: Path) -> tuple[RknnBuild, bool] | str:
    """Return how to rebuild the file, or the reason why no rebuild can stand for it."""
    record = rknn.find_record(rknn_file)
    if record and record.onnx_sha256 != file_digest(onnx_file):
        return f'{rknn_file.name} was not made from {onnx_file.name} as it is now, so a rebuild would be another model.'
    if record and all(file.is_file() for row in record.build.calibration for file in row):
        job.run.notice(f'{rknn_file.name} is rebuilt with the settings and calibration recorded when it was made.')
        return record.build.model_copy(update={'onnx_file': onnx_file}), record.host_normalises
    calibration = rknn.configured_calibration(job.deployment.deploy_cfg)
    if job.deployment.backend_precision == 'int8' and not calibration and not job.settings.quant_image_dir:
        return 'An int8 model cannot be rebuilt without its calibration images. Give them with --quant-image-dir.'
    return rknn.plan_build(job, onnx_file, calibration, scratch, inject_normalisation=True)
