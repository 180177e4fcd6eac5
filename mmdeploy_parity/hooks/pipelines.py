"""Hooks on mmdeploy's export and ``to_backend`` pipelines.

An output hook gets only the return value, so each pair of hooks is two methods of one object that keeps the
arguments. mmdeploy pickles that object into the process that runs the step.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mmdeploy.apis import torch2onnx, torch2torchscript
from mmdeploy.apis.core import PIPELINE_MANAGER
from mmdeploy.apis.utils import to_backend
from mmengine import Config

from mmdeploy_parity.drivers.deploy import UNEXPORTED
from mmdeploy_parity.errors import ParityError
from mmdeploy_parity.files import absolute
from mmdeploy_parity.hooks.handover import (
    Handover,
    find_handover,
    open_plan,
    participating,
    record_export,
    report_folder,
)
from mmdeploy_parity.hooks.script import end_script_unless_passed
from mmdeploy_parity.models import export
from mmdeploy_parity.runtimes.backend import returned_files
from mmdeploy_parity.runtimes.backends import backend_type
from mmdeploy_parity.runtimes.onnxruntime import OnnxModel
from mmdeploy_parity.settings import Step
from mmdeploy_parity.stages.handout import withdraw_script
from mmdeploy_parity.stages.job import read_settings
from mmdeploy_parity.store.work_dir import WorkDir
from mmdeploy_parity.upstream.mmdeploy_fixes import private_copy, reset_marks, wrap_pipeline


def _bind(function: Callable, args: tuple, kwargs: dict) -> dict[str, Any]:
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)


class ExportHooks:
    """Check the settings before ``torch2onnx`` or ``torch2torchscript``, and run the ONNX stages after it."""

    def __init__(self) -> None:
        self._call: tuple[Config, WorkDir, Handover, str] | None = None

    def before(self, *args: Any, **kwargs: Any) -> tuple[tuple, dict]:
        self._call = None
        call = _bind(torch2onnx, args, kwargs)
        deploy_cfg = participating(call['deploy_cfg'])
        if deploy_cfg is None:
            return args, kwargs
        work_dir = WorkDir(absolute(call['work_dir']))
        handover = record_export(work_dir, call['img'], call['model_cfg'], call['model_checkpoint'], call['device'])
        with open_plan(deploy_cfg, work_dir, handover, summarise=False) as plan:
            job = plan.job
            job.run.expect(plan.steps)
            plan.backend.refuse_settings()
            plan.prepare()
            withdraw_script(job)
        self._call = deploy_cfg, work_dir, handover, call['save_file']
        reset_marks()
        # The export edits the model config's pipeline, which would change the reference of the caller's next export.
        return (), {**call, 'model_cfg': private_copy(job.deployment.model_cfg)}

    def after(self, result: Any) -> Any:
        call, self._call = self._call, None
        if call is None:
            return result
        deploy_cfg, work_dir, handover, save_file = call
        with open_plan(deploy_cfg, work_dir, handover) as plan:
            if 'torch2onnx' in plan.steps:
                # mmdeploy partitions only after this hook, and ONNX Runtime rejects the marks in the whole export.
                exported = export.exported_file(work_dir.path, save_file)
                files = export.partition(plan.job.deployment, exported, work_dir.private)
                plan.run_after(['torch2onnx'], OnnxModel(files))
        return result


class BackendHooks:
    """Run the backend's stages after ``to_backend``, and end ``tools/deploy.py`` unless the run has passed."""

    def __init__(self) -> None:
        self._call: tuple[Config, WorkDir, Path | None] | None = None

    def before(self, *args: Any, **kwargs: Any) -> tuple[tuple, dict]:
        self._call = None
        call = _bind(to_backend, args, kwargs)
        deploy_cfg = participating(call['deploy_cfg'])
        if deploy_cfg is None:
            return args, kwargs
        work_dir, onnx_file = WorkDir(absolute(call['work_dir'])), None
        if not backend_type(deploy_cfg.backend_config.type).runs_stages_itself:
            handover = find_handover(read_settings(deploy_cfg), work_dir)
            with open_plan(deploy_cfg, work_dir, handover, summarise=False) as plan:
                plan.job.run.expect(plan.backend_steps)
                onnx_file = plan.backend.keep_export(list(map(absolute, call['ir_files'])), work_dir)
        self._call = deploy_cfg, work_dir, onnx_file
        return args, kwargs

    def after(self, files: Any) -> Any:
        call, self._call = self._call, None
        if call is None:
            return files
        deploy_cfg, work_dir, onnx_file = call
        settings = read_settings(deploy_cfg)
        folder = report_folder(deploy_cfg, work_dir)
        if 'to_backend' in folder.load_report().pending:
            with open_plan(deploy_cfg, work_dir, find_handover(settings, work_dir)) as plan:
                model = plan.backend.model_of(returned_files(files), onnx_file)
                plan.run_after(plan.backend_steps, model)
        end_script_unless_passed(folder)
        return files


def _reporting_a_crash(step: Callable) -> Callable:
    """Put the crash of an export or of a backend's conversion into the report, as the commands do."""

    @functools.wraps(step)
    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            return step(*args, **kwargs)
        except ParityError:  # From the RKNN manager, which has reported it.
            raise
        except Exception:
            call = _bind(step, args, kwargs)
            deploy_cfg = participating(call['deploy_cfg'])
            if deploy_cfg is None:
                raise
            work_dir = WorkDir(absolute(call['work_dir']))
            with open_plan(deploy_cfg, work_dir, find_handover(read_settings(deploy_cfg), work_dir)) as plan:
                steps: list[Step] = ['torch2onnx']
                model = UNEXPORTED
                if step.__name__ == 'to_backend':
                    steps, model = plan.backend_steps, plan.backend.unconverted()
                with plan.recording_a_crash(steps, model), export.converting(step.__name__):
                    raise

    return run


def install() -> None:
    hooks: list[tuple[Callable, ExportHooks | BackendHooks]] = [
        (torch2onnx, ExportHooks()),
        (torch2torchscript, ExportHooks()),
        (to_backend, BackendHooks()),
    ]
    for pipeline, pair in hooks:
        PIPELINE_MANAGER.get_input_hooks(pipeline).append(pair.before)
        PIPELINE_MANAGER.get_output_hooks(pipeline).append(pair.after)
        wrap_pipeline(pipeline, _reporting_a_crash)
