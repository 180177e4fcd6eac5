"""mmdeploy's own pre- and post-processing around any engine."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmdeploy.backend.base import BaseWrapper, get_backend_manager
from mmdeploy.utils import get_ir_config

from mmdeploy_parity.detections import Detections
from mmdeploy_parity.errors import InputError, MalformedOutputError, RunnerError, describe
from mmdeploy_parity.models.deployment import Deployment
from mmdeploy_parity.models.engine import Engine
from mmdeploy_parity.models.instances import NmsWatcher, to_detections
from mmdeploy_parity.models.preprocessing import Batch, Pipelines, deployed_steps, pipeline_error
from mmdeploy_parity.samples.images import ImageSample
from mmdeploy_parity.upstream import mmdet_fixes
from mmdeploy_parity.upstream.mmdeploy_fixes import private_copy, supply_preprocessor, wrappers_built_by

_PARTITION_CONFIGS = dict(
    RTMDetSepBNHead='rknn_int8_rtmdet.py', YOLOV3Head='rknn_int8_yolov3.py', YOLOXHead='rknn_int8_yolox.py'
)


class EngineWrapper(BaseWrapper):
    """Presents an engine to mmdeploy as a backend wrapper."""

    def __init__(self, engine: Engine | None, output_names: Sequence[str] | None):
        super().__init__(output_names)
        self.engine = engine

    def forward(self, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        if self.engine is None:
            raise RunnerError('The wrapper has no engine.')
        outputs = self.engine([tensor.cpu().numpy() for tensor in inputs.values()])
        names = self.output_names or [f'#{index}' for index in range(len(outputs))]
        if len(names) != len(outputs):
            raise RunnerError(
                f'The model has {len(outputs)} outputs, but output_names in the deploy config lists {len(names)}. '
                'Give a name for each.'
            )
        # mmdeploy's post-processing raises on the boolean masks that its own export can give.
        outputs = [output.astype(np.uint8) if output.dtype == bool else output for output in outputs]
        # Copies, because mmdeploy's post-processing works in place.
        return {name: torch.tensor(output) for name, output in zip(names, outputs)}


class HostModel:
    """mmdeploy's backend model for a deployment, with the backend left open.

    Args:
        normalises: Whether the host applies mean and std. An int8 RKNN model does that itself.
    """

    def __init__(self, deployment: Deployment, *, normalises: bool = True):
        deploy_cfg, model_cfg = private_copy(deployment.deploy_cfg), private_copy(deployment.model_cfg)
        if deployment.is_detector and deployment.decodes_on_host:
            deploy_cfg.backend_config.type = 'rknn'  # RKNNModel refuses to post-process for another backend.
            require_host_head(deployment)
            if _is_unknown_to_mmdeploy(deployment):
                get_ir_config(deploy_cfg)['output_names'] = None
            mmdet_fixes.disguise_head(model_cfg)
        supply_preprocessor(model_cfg, deployment.codebase)
        self._deployment = deployment
        self._wrappers: list[EngineWrapper] = []
        self.task = deployment.new_task(deploy_cfg, model_cfg)
        with wrappers_built_by(self._build_wrapper):
            updater = None if normalises else _without_normalisation
            self._model = self.task.build_backend_model(['', ''], data_preprocessor_updater=updater)
        if len(self._wrappers) != 1:
            raise InputError('A model that is partitioned into several files cannot be checked. Use one partition.')

    def _build_wrapper(self, *_: Any, output_names: Sequence[str] | None = None, **__: Any) -> EngineWrapper:
        self._wrappers.append(EngineWrapper(None, output_names))
        return self._wrappers[-1]

    @property
    def onnx_output_names(self) -> Sequence[str] | None:
        """The outputs to ask an ONNX file for. mmdeploy reads those of a partition or an RKNN model by position."""
        by_position = self._deployment.is_partitioned or self._deployment.decodes_on_host
        return None if by_position else self._wrappers[0].output_names

    def preprocess(self, batch: Batch) -> dict[str, Any]:
        """Return the tensor that the converted model is fed, under "inputs", with its "data_samples"."""
        return self._model.data_preprocessor(batch, False)

    def feed(self, image: ImageSample) -> list[np.ndarray]:
        """Return the tensors that the converted model is fed for an image, as any codebase makes them."""
        image.read()
        try:
            batch, _ = self.task.create_input(str(image.path), self._deployment.input_shape)
        except Exception as error:  # A transform is code, and can raise anything.
            raise pipeline_error(image, error) from error
        return input_arrays(self.preprocess(batch)['inputs'])

    def predict(self, batch: Batch, engine: Engine) -> list[Any]:
        self._wrappers[0].engine = engine
        with torch.no_grad():
            return self._model.test_step(batch)

    def open_backend(self, files: Sequence[Path]) -> Engine:
        """Load converted files through mmdeploy's manager for the deployment's backend."""
        deployment, output_names = self._deployment, self._wrappers[0].output_names
        input_names = deployment.ir_config.get('input_names') or ['input']
        try:
            wrapper = get_backend_manager(deployment.backend).build_wrapper(
                list(map(str, files)), deployment.device, input_names, output_names, private_copy(deployment.deploy_cfg)
            )
        except Exception as error:
            raise RunnerError(f'{deployment.backend} cannot load the model: {describe(error)}') from error

        def run(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
            tensors = (torch.from_numpy(array).to(deployment.device) for array in inputs)
            outputs = wrapper(dict(zip(input_names, tensors)))
            found = [outputs[name] for name in output_names or outputs]
            # ncnn gives None for a list of detections that is empty.
            return [np.zeros((1, 0, 6), np.float32) if one is None else one.detach().cpu().numpy() for one in found]

        return run


def input_arrays(tensors: Any) -> list[np.ndarray]:
    """Return a model's one input, or its several, as a list."""
    return [tensor.cpu().numpy() for tensor in ([tensors] if isinstance(tensors, torch.Tensor) else tensors)]


