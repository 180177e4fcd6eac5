"""PyTorch under mmdeploy's rewriters: what the exporter is shown, before it or a runtime has had any effect."""

from __future__ import annotations

import copy
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmdeploy.apis import torch2onnx
from mmdeploy.apis.core.pipeline_manager import no_mp
from mmdeploy.core import FUNCTION_REWRITER, RewriterContext, patch_model
from mmdeploy.utils import IR

from mmdeploy_parity.models.deployment import Deployment
from mmdeploy_parity.models.module import full_precision
from mmdeploy_parity.upstream import placeholders
from mmdeploy_parity.upstream.mmdeploy_fixes import (
    let_rtmo_run_rewritten,
    private_copy,
    rewriters_switched_off,
    without_hooks,
)


@dataclass(frozen=True)
class Rewriter:
    """A function registered with ``FUNCTION_REWRITER``, and the path of the function that it replaces."""

    target: str
    function: Any

    @property
    def is_stock(self) -> bool:
        return self.function.__module__.startswith(('mmdeploy.', 'mmdeploy_parity.repair.codebases.'))

    def __str__(self) -> str:
        return f'{self.target} (rewritten by {self.function.__module__}.{self.function.__name__})'


class RewrittenModel:
    """A copy of the model that runs eagerly, as it does while it is traced.

    Args:
        keeps_shapes: Whether its outputs must have the converted model's shapes, and not just decode as those do.
    """

    def __init__(self, deployment: Deployment, model: torch.nn.Module, *, keeps_shapes: bool = False):
        self._placeholders = placeholders.ATTENTION + (() if keeps_shapes else placeholders.NMS)
        self._deployment = deployment
        self._context = dict(
            cfg=private_copy(deployment.deploy_cfg),
            backend=deployment.backend,
            ir=IR.get(deployment.ir_config.get('type', 'onnx')),
        )
        # A copy, because some rewriters change the modules that they meet.
        self.model = patch_model(copy.deepcopy(model), **self._context)
        let_rtmo_run_rewritten(self.model)

    @contextmanager
    def active(self, *, without: Collection[Rewriter] = ()) -> Iterator[None]:
        """Switch the rewriters on, which takes about a second. They also change torch's own functions."""
        dropped = [rewriter.function for rewriter in without] + placeholders.rewriters_calling(self._placeholders)
        opset = self._deployment.ir_config.get('opset_version', 11)
        refusing = placeholders.placeholders_refused(self._deployment.backend)
        with rewriters_switched_off(dropped), RewriterContext(**self._context, opset=opset), refusing:
            yield

    def forward(self, inputs: Sequence[np.ndarray], data_samples: list) -> list[np.ndarray]:
        """Return what the converted model should. Call it while `active`."""
        tensor = torch.from_numpy(inputs[0]).to(self._deployment.device)
        with torch.no_grad(), full_precision():
            if self._deployment.is_partitioned:
                outputs = self.model.bbox_head(self.model.extract_feat(tensor))
            else:
                outputs = self.model(tensor, data_samples=[sample.new() for sample in data_samples], mode='predict')
        return [output.cpu().numpy() for output in _flatten(outputs)]

    def called_rewriters(self, inputs: Sequence[np.ndarray], data_samples: list) -> list[Rewriter]:
        """Return the rewriters that this model reaches, in the order of their first calls."""
        by_code = {
            record['_object'].__code__: Rewriter(target, record['_object'])
            for target, registered in FUNCTION_REWRITER._registry._rewrite_records.items()
            for record in registered
            if hasattr(record['_object'], '__code__')
        }
        called: dict[Rewriter, None] = {}

        def note_call(frame: Any, event: str, _: object) -> None:
            if event == 'call' and frame.f_code in by_code:
                called[by_code[frame.f_code]] = None

        with self.active():
            profiler = sys.getprofile()
            sys.setprofile(note_call)
            try:
                self.forward(inputs, data_samples)
            finally:
                sys.setprofile(profiler)
        return list(called)


def export_with(deployment: Deployment, image: Path, folder: Path) -> Path:
    """Export to ONNX for an experiment, traced with ``image``."""
    deploy_cfg, model_cfg = without_hooks(deployment.deploy_cfg), private_copy(deployment.model_cfg)
    with no_mp():
        torch2onnx(
            str(image), str(folder), 'traced.onnx', deploy_cfg, model_cfg, deployment.checkpoint, deployment.device
        )
    return folder / 'traced.onnx'


def _flatten(outputs: Any) -> list[torch.Tensor]:
    if isinstance(outputs, torch.Tensor):
        return [outputs]
    if not isinstance(outputs, (list, tuple)):
        raise TypeError(f'An exported model returns tensors, not {type(outputs).__name__}.')
    return [tensor for output in outputs for tensor in _flatten(output)]
