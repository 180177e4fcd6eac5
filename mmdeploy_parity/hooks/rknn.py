"""Take over mmdeploy's RKNN conversion and wrapper, for the deploy configs that ask for the stages.

Hooks cannot do this. ``RKNNManager`` calls ``onnx2rknn`` past the pipeline manager, that function drops the only
build that can be simulated, and ``RKNNWrapper`` always asks for a board.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from mmdeploy.backend.rknn import RKNNManager
from mmdeploy.utils import get_common_config, get_root_logger
from mmengine import Config

from mmdeploy_parity.errors import InputError
from mmdeploy_parity.files import absolute, file_digest
from mmdeploy_parity.hooks.handover import find_handover, open_plan, participating
from mmdeploy_parity.models.host import EngineWrapper
from mmdeploy_parity.runtimes.rknn.backend import RknnBackend
from mmdeploy_parity.runtimes.rknn.record import find_record
from mmdeploy_parity.runtimes.rknn.toolkit.client import Worker
from mmdeploy_parity.runtimes.rknn.toolkit.simulator import Simulator
from mmdeploy_parity.stages.job import read_settings
from mmdeploy_parity.store.work_dir import WorkDir
from mmdeploy_parity.upstream import mmdeploy_fixes


def _convert_and_check(
    onnx_file: Path, rknn_file: Path, deploy_cfg: Config, model_cfg: Any = None, dataset_file: str | None = None
) -> None:
    work_dir = WorkDir(onnx_file.parent)
    handover = find_handover(read_settings(deploy_cfg), work_dir, WorkDir(rknn_file.parent), model_cfg=model_cfg)
    with open_plan(deploy_cfg, work_dir, handover) as plan:
        backend = cast(RknnBackend, plan.backend)
        plan.job.run.expect(plan.backend_steps)
        backend.refuse_settings()
        calibration = backend.configured_calibration(dataset_file)
        # Calibration images pass through the pipeline without mean and std, so the model has to hold them.
        uses_own_calibration = plan.job.settings.quant_image_dir and 'mean_values' not in get_common_config(deploy_cfg)
        inject = model_cfg is not None or bool(uses_own_calibration)
        with plan.recording_a_crash(plan.backend_steps, backend.unconverted()):
            model = backend.convert_file(onnx_file, rknn_file, calibration, inject_normalisation=inject)
        plan.run_after(plan.backend_steps, model)


def onnx2rknn(
    onnx_model: str, output_path: str, deploy_cfg: Any, model_cfg: Any = None, dataset_file: Any = None, **kwargs: Any
) -> None:
    """What ``mmdeploy.apis.rknn.onnx2rknn`` runs once the hooks are in."""
    config = participating(deploy_cfg)
    if config is None:
        from mmdeploy.backend.rknn.onnx2rknn import onnx2rknn as stock

        stock(onnx_model, output_path, deploy_cfg, model_cfg, dataset_file, **kwargs)
    else:
        _convert_and_check(absolute(onnx_model), absolute(output_path), config, model_cfg, dataset_file)


class SimulatingManager(RKNNManager):
    """mmdeploy's RKNN backend, with the stages after the conversion and the simulator in place of a board."""

    @classmethod
    def to_backend(
        cls, ir_files: Sequence[str], work_dir: str, deploy_cfg: Any, *args: Any, **kwargs: Any
    ) -> list[str]:
        config = participating(deploy_cfg)
        if config is None:
            return super().to_backend(ir_files, work_dir, deploy_cfg, *args, **kwargs)
        rknn_files = [Path(work_dir, f'{Path(file).stem}.rknn') for file in ir_files]
        for onnx_file, rknn_file in zip(ir_files, rknn_files):
            _convert_and_check(absolute(onnx_file), absolute(rknn_file), config)
        return list(map(str, rknn_files))

    @classmethod
    def build_wrapper(
        cls,
        backend_files: Sequence[str],
        device: str = 'cpu',
        input_names: Sequence[str] | None = None,
        output_names: Sequence[str] | None = None,
        deploy_cfg: Any = None,
        **kwargs: Any,
    ) -> Any:
        config = participating(deploy_cfg)
        if config is None:
            return super().build_wrapper(backend_files, device, input_names, output_names, deploy_cfg, **kwargs)
        rknn_file = absolute(backend_files[0])
        record = find_record(rknn_file)
        if (
            not record
            or not record.build.onnx_file.is_file()
            or file_digest(record.build.onnx_file) != record.onnx_sha256
        ):
            raise InputError(
                f'{rknn_file} cannot be simulated: it, or the ONNX file it came from, is not from a conversion with '
                'the parity stages. Convert again or, to run it on a board, use a deploy config without them.'
            )
        get_root_logger().warning(f'{rknn_file} runs as a rebuild in the RKNN simulator, not on a board.')
        worker = Worker(read_settings(config).rknn_python)
        wrapper = EngineWrapper(Simulator(worker, record.build), output_names)
        weakref.finalize(wrapper, worker.close)
        return wrapper


def install() -> None:
    mmdeploy_fixes.replace_backend_manager('rknn', SimulatingManager)
    mmdeploy_fixes.let_deploy_script_find_a_mean()
    mmdeploy_fixes.replace_onnx2rknn(onnx2rknn)
