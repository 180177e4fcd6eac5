"""What mmdeploy 1.3's mmdet code needs and mmdet 3.x lacks."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from types import ModuleType
from typing import Any

from mmengine import Config

from mmdeploy_parity.upstream.patching import replaced


@lru_cache(maxsize=1)
def install() -> None:
    """Make the repairs, once per process. Each adds only what is missing."""
    import mmdet.models

    # SSDHead skips the constructor that sets loss_cls, which mmdet 3.2 and later read when they predict.
    if 'loss_cls' not in vars(mmdet.models.SSDHead):
        mmdet.models.SSDHead.loss_cls = None
    # RKNNModel imports build_head, which mmdet 3 removed.
    if not hasattr(mmdet.models, 'build_head'):
        mmdet.models.build_head = _build_head
    # For a model with no partition, RKNNModel imports its NMS from the module that held it before mmdeploy 1.0.
    moved = 'mmdeploy.codebase.mmdet.models.layers.bbox_nms'
    sys.modules.setdefault(moved, importlib.import_module('mmdeploy.mmcv.ops.nms'))
    let_masks_export_on_cpu()


@lru_cache(maxsize=1)
def let_masks_export_on_cpu() -> None:
    """The rewriter of RTMDet-Ins asks for its grid with no device, and mmdet's default is CUDA."""
    from mmdeploy.codebase.mmdet.models.dense_heads import rtmdet_ins_head

    stock = rtmdet_ins_head._mask_predict_by_feat_single

    def on_own_device(head: Any, mask_feat: Any, *arguments: Any) -> Any:
        generator = head.prior_generator
        make_grid = partial(generator.single_level_grid_priors, device=mask_feat.device)
        with replaced(generator, 'single_level_grid_priors', make_grid):
            return stock(head, mask_feat, *arguments)

    rtmdet_ins_head._mask_predict_by_feat_single = on_own_device


# The head types that RKNNModel can post-process, by the class whose post-processing they use.
_HOST_HEADS = {
    'YOLOXHead': 'YOLOXHead',
    'YOLOV3Head': 'YOLOV3Head',
    'YOLOv5Head': 'YOLOv5Head',
    'RTMDetHead': 'RTMDetSepBNHead',
    # mmdeploy has no branch for these. RTMDet's serves any head that gives scores, then boxes.
    'YOLOv6Head': 'RTMDetSepBNHead',
    'YOLOv8Head': 'RTMDetSepBNHead',
    'RetinaHead': 'RetinaHead',
    'SSDHead': 'SSDHead',
}
_MORE_THAN_BOXES = {'RTMDetInsHead', 'RTMDetInsSepBNHead', 'RTMDetRotatedHead', 'YOLOXPoseHead', 'YOLOv5InsHead'}
_heads: dict[str, Any] = {}


def host_head_type(model_cfg: Config) -> str | None:
    """Return the name under which RKNNModel knows this model's head, or None if it cannot serve it."""
    bases = head_bases(model_cfg)
    if _MORE_THAN_BOXES & set(bases):
        return None
    return next((_HOST_HEADS[name] for name in bases if name in _HOST_HEADS), None)


def has_mmyolo_head(model_cfg: Config) -> bool:
    """All of mmyolo's heads derive from YOLOv5's."""
    return 'YOLOv5Head' in head_bases(model_cfg)


def head_bases(model_cfg: Config) -> list[str]:
    """Return the names of the head's class and of its bases. mmdet and mmyolo share some, so the scope decides."""
    from mmdet.registry import MODELS

    head = model_cfg.model.get('bbox_head', {})
    kind = head.get('type')
    with MODELS.switch_scope_and_registry(head.get('_scope_') or model_cfg.get('default_scope')) as registry:
        head_class = registry.get(kind) if isinstance(kind, str) else kind
    return [base.__name__ for base in getattr(head_class, '__mro__', ())]


def modules_that_call(function: Callable) -> list[ModuleType]:
    """Return the modules of detectors that have imported a function by name, each to a reference of its own."""
    return [
        module
        for name, module in list(sys.modules.items())
        if name.startswith(('mmdet.models', 'mmyolo.models')) and vars(module).get(function.__name__) is function
    ]


@contextmanager
def batched_nms_replaced(modules: Iterable[ModuleType], stand_in: Callable) -> Iterator[None]:
    """Show the calls of NMS to ``stand_in``. No detector returns the candidates that it suppressed."""
    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(replaced(module, 'batched_nms', stand_in))
        yield


def disguise_head(model_cfg: Config) -> None:
    """Let RKNNModel serve a subclass: it picks its post-processing by the head's exact type name."""
    head = model_cfg.model.bbox_head
    head.update(real_type=head.type, type=host_head_type(model_cfg))


def _build_head(head_cfg: dict) -> Any:
    from mmdet.registry import MODELS

    # RKNNModel asks for a new head for every image, and uses none of its weights.
    key = repr(head_cfg)
    if key not in _heads:
        settings = dict(head_cfg)
        settings['type'] = settings.pop('real_type', settings['type'])
        _heads[key] = MODELS.build(settings)
    return _heads[key]
