"""What mmdeploy 1.3's mmdet code needs and mmdet 3.x lacks."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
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


# The head types that RKNNModel can post-process, by the class whose post-processing they use.
_HOST_HEADS = {
    'YOLOXHead': 'YOLOXHead',
    'YOLOV3Head': 'YOLOV3Head',
    'YOLOv5Head': 'YOLOv5Head',
    'RTMDetHead': 'RTMDetSepBNHead',
    'RetinaHead': 'RetinaHead',
    'SSDHead': 'SSDHead',
}
_heads: dict[str, Any] = {}


def host_head_type(model_cfg: Config) -> str | None:
    """Return the name under which RKNNModel knows this model's head, or None if it cannot serve it."""
    from mmdet.registry import MODELS

    kind = model_cfg.model.get('bbox_head', {}).get('type')
    head_class = MODELS.get(kind) if isinstance(kind, str) else kind
    bases = [base.__name__ for base in getattr(head_class, '__mro__', ())]
    if 'RTMDetInsHead' in bases:
        return None
    return next((_HOST_HEADS[name] for name in bases if name in _HOST_HEADS), None)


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


@contextmanager
def keeping_coco_evaluations() -> Iterator[list[Any]]:
    """Collect the evaluations that ``CocoMetric`` makes. It rounds their figures, and drops their matches."""
    from mmdet.evaluation.metrics import coco_metric

    stock, made = coco_metric.COCOeval, []

    def keep(*arguments: Any) -> Any:
        made.append(stock(*arguments))
        return made[-1]

    with replaced(coco_metric, 'COCOeval', keep):
        yield made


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
