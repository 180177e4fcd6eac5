"""Ways around mmdeploy's global state and its assumptions about configs."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache
from typing import Any

import mmdeploy.utils
from mmdeploy.apis.core import PIPELINE_MANAGER
from mmdeploy.backend.base import BACKEND_MANAGERS
from mmdeploy.codebase.base import BaseBackendModel
from mmdeploy.core import FUNCTION_REWRITER
from mmdeploy.core.optimizers.function_marker import reset_mark_function_count
from mmdeploy.core.rewriters import function_rewriter
from mmdeploy.core.rewriters.rewriter_utils import import_function
from mmengine import Config

from mmdeploy_parity.upstream import mmyolo_import
from mmdeploy_parity.upstream.patching import replaced
from mmdeploy_parity.upstream.rewriter_speed import speed_up_rewriters


def without_hooks(deploy_cfg: Config) -> Config:
    """Return a copy of a deploy config that does not set this package's hooks off."""
    deploy_cfg = private_copy(deploy_cfg)
    for key in ('parity_config', 'custom_imports'):
        deploy_cfg.pop(key, None)
    return deploy_cfg


def private_copy(cfg: Config) -> Config:
    """Copy a config before mmdeploy sees it: ``create_input`` and ``onnx2rknn`` edit the one they are given."""
    return copy.deepcopy(cfg)


def reset_marks() -> None:
    """Call before an export. Marks are numbered per process, and a partition looks for number 0."""
    reset_mark_function_count()


@lru_cache(maxsize=1)
def install() -> None:
    """Make the patches that every conversion needs, once per process."""
    mmyolo_import.install()
    _let_rewriters_exit()
    _keep_static_methods()
    speed_up_rewriters()


def rewriters_switched_off(functions: Collection[Callable]) -> AbstractContextManager:
    """Hide some function rewriters. mmdeploy can remove one for good, but not for a while."""
    registry = FUNCTION_REWRITER._registry
    records = {
        target: [record for record in registered if record['_object'] not in functions]
        for target, registered in registry._rewrite_records.items()
    }
    return replaced(registry, '_rewrite_records', records)


def _let_rewriters_exit() -> None:
    """Keep ``RewriterContext`` from raising KeyError as it exits, which also leaves every rewriter in place.

    It pops what was added to torch.fx's list of wrapped functions, but torch 2.1 made that list a dict. An import in
    the middle of an export adds to it, as happens in each TorchScript export.
    """
    wrapped, stock_exit = function_rewriter._wrapped_fns_to_patch, function_rewriter.FunctionRewriter.exit

    def exit_without_popping(rewriter: Any) -> None:
        rewriter._ori_fx_wrap_num = len(wrapped)
        stock_exit(rewriter)

    if isinstance(wrapped, dict):
        function_rewriter.FunctionRewriter.exit = exit_without_popping


def _keep_static_methods() -> None:
    """A static or class method that was rewritten is put back as a plain one, which breaks Swin after its export."""
    stock_set = function_rewriter._set_func
    descriptors: dict[str, tuple[Callable, object]] = {}

    def set_function(path: str, function: Callable, *arguments: Any, **options: Any) -> None:
        current, owner = import_function(path)
        name = path.rpartition('.')[2]
        held = vars(owner).get(name) if owner else None
        if isinstance(held, (staticmethod, classmethod)):
            descriptors[path] = current, held
        original, descriptor = descriptors.get(path, (None, None))
        stock_set(path, descriptor if function == original else function, *arguments, **options)

    function_rewriter._set_func = set_function


def let_rtmo_run_rewritten(model: Any) -> None:
    """RTMO's rewriter needs the batch axis that the head's keypoint decoder keeps only during an export."""
    decoder = getattr(getattr(model, 'head', None), 'dcc', None)
    if decoder is None:
        return
    decode = decoder.forward_test

    def decode_with_batch_axis(vectors: Any, *arguments: Any) -> Any:
        points = decode(vectors, *arguments)
        return points.reshape(*vectors.shape[:-1], *points.shape[-2:])

    decoder.forward_test = decode_with_batch_axis


def dataset_pipeline(model_cfg: Config) -> list | None:
    """Return the test dataloader's pipeline, which is the one that mmdet runs."""
    dataset = (model_cfg.get('test_dataloader') or {}).get('dataset')
    while dataset and not dataset.get('pipeline'):
        dataset = dataset.get('dataset') or next(iter(dataset.get('datasets', ())), None)
    return copy.deepcopy(dataset['pipeline']) if dataset else None


def supply_test_pipeline(model_cfg: Config) -> bool:
    """Add the top-level ``test_pipeline`` that mmdeploy reads, if it is absent. Return whether it was."""
    pipeline = dataset_pipeline(model_cfg)
    if 'test_pipeline' in model_cfg or pipeline is None:
        return False
    model_cfg.test_pipeline = pipeline
    return True


def supply_preprocessor(model_cfg: Config, codebase: str) -> bool:
    """Put the data preprocessor where a wrapper reads it, if it is only in the other place. Return whether it was."""
    places = dict(mmpretrain=(model_cfg, model_cfg.model), mmseg=(model_cfg.model, model_cfg))
    if codebase not in places or 'data_preprocessor' in places[codebase][0]:
        return False
    read, other = places[codebase]
    read['data_preprocessor'] = copy.deepcopy(other.get('data_preprocessor') or {})
    return True


def drop_panoptic_annotations(model_cfg: Config) -> None:
    """mmdeploy takes only ``LoadAnnotations`` out of the pipeline. Its panoptic kin needs a package that PyPI lacks."""
    steps = model_cfg.test_pipeline
    model_cfg.test_pipeline = [step for step in steps if not str(step['type']).endswith('LoadPanopticAnnotations')]


def normalisation(model_cfg: Config) -> dict[str, Any]:
    """Return the preprocessor's settings, with a mean and a std even for a model that has none (YOLOX)."""
    settings = dict(mmdeploy.utils.config_utils.get_normalization(model_cfg))
    return {**settings, 'mean': settings.get('mean') or [0, 0, 0], 'std': settings.get('std') or [1, 1, 1]}


def let_deploy_script_find_a_mean() -> None:
    """``tools/deploy.py`` raises KeyError on an int8 RKNN export of a model that has no mean."""
    mmdeploy.utils.get_normalization = normalisation


@contextmanager
def wrappers_built_by(build: Callable[..., Any]) -> Iterator[None]:
    """Give backend models another wrapper. They offer no argument for one."""
    with replaced(BaseBackendModel, '_build_wrapper', staticmethod(build)):
        yield


def replace_backend_manager(backend: str, manager: type) -> None:
    BACKEND_MANAGERS.register(backend)(manager)


def replace_onnx2rknn(implementation: Callable[..., None]) -> None:
    """Put another function behind the ``onnx2rknn`` pipeline, which looks its function up by name on each call."""
    from mmdeploy.apis import rknn

    if rknn.is_available():
        rknn._pipe_onnx2rknn__impl_ = implementation


def wrap_pipeline(pipeline: Callable[..., Any], wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Wrap the function behind a pipeline, inside its hooks. No hook is called when that function raises."""
    caller = PIPELINE_MANAGER.get_caller(pipeline)
    module = sys.modules[caller._module_name]
    setattr(module, caller._impl_name, wrap(getattr(module, caller._impl_name)))
