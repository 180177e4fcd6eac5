"""Convert a model as mmdeploy's ``tools/deploy.py`` does, with the stages after each step."""

from __future__ import annotations

import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from mmdeploy.apis.utils import to_backend
from mmdeploy.backend.base import get_backend_manager

from mmdeploy_parity.errors import ConversionError, InputError, ToolkitError
from mmdeploy_parity.explain.causes.crashes import foretell_crash
from mmdeploy_parity.files import replacing
from mmdeploy_parity.runners import export
from mmdeploy_parity.runtimes.rknn.toolkit.client import Worker
from mmdeploy_parity.runtimes.rknn.toolkit.simulator import RUNTIME
from mmdeploy_parity.settings import Step
from mmdeploy_parity.stages import rknn
from mmdeploy_parity.stages.base import ONNX_RUNTIME, ConvertedModel
from mmdeploy_parity.stages.job import Job
from mmdeploy_parity.stages.plan import Plan
from mmdeploy_parity.store.work_dir import WorkDir


@dataclass(frozen=True)
class DeployOptions:
    """The flags of ``tools/deploy.py`` that only pass through to mmdeploy."""

    dump_info: bool = False
    quant: bool = False
    calib_dataset_cfg: str | None = None
    log_level: int = logging.INFO
    uri: str | None = None


def deploy(job: Job, image: Path, work_dir: WorkDir, options: DeployOptions, *, graph: Path | None = None) -> None:
    """Convert and check. The results are in the job's report, those of a step that crashed too.

    Args:
        graph: An edited copy of the ONNX file that the export gives, to go on with in its place.
    """
    deployment, terminal = job.deployment, job.run.terminal
    if deployment.backend == 'vacc' or (deployment.backend == 'ncnn' and options.quant):
        raise InputError(
            f"This {deployment.backend} conversion needs scripts from mmdeploy's repository. Run its tools/deploy.py "
            "with custom_imports = dict(imports=['mmdeploy_parity.hooks']) in the deploy config."
        )
    # The RKNN toolkit may live in another interpreter, so its worker has the word on that.
    if deployment.backend != 'rknn' and not get_backend_manager(deployment.backend).is_available():
        raise InputError(f'The deploy config is for {deployment.backend}, which mmdeploy cannot find. Install it.')
    plan = Plan(job)
    job.run.expect(plan.steps)
    with ExitStack() as stack:
        worker = stack.enter_context(Worker(job.settings.rknn_python)) if deployment.backend == 'rknn' else None
        if worker:
            rknn.check_settings(job, worker)
        plan.prepare()
        stack.enter_context(work_dir.claim())
        unexported = ConvertedModel(ONNX_RUNTIME, 'fp32', [])
        with recording_a_crash(plan, ['torch2onnx'], unexported), terminal.step('Exporting the model'):
            ir_files = _export(job, image, work_dir, options)
        if graph:
            with replacing(ir_files[0]) as partial:
                shutil.copyfile(graph, partial)
        if 'torch2onnx' in plan.steps:
            plan.run_after(['torch2onnx'], export.onnx_model(ir_files))
        if worker:
            calibration = rknn.configured_calibration(deployment.deploy_cfg) or [[image]]
            for onnx_file in ir_files:
                deploy_to_rknn(plan, worker, onnx_file, onnx_file.with_suffix('.rknn'), calibration)
        else:
            _deploy_to_backend(plan, ir_files, work_dir, options)


def _export(job: Job, image: Path, work_dir: WorkDir, options: DeployOptions) -> list[Path]:
    try:
        if options.dump_info:
            export.dump_info(job.deployment, work_dir.path)
        return export.export_ir(job.deployment, image, work_dir.path)
    except ConversionError as error:
        crash = foretell_crash(job.export) if job.deployment.is_detector else None
        if crash is None:
            raise
        raise ConversionError(crash.message) from error


@contextmanager
def recording_a_crash(plan: Plan, steps: Sequence[Step], model: ConvertedModel) -> Iterator[None]:
    """Make the stages after a conversion step inconclusive if that step crashes."""
    try:
        yield
    except (ConversionError, ToolkitError) as error:
        plan.give_up(steps, model, plan.job.run.explain_error(error), crashed=True)
        raise


def deploy_to_rknn(
    plan: Plan,
    worker: Worker,
    onnx_file: Path,
    rknn_file: Path,
    calibration: Sequence[list[Path]],
    *,
    inject_normalisation: bool = True,
) -> None:
    """Convert one ONNX file, and run the stages on the live build."""
    job = plan.job
    scratch = WorkDir(rknn_file.parent).private
    build, host_normalises = rknn.plan_build(
        job, onnx_file, calibration, scratch, inject_normalisation=inject_normalisation
    )
    with recording_a_crash(plan, plan.backend_steps, ConvertedModel(RUNTIME, build.precision, [])):
        model = rknn.convert(job, worker, build, host_normalises, rknn_file)
    plan.run_after(plan.backend_steps, model)


def _deploy_to_backend(plan: Plan, ir_files: Sequence[Path], work_dir: WorkDir, options: DeployOptions) -> None:
    deployment = plan.job.deployment
    onnx_file = export.keep_onnx(deployment, ir_files, work_dir)
    with recording_a_crash(plan, plan.backend_steps, export.backend_model(deployment, [], onnx_file)):
        export.write_calibration_data(deployment, work_dir.path, options.calib_dataset_cfg)
        with export.converting('to_backend'):
            if deployment.backend == 'ascend' and options.dump_info:
                from mmdeploy.backend.ascend import update_sdk_pipeline

                update_sdk_pipeline(str(work_dir.path))
            files = to_backend(
                deployment.backend,
                list(map(str, ir_files)),
                work_dir=str(work_dir.path),
                deploy_cfg=export.stock_deploy_cfg(deployment),
                log_level=options.log_level,
                device=deployment.device,
                **({'uri': options.uri} if options.uri else {}),
            )
    if plan.backend_steps:
        plan.run_after(plan.backend_steps, export.backend_model(deployment, files, onnx_file))
