"""The images of a model config's test dataloader, as its own dataset class lists them."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine import Config
from mmengine.registry import DATASETS, DefaultScope

from mmdeploy_parity.errors import InputError, describe
from mmdeploy_parity.files import absolute
from mmdeploy_parity.samples.datasets import Annotations, Dataset
from mmdeploy_parity.samples.images import name_images

_METRIC_OPTIONS = ('proposal_nums', 'iou_thrs', 'sort_categories')


def dataloader_dataset(model_cfg: Config) -> Dataset:
    """Return the test set, with its ground truth if the config evaluates it with ``CocoMetric``."""
    loader = model_cfg.get('test_dataloader')
    if not isinstance(loader, Mapping) or not loader.get('dataset'):
        raise InputError('The model config needs one test_dataloader with a dataset. Or give images with --test-img.')
    try:
        with DefaultScope.overwrite_default_scope(model_cfg.get('default_scope') or 'mmdet'):
            dataset = DATASETS.build(copy.deepcopy(loader['dataset']))
        infos = map(dataset.get_data_info, range(len(dataset)))
        image_ids = {absolute(info['img_path']): info.get('img_id') for info in infos}
    except Exception as error:  # A dataset class is code, and can raise anything.
        raise InputError(
            f"Cannot build the test dataloader's dataset: {describe(error)}. Its paths start from the current folder."
        ) from error
    if not image_ids:
        raise InputError("The test dataloader's dataset is empty.")
    return Dataset(name_images(image_ids), _annotations(model_cfg, dataset, image_ids), dataset)


def _annotations(model_cfg: Config, dataset: Any, image_ids: dict[Path, Any]) -> Annotations | None:
    """Return the ground truth that the config's ``CocoMetric`` scores against, if its file exists."""
    metric = _coco_metric(model_cfg)
    if not metric or metric.get('format_only'):
        return None
    file = str(metric.get('ann_file') or getattr(dataset, 'ann_file', None))
    if not (file.endswith('.json') and absolute(file).is_file()):
        return None
    options = {key: metric[key] for key in _METRIC_OPTIONS if key in metric}
    return Annotations(absolute(file), image_ids, list(dataset.metainfo.get('classes') or ()), options)


def _coco_metric(model_cfg: Config) -> Mapping[str, Any] | None:
    evaluator = model_cfg.get('test_evaluator') or []
    if isinstance(evaluator, Mapping):
        evaluator = evaluator.get('metrics', evaluator)
    for metric in [evaluator] if isinstance(evaluator, Mapping) else evaluator:
        kind = metric.get('type', '')
        if getattr(kind, '__name__', str(kind)).rpartition('.')[2] == 'CocoMetric':
            return metric
    return None
