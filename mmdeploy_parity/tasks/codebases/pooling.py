"""Adaptive pooling, which mmdeploy exports as pooling with one fixed kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import onnx
import torch
from mmdeploy.utils import is_dynamic_shape

from mmdeploy_parity.explain.causes.base import Repair
from mmdeploy_parity.explain.causes.codebase import CodebaseCause, ExportedModel, restoring
from mmdeploy_parity.graph.names import module_path
from mmdeploy_parity.models.onnx import load_graph
from mmdeploy_parity.models.reference import Imitation
from mmdeploy_parity.upstream.patching import replaced

# By module path, the kernels of its poolings, in the order of their calls.
Kernels = dict[str, list[list[int]]]

_FUNCTION = 'adaptive_avg_pool2d'
# mmdeploy leaves adaptive pooling as it is for these.
_EXACT_BACKENDS = ('ncnn', 'torchscript')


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
        is_exact = export.restores('pooling') or export.deployment.backend in _EXACT_BACKENDS
        return None if is_exact else next(iter(_pooling_modules(export.model)), None)

    def imitations(self, export: ExportedModel) -> list[Imitation]:
        traced = _traced_kernels(export)
        return [
            Imitation(f'{self.id} {kernels}', patch=partial(_with_kernels, kernels), changes_features=True)
            for kernels in ([traced, {}] if traced else [{}])
        ]

    def config_warning(self, export: ExportedModel) -> str | None:
        varies = is_dynamic_shape(export.deployment.deploy_cfg) and not export.deployment.input_shape
        # Only a module shows beforehand that it pools to more than one cell.
        is_sure = any(isinstance(one, torch.nn.AdaptiveAvgPool2d) for one in _pooling_modules(export.model).values())
        return "the kernels of adaptive pooling are frozen at the export image's size" if varies and is_sure else None

    def repair(self, export: ExportedModel) -> Repair:
        price = 'Each adaptive pooling is two matrix products.'
        return restoring(export, price, {'codebase_config.restore.pooling': True})


def _pooling_modules(model: Any) -> dict[str, Any]:
    """Return the modules that may pool to more than one cell, as a layer or with the function."""
    used = {path: part for path, part in model.named_modules() if not path.startswith('auxiliary_head')}
    return {path: part for path, part in used.items() if _may_pool(part)}


def _may_pool(module: torch.nn.Module) -> bool:
    if isinstance(module, torch.nn.AdaptiveAvgPool2d):
        return not _is_global(module.output_size)
    methods = [method for kind in type(module).__mro__ for method in vars(kind).values()]
    return any(_mentions(method.__code__) for method in methods if isinstance(method, FunctionType))


def _mentions(code: CodeType) -> bool:
    """A comprehension has code of its own."""
    return _FUNCTION in code.co_names or any(_mentions(one) for one in code.co_consts if isinstance(one, CodeType))


def _is_global(size: Any) -> bool:
    return bool(np.all(np.array(size) == 1))


def _traced_kernels(export: ExportedModel) -> Kernels:
    """Read the kernels from the file. A node's name lacks the modules that were not entered through ``forward``."""
    nodes = load_graph(export.onnx_file, weights=False).graph.node if export.onnx_file else ()
    paths = list(_pooling_modules(export.model))
    kernels: Kernels = {}
    for node in nodes:
        scope = module_path(node.name) if node.op_type == 'AveragePool' else ''
        for path in paths if scope else ():
            if f'.{path}'.endswith(f'.{scope}'):
                kernels.setdefault(path, []).append(onnx.helper.get_node_attr_value(node, 'kernel_shape'))
    return kernels


@contextmanager
def _with_kernels(kernels: Kernels, model: Any) -> Iterator[None]:
    """Pool with the file's kernels, and where it shows none, with the one that an export at this size would choose."""
    exact = torch.nn.functional.adaptive_avg_pool2d

    def pool(waiting: list[list[int]], input: torch.Tensor, output_size: Any) -> torch.Tensor:
        if _is_global(output_size):
            return exact(input, output_size)
        kernel = waiting.pop(0) if waiting else (np.array(input.shape[2:]) // np.array(output_size)).tolist()
        return torch.nn.functional.avg_pool2d(input, kernel)

    def forward(path: str, own: Callable, *args: Any, **kwargs: Any) -> Any:
        with replaced(torch.nn.functional, _FUNCTION, partial(pool, list(kernels.get(path, ())))):
            return own(*args, **kwargs)

    with ExitStack() as stack:
        for path, module in _pooling_modules(model).items():
            stack.enter_context(replaced(module, 'forward', partial(forward, path, module.forward)))
        yield
