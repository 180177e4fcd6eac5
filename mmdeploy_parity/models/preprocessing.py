"""A model's test pipeline, as its codebase runs it and as mmdeploy changes it."""

from __future__ import annotations

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from mmcv.transforms import Compose
from mmengine import Config
from mmengine.dataset import pseudo_collate

from mmdeploy_parity.errors import UnusableSampleError, describe
from mmdeploy_parity.models.deployment import Deployment
from mmdeploy_parity.samples.images import ImageSample, write_image
from mmdeploy_parity.upstream.mmdeploy_fixes import dataset_pipeline

Steps = list[dict[str, Any]]
# What a model's data preprocessor takes: lists under "inputs" and "data_samples".
Batch = dict[str, list]


def reference_steps(deployment: Deployment) -> Steps:
    """Return the pipeline that mmdet itself tests with."""
    return _without_annotations(dataset_pipeline(deployment.model_cfg) or deployment.model_cfg.test_pipeline)


def top_level_steps(deployment: Deployment) -> Steps:
    """Return the pipeline that mmdeploy starts from."""
    return _without_annotations(deployment.model_cfg.test_pipeline)


def has_two_pipelines(deployment: Deployment) -> bool:
    """Whether the codebase and mmdeploy start from other steps. A base config from a package marks only some."""
    own, top_level = (
        [{key: value for key, value in step.items() if key != '_scope_'} for step in steps]
        for steps in (reference_steps(deployment), top_level_steps(deployment))
    )
    return own != top_level


def fit_steps(steps: Steps, input_shape: tuple[int, int] | None) -> Steps:
    """Return a pipeline as mmdeploy edits it for a fixed ``(width, height)``."""
    from mmdeploy.codebase.mmdet.deploy.object_detection import process_model_config

    return process_model_config(Config(dict(test_pipeline=copy.deepcopy(steps))), [''], input_shape).test_pipeline


def deployed_steps(deployment: Deployment) -> Steps:
    """Return the pipeline that mmdeploy feeds the converted model with."""
    return fit_steps(top_level_steps(deployment), deployment.input_shape)


def pipeline_changes(deployment: Deployment, steps: Steps) -> dict[str, Steps]:
    """Return the keys of the model config, with their values, that make both mmdet and mmdeploy run ``steps``."""
    changes = {'test_pipeline': steps}
    if 'pipeline' in (deployment.model_cfg.get('test_dataloader') or {}).get('dataset', ()):
        annotations = [step for step in dataset_pipeline(deployment.model_cfg) or () if is_annotation(step)]
        changes['test_dataloader.dataset.pipeline'] = [*steps[:-1], *annotations, steps[-1]]
    return changes


def step_kind(step: dict) -> str:
    """Return a transform's name without its scope."""
    return str(step['type']).rpartition('.')[2]


def is_annotation(step: dict) -> bool:
    return str(step['type']).endswith('Annotations')


def _without_annotations(steps: Steps) -> Steps:
    return [copy.deepcopy(step) for step in steps if not is_annotation(step)]


def pipeline_error(sample: ImageSample, error: Exception) -> UnusableSampleError:
    """Say why a test pipeline has raised on an image. A file that is at fault raises its own, clearer, error."""
    height, width = sample.read().shape[:2]
    reason = f'the test pipeline cannot take this {width}x{height} image ({describe(error)})'
    return UnusableSampleError(f'Cannot use {sample.name}: {reason}.', reason)


class Pipelines:
    """Runs test pipelines. PredictionsByModel that use the same one on the same image share the work."""

    def __init__(self, start: Callable[[ImageSample], dict] | None = None) -> None:
        self._start = start or (lambda sample: dict(img_path=str(sample.path), img_id=0))
        self._built: dict[str, Compose] = {}
        self._sample: ImageSample | None = None
        self._results: dict[str, dict] = {}

    def run(self, steps: Steps, sample: ImageSample) -> Batch:
        """Return a batch of one, which the caller is free to edit."""
        key = repr(steps)
        if key not in self._built:
            self._built[key] = Compose(copy.deepcopy(steps))
        if sample != self._sample:
            sample.check()
            self._sample, self._results = sample, {}
        if key not in self._results:
            try:
                self._results[key] = self._built[key](self._start(sample))
            except Exception as error:  # A transform is code, and can raise anything.
                raise pipeline_error(sample, error) from error
        packed = self._results[key]
        return pseudo_collate([dict(inputs=packed['inputs'], data_samples=packed['data_samples'].new())])


def shape_follows_the_image(steps: Steps, pipelines: Pipelines, scratch: Path) -> bool:
    """Whether a pipeline gives a wide image and a tall one different shapes."""
    shapes = set()
    for height, width in ((300, 500), (500, 300)):
        image = write_image(scratch / f'blank_{width}x{height}.png', np.zeros((height, width, 3), np.uint8))
        shapes.add(pipelines.run(steps, image)['inputs'][0].shape)
    return len(shapes) > 1
