"""The stage that runs the converted model in mmdeploy's SDK."""

from __future__ import annotations

import importlib.util
import shutil
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from mmdeploy_parity.check.interfaces import ConvertedModel, Task
from mmdeploy_parity.errors import InputError
from mmdeploy_parity.models import export
from mmdeploy_parity.programs.process import ProgramProcess
from mmdeploy_parity.programs.sdk import model as sdk
from mmdeploy_parity.programs.sdk import sdk_files
from mmdeploy_parity.runtimes import onnxruntime
from mmdeploy_parity.stages.job import Job
from mmdeploy_parity.stages.programs import sdk_model
from mmdeploy_parity.stages.shipped import ShippedStage, programs_of

NOT_CHECKED = "mmdeploy's SDK, which has its own pre- and post-processing."
PAD_CRASH = "The SDK crashes on Pad's pad_val=dict(img=number). Write three numbers, or run with --fix."


class SdkStage(ShippedStage):
    runtime = sdk.RUNTIME
    flag = '--sdk'

    def refuse(self, job: Job) -> None:
        super().refuse(job)
        if job.deployment.backend != onnxruntime.RUNTIME or job.deployment.is_partitioned:
            raise InputError(
                '--sdk runs whole ONNX Runtime models only. Run the SDK yourself, and give its detections to --results.'
            )
        if importlib.util.find_spec('mmdeploy_runtime') is None:
            raise InputError('--sdk needs the SDK. Install it: pip install --no-deps mmdeploy-runtime==1.3.1')

    def open(self, job: Job, model: ConvertedModel, stack: ExitStack) -> ConvertedModel:
        file = model.files[0]
        folder = file.parent
        if file in sdk_files.model_files(folder):
            job.run.depend_on("the SDK's pipeline", folder / sdk_files.PIPELINE, is_input=False)
        else:
            job.run.notice(f"The SDK's files are not beside {file.name}, so it ran with those that --dump-info writes.")
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix='mmdeploy_parity_')))
            export.dump_info(job.deployment, folder)
            shutil.copyfile(file, sdk_files.model_files(folder)[0])
        job.sdk_pipeline = sdk_files.read_pipeline(folder)
        if sdk_files.has_bare_pad_colour(job.sdk_pipeline):
            job.run.notice(PAD_CRASH)
        task = job.codebase_task
        if warning := task and task.sdk_crash_warning(job.sdk_pipeline):
            job.run.notice(warning)
        entry = replace(sdk.ENTRY, function=task.codebase.sdk_function) if task else sdk.ENTRY
        worker = stack.enter_context(ProgramProcess(entry, 'the SDK', job.settings.app_seconds, watches=False))
        if task:
            return sdk_model(worker, task.codebase, folder, model)
        return sdk.SdkModel(worker, folder, model, job.deployment, programs_of(job))

    def hosted_task(self, job: Job) -> Task | None:
        return job.codebase_task and job.codebase_task.hosted_by('sdk', job.sdk_pipeline)
