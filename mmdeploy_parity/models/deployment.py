"""A model and the way it is to be deployed: two configs and a checkpoint."""

from __future__ import annotations

import importlib.util
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from mmdeploy.apis import build_task_processor
from mmdeploy.utils import (
    get_backend,
    get_codebase,
    get_input_shape,
    get_ir_config,
    get_partition_config,
    is_dynamic_shape,
)
from mmengine import Config

from mmdeploy_parity.errors import InputError, describe
from mmdeploy_parity.files import require_file
from mmdeploy_parity.models.precision import backend_precision
from mmdeploy_parity.settings import Precision
from mmdeploy_parity.upstream import mmdeploy_fixes, mmdet_fixes
from mmdeploy_parity.upstream.config_files import load_config
from mmdeploy_parity.upstream.mmdeploy_fixes import (
    private_copy,
    supply_test_pipeline,
)

_ORDER = 'The order is: deploy config, model config, checkpoint.'
_DETECTION_CODEBASES = ('mmdet', 'mmyolo')


def read_config(source: str | Path | Config, role: str) -> Config:
    """Load a config file, or copy a config that is already loaded."""
    if isinstance(source, dict):
        source = Config(source)
    if isinstance(source, Config):
        return private_copy(source)
    path = require_file(source, role)
    if path.suffix not in ('.py', '.json', '.yaml', '.yml'):
        raise InputError(f'The {role} must be a .py, .json or .yaml file, not {source}. {_ORDER}')
    return load_config(path, role)


def _require_mmyolo_on_both_sides(deploy_cfg: Config, model_cfg: Config) -> None:
    """mmyolo's heads have rewriters and a registry of their own, which only its codebase brings."""
    codebase = get_codebase(deploy_cfg).value
    if codebase == 'mmyolo' and importlib.util.find_spec('mmyolo') is None:
        raise InputError('The deploy config is for mmyolo, which is not installed. Run: pip install mmyolo')
    lacks_codebase = codebase == 'mmdet' and model_cfg.get('default_scope') == 'mmyolo'
    lacks_module = codebase == 'mmyolo' and not deploy_cfg.codebase_config.get('module')
    if lacks_codebase or lacks_module:
        raise InputError(
            "A model of mmyolo's needs codebase_config = dict(type='mmyolo', module=['mmyolo.deploy']) in the deploy "
            'config, as in configs/onnxruntime_mmyolo.py.'
        )


def _require_device(device: str) -> None:
    try:
        torch.zeros(1, device=device).cpu()
    except Exception as error:  # Each kind of device has its own way to be absent.
        raise InputError(f'PyTorch cannot use the device {device!r} ({describe(error)}). Try --device cpu.') from None


@dataclass(frozen=True)
class Deployment:
    """Everything that defines a conversion. The configs are never edited: mmdeploy gets copies."""

    deploy_cfg: Config
    model_cfg: Config
    checkpoint: str
    device: str = 'cpu'
    notices: list[str] = field(default_factory=list)

    @classmethod
    def load(
        cls,
        deploy_cfg: str | Path | Config,
        model_cfg: str | Path | Config,
        checkpoint: str | Path,
        device: str = 'cpu',
    ) -> Deployment:
        """Read and check the configs."""
        deploy, model = read_config(deploy_cfg, 'deploy config'), read_config(model_cfg, 'model config')
        for key in ('backend_config', 'codebase_config'):
            if key not in deploy:
                raise InputError(f'The deploy config has no {key}. {_ORDER}')
        if not get_ir_config(deploy).get('save_file'):
            raise InputError('The deploy config needs an onnx_config or ir_config with a save_file.')
        if 'model' not in model:
            raise InputError(f'The model config has no "model". {_ORDER}')
        try:
            get_backend(deploy), get_codebase(deploy), get_input_shape(deploy)
        except (AssertionError, KeyError) as error:
            raise InputError(f'mmdeploy refuses the deploy config: {error}') from error
        _require_mmyolo_on_both_sides(deploy, model)
        # mmengine also loads from addresses such as https:// and open-mmlab://.
        weights = str(checkpoint) if '://' in str(checkpoint) else str(require_file(checkpoint, 'checkpoint'))
        _require_device(device)
        mmdeploy_fixes.install()
        deployment = cls(deploy, model, weights, device)
        if torch.device(device).type != 'cpu' and deployment.backend in ('onnxruntime', 'rknn'):
            deployment.notices.append(f'Only PyTorch runs on {device}. The converted model is checked on the CPU.')
        # mmdeploy reads a pose model's pipeline from the dataloader.
        if supply_test_pipeline(model) and deployment.codebase != 'mmpose':
            deployment.notices.append("The model config has no test_pipeline, so the test dataloader's was used.")
        elif deployment.is_detector and 'test_pipeline' not in model:
            raise InputError('The model config needs a test_pipeline or a test_dataloader with a pipeline.')
        if deployment.is_detector:
            mmdeploy_fixes.drop_panoptic_annotations(model)
        return deployment

    @property
    def backend(self) -> str:
        return get_backend(self.deploy_cfg).value

    @property
    def backend_precision(self) -> Precision:
        return backend_precision(self.backend, self.deploy_cfg.backend_config)

    @property
    def ir_config(self) -> dict[str, Any]:
        return get_ir_config(self.deploy_cfg)

    @property
    def ir_section(self) -> str:
        """The key of the deploy config that holds `ir_config`."""
        return 'ir_config' if 'ir_config' in self.deploy_cfg else 'onnx_config'

    @property
    def input_shape(self) -> tuple[int, int] | None:
        """The fixed ``(width, height)`` of the export, if it has one."""
        shape = get_input_shape(self.deploy_cfg)
        return None if shape is None else (shape[0], shape[1])

    @property
    def codebase(self) -> str:
        return get_codebase(self.deploy_cfg).value

    @property
    def has_dynamic_shape(self) -> bool:
        return is_dynamic_shape(self.deploy_cfg)

    @property
    def is_detector(self) -> bool:
        return get_codebase(self.deploy_cfg).value in _DETECTION_CODEBASES

    @property
    def is_partitioned(self) -> bool:
        return get_partition_config(self.deploy_cfg) is not None

    @property
    def decodes_on_host(self) -> bool:
        """Whether the converted model stops short of detections, and mmdeploy's RKNNModel does the rest."""
        partition = get_partition_config(self.deploy_cfg)
        kind = partition.get('type') if partition else self.deploy_cfg.codebase_config.get('model_type')
        return kind == 'rknn'

    @cached_property
    def task(self) -> Any:
        """mmdeploy's task processor. Building it registers the codebase's modules and rewriters."""
        return self.new_task(private_copy(self.deploy_cfg), private_copy(self.model_cfg))

    def new_task(self, deploy_cfg: Config, model_cfg: Config) -> Any:
        task = build_task_processor(model_cfg, deploy_cfg, self.device)
        if self.is_detector:
            mmdet_fixes.install()
        return task
