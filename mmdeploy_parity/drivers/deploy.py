"""Convert a model as mmdeploy's ``tools/deploy.py`` does, with the stages after each step."""

from __future__ import annotations

import json
import shutil
from pathlib import Path

from mmdeploy_parity.check.interfaces import ConvertedModel
from mmdeploy_parity.errors import ConversionError
from mmdeploy_parity.explain.causes.base import Repair
from mmdeploy_parity.explain.causes.crashes import Crash, expected_crash
from mmdeploy_parity.explain.causes.opset import OpsetTooLow, wanted_opset
from mmdeploy_parity.files import replacing, write_text
from mmdeploy_parity.models import export
from mmdeploy_parity.programs.sdk import sdk_files
from mmdeploy_parity.runtimes import onnxruntime
from mmdeploy_parity.runtimes.backend import DeployOptions
from mmdeploy_parity.runtimes.onnxruntime import OnnxModel
from mmdeploy_parity.stages.handout import withdraw_script
from mmdeploy_parity.stages.job import Job
from mmdeploy_parity.stages.plan import Plan
from mmdeploy_parity.store.work_dir import WorkDir

UNEXPORTED = ConvertedModel(onnxruntime.RUNTIME, 'fp32', [])


def written_names(job: Job, options: DeployOptions) -> list[str]:
    """Return the names of the files that `deploy` is known to write."""
    exported = export.exported_names(job.deployment, dump_info=options.dump_info or job.settings.sdk)
    return [*exported, *job.new_backend().written_names(exported)]


def deploy(job: Job, image: Path, work_dir: WorkDir, options: DeployOptions, *, graph: Path | None = None) -> None:
    """Convert and check. The results are in the job's report, those of a step that crashed too.

    Args:
        graph: An edited copy of the ONNX file that the export gives, to go on with in its place.
    """
    job.work_dir = work_dir
    job.dumps_info = options.dump_info or job.settings.sdk
    with job.new_backend() as backend:
        backend.refuse_to_convert(options)
        plan = Plan(job, backend)
        job.run.expect(plan.steps)
        backend.refuse_settings()
        job.run.files.inputs.protect(work_dir.path / name for name in written_names(job, options))
        plan.prepare()
        backend.enter_context(work_dir.claim())
        with plan.recording_a_crash(['torch2onnx'], UNEXPORTED), job.run.terminal.step('Exporting the model'):
            ir_files = _export(job, image, work_dir)
        if graph:
            with replacing(ir_files[0]) as partial:
                shutil.copyfile(graph, partial)
        if 'torch2onnx' in plan.steps:
            plan.run_after(['torch2onnx'], OnnxModel(ir_files))
        with plan.recording_a_crash(plan.backend_steps, backend.unconverted()):
            for model in backend.convert(ir_files, work_dir, options):
                if plan.backend_steps:
                    plan.run_after(plan.backend_steps, model)


def _export(job: Job, image: Path, work_dir: WorkDir) -> list[Path]:
    try:
        if job.dumps_info:
            export.dump_info(job.deployment, work_dir.path)
        if job.dumps_info and job.is_repair and job.support:
            _mend_pipeline(job, work_dir.path)
        return export.export_ir(job.deployment, image, work_dir.path, lambda: withdraw_script(job))
    except ConversionError as error:
        job.crash = _explain_crash(job, str(error))
        if job.crash is None:
            raise
        raise ConversionError(job.crash.message) from error


def _explain_crash(job: Job, message: str) -> Crash | None:
    opset = wanted_opset(message)
    if opset and opset > job.deployment.ir_config.get('opset_version', 11):
        repair = Repair({f'{job.deployment.ir_section}.opset_version': opset})
        return Crash(f'{message} {OpsetTooLow.advice}', OpsetTooLow.id, repair)
    if job.deployment.is_detector:
        return expected_crash(job.export)
    task = job.codebase_task
    return task.explain_crash(message, job.export_image) if task and job.export_image else None


def _mend_pipeline(job: Job, folder: Path) -> None:
    """A repair can rest on settings that the SDK would lose, such as the colour of a letterbox."""
    pipeline = sdk_files.read_pipeline(folder)
    task = job.codebase_task
    job.pipeline_changes = task.mend_pipeline(pipeline) if task else sdk_files.mend_pipeline(pipeline, job.deployment)
    if job.pipeline_changes:
        write_text(folder / sdk_files.PIPELINE, json.dumps(pipeline, indent=4))