def require_host_head(deployment: Deployment) -> None:
    """Refuse a detector whose raw outputs mmdeploy cannot turn into detections."""
    deployment.task  # noqa: B018 - registers mmdet's heads
    kind = mmdet_fixes.host_head_type(deployment.model_cfg)
    if kind is None:
        raise InputError(
            f'There is no RKNN post-processing for this {deployment.model_cfg.model.type}. There is for the box '
            'heads of RTMDet, YOLOX, YOLOv3, YOLOv5 to YOLOv8, RetinaNet, FSAF and SSD.'
        )
    is_mmyolo = mmdet_fixes.has_mmyolo_head(deployment.model_cfg)
    if kind in _PARTITION_CONFIGS and not (deployment.is_partitioned or is_mmyolo):
        raise InputError(
            "The export of this head ends in NMS, which RKNN cannot run, so the model must be cut at the head's raw "
            f'outputs. Add the partition_config of configs/{_PARTITION_CONFIGS[kind]} to the deploy config.'
        )


def _is_unknown_to_mmdeploy(deployment: Deployment) -> bool:
    """mmyolo's RKNN configs name YOLOv5's three outputs. Its other heads have more, and are read by position."""
    is_mmyolo = mmdet_fixes.has_mmyolo_head(deployment.model_cfg)
    return is_mmyolo and mmdet_fixes.host_head_type(deployment.model_cfg) != 'YOLOv5Head'


def _without_normalisation(preprocessor: dict) -> dict:
    channels = len(preprocessor.get('mean') or range(3))
    return {**preprocessor, 'mean': [0] * channels, 'std': [1] * channels}


class DeployedDetector:
    """Runs a converted detector the way mmdeploy's Python API would."""

    def __init__(self, deployment: Deployment, pipelines: Pipelines, *, normalises: bool = True):
        self.host = HostModel(deployment, normalises=normalises)
        self.steps = deployed_steps(deployment)
        self._raw_heads = deployment.decodes_on_host
        self._pipelines = pipelines
        self._watcher = NmsWatcher()

    def preprocess(self, sample: ImageSample) -> dict[str, Any]:
        return self.host.preprocess(self._pipelines.run(self.steps, sample))

    def feed(self, sample: ImageSample) -> np.ndarray:
        """Return the NCHW tensor that the converted model is fed for an image."""
        return self.preprocess(sample)['inputs'].cpu().numpy()

    def run(self, sample: ImageSample, engine: Engine) -> Detections:
        outputs: list[np.ndarray] = []

        def run_and_keep(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
            outputs.extend(engine(inputs))
            return outputs

        batch = self._pipelines.run(self.steps, sample)
        try:
            with self._watcher.watching():
                predicted = self.host.predict(batch, run_and_keep)[0]
        except (AssertionError, IndexError, RuntimeError, ValueError) as error:
            if not outputs:
                raise
            shapes = ', '.join(str(output.shape) for output in outputs)
            raise MalformedOutputError(
                f"mmdeploy's post-processing cannot read outputs of the shapes {shapes} ({describe(error)})."
            ) from error
        # The masks of padding rows divide by a width of 0, so only what makes the boxes is examined.
        finite = all(np.isfinite(output).all() for output in (outputs if self._raw_heads else outputs[:1]))
        return to_detections(predicted, self._watcher, finite=finite)
