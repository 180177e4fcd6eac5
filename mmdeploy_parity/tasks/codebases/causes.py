"""Causes that more than one codebase has. Some ids are a detector's too, and take their words from there."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import onnx
import torch
from mmdeploy.utils import is_dynamic_shape

from mmdeploy_parity.explain.causes import preprocessing, programs
from mmdeploy_parity.explain.causes.base import Repair
from mmdeploy_parity.explain.causes.codebase import (
    CodebaseCause,
    ExportedModel,
    MendedInPipeline,
    SdkOnlyCause,
    editing,
    restoring,
)
from mmdeploy_parity.graph.names import module_path
from mmdeploy_parity.models.onnx import load_graph
from mmdeploy_parity.models.reference import Imitation
from mmdeploy_parity.tasks.codebases.steps import Normalisation, Renormalise, SdkResize
from mmdeploy_parity.upstream.patching import replaced

PIPELINE, PREPROCESSOR = 'test_pipeline', 'data_preprocessor'
RESIZES = ('Resize', 'ResizeEdge')


class PipelineDiffers(preprocessing.AnyPipelineDiffers, CodebaseCause):
    def imitations(self, export: ExportedModel) -> list[Imitation]:
        return [Imitation(self.id, edit_steps=lambda _: export.codebase.wrapper_steps())]


class AdaptivePoolApproximated(CodebaseCause):
    id = 'adaptive_pool_approximated'
    summary = 'Adaptive pooling becomes one fixed kernel'
    description = (
        "Adaptive pooling, as in PSPNet and UPerNet, becomes pooling with one kernel, chosen at the export's size. It "
        "covers other cells wherever that size is not a multiple of the output's, or the input has another size."
    )
    source = 'mmdeploy/pytorch/functions/adaptive_pool.py'
    advice = 'Run with --fix, which pools exactly at any size.'

    def locate(self, export: ExportedModel) -> str | None:
        return None if export.restores('pooling') else next(iter(_adaptive_pools(export.model)), None)

    def imitations(self, export: ExportedModel) -> list[Imitation]:
        traced = _traced_kernels(export)
        return [
            Imitation(f'{self.id} {kernels}', patch=partial(_with_kernels, kernels), changes_features=True)
            for kernels in ([traced, {}] if traced else [{}])
        ]

    def config_warning(self, export: ExportedModel) -> str | None:
        varies = is_dynamic_shape(export.deployment.deploy_cfg) and not export.deployment.input_shape
        return "the kernels of adaptive pooling are frozen at the export image's size" if varies else None

    def repair(self, export: ExportedModel) -> Repair:
        price = 'Each adaptive pooling is two matrix products.'
        return restoring(export, price, {'codebase_config.restore.pooling': True})


def _adaptive_pools(model: Any) -> dict[str, Any]:
    pools = {path: part for path, part in model.named_modules() if isinstance(part, torch.nn.AdaptiveAvgPool2d)}
    used = {path: pool for path, pool in pools.items() if not path.startswith('auxiliary_head')}
    return {path: pool for path, pool in used.items() if np.any(np.array(pool.output_size) != 1)}


def _traced_kernels(export: ExportedModel) -> dict[str, list[int]]:
    """Read the kernels from the file. A node's name lacks the modules that were not entered through ``forward``."""
    nodes = load_graph(export.onnx_file, weights=False).graph.node if export.onnx_file else ()
    kernels: dict[str, list[int]] = {}
    for node in nodes:
        scope = module_path(node.name) if node.op_type == 'AveragePool' else ''
        for path in _adaptive_pools(export.model) if scope else ():
            if f'.{path}'.endswith(f'.{scope}'):
                kernels.setdefault(path, onnx.helper.get_node_attr_value(node, 'kernel_shape'))
    return kernels


@contextmanager
def _with_kernels(kernels: dict[str, list[int]], model: Any) -> Iterator[None]:
    def pool(path: str, size: Any, features: torch.Tensor) -> torch.Tensor:
        kernel = kernels.get(path) or (np.array(features.shape[2:]) // size).tolist()
        return torch.nn.functional.avg_pool2d(features, kernel)

    with ExitStack() as stack:
        for path, module in _adaptive_pools(model).items():
            stack.enter_context(replaced(module, 'forward', partial(pool, path, module.output_size)))
        yield


class SdkNormalize(MendedInPipeline):
    id = 'sdk_normalize'
    summary = 'The SDK has another mean, std or colour order'
    description = (
        "pipeline.json has another mean, std or colour order than the model's data preprocessor, as when the config's "
        'top-level data_preprocessor is not the one that the model uses.'
    )

    def locate(self, export: ExportedModel) -> str | None:
        step = self._step(export)
        return PREPROCESSOR if export.sdk_step('Normalize') and step.own != step.other else None

    def imitations(self, export: ExportedModel) -> list[Imitation]:
        return [self._step(export).imitation(self.id)]

    def mend(self, export: ExportedModel) -> str:
        own = self._step(export).own
        export.sdk_step('Normalize').update(to_rgb=own.swaps, mean=own.mean, std=own.std)
        return "Normalize has the mean, std and colour order of the model's data preprocessor."

    def _step(self, export: ExportedModel) -> Renormalise:
        own = Normalisation.of_preprocessor(export.model.data_preprocessor)
        return Renormalise(own, Normalisation.of_settings({'to_rgb': True, **export.sdk_step('Normalize')}))


class SdkResizeBackend(SdkOnlyCause, programs.SdkResizeBackend):
    def locate(self, export: ExportedModel) -> str | None:
        return PIPELINE if export.step(*RESIZES).get('backend') == 'pillow' else None

    def imitations(self, export: ExportedModel) -> list[Imitation]:
        return [editing(self.id, RESIZES, lambda step: dict(step, backend='cv2'))]


class SdkResizeRounding(SdkOnlyCause, programs.SdkResizeRounding):
    def locate(self, export: ExportedModel) -> str | None:
        resize = export.step('Resize')
        return PIPELINE if resize.get('keep_ratio') and resize.get('scale') else None

    def imitations(self, export: ExportedModel) -> list[Imitation]:
        return [editing(self.id, ('Resize',), lambda step: SdkResize.like(step, step['scale'], keep_ratio=True))]
