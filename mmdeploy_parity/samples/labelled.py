"""Tie samples to the records of a codebase's own dataset, which hold their labels and a pose model's boxes."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from mmengine import Config

from mmdeploy_parity.errors import InputError, describe
from mmdeploy_parity.files import absolute, read_text
from mmdeploy_parity.samples.datasets import Annotations, Dataset, Labels
from mmdeploy_parity.samples.images import ImageSample

# With these, an evaluator writes the results to files.
_WRITING_OPTIONS = ('outfile_prefix', 'output_dir')
# A record's position in its dataset, if it has one, and its object's box.
_Record = tuple[Any, Any]


def with_records(dataset: Dataset, model_cfg: Config, *, by_object: bool) -> Dataset:
    """Return a dataset with its labels. ``by_object`` makes a sample of each annotated box."""
    built, annotations, metrics = dataset.built, dataset.annotations, _metrics(model_cfg)
    if built is None and annotations and by_object:
        content = json.loads(read_text(annotations.file))
        if not any(row.get('keypoints') for row in content['annotations']):
            return _tied(dataset, _plain_boxes(content, annotations), by_object=True)
        built = _keypoint_dataset(content, annotations, model_cfg)
        own = [metric for metric in metrics if 'ann_file' in metric] or [dict(type='CocoMetric')]
        metrics = [dict(metric, ann_file=str(annotations.file)) for metric in own]
    if built is None:
        return dataset
    infos = map(built.get_data_info, range(len(built)))
    records = ((absolute(info['img_path']), (index, info.get('bbox'))) for index, info in enumerate(infos))
    return _tied(dataset, records, by_object=by_object, labels=Labels(built, metrics, {}) if metrics else None)


def _tied(
    dataset: Dataset, records: Iterable[tuple[Path, _Record]], *, by_object: bool, labels: Labels | None = None
) -> Dataset:
    by_path = defaultdict(list)
    for path, record in records:
        by_path[path].append(record)
    samples, indices, boxes = [], {}, {}
    for image in dataset.samples:
        own = by_path[image.path]
        for number, (index, box) in enumerate(own if by_object else own[:1], 1):
            name = f'{image.name}#{number}' if by_object else image.name
            samples.append(ImageSample(image.path, name))
            indices[name] = index
            if by_object and box is not None:
                boxes[name] = tuple(np.ravel(box).tolist())
    if not samples:
        raise InputError('None of the images has an annotated object. Give others, or the images without annotations.')
    return replace(dataset, samples=samples, boxes=boxes, labels=labels and replace(labels, indices=indices))


def _plain_boxes(content: Mapping[str, Any], annotations: Annotations) -> list[tuple[Path, _Record]]:
    paths = {image_id: path for path, image_id in annotations.image_ids.items()}
    records = []
    try:
        for row in content['annotations']:
            x, y, width, height = map(float, row['bbox'])
            if width > 0 and height > 0 and not row.get('iscrowd'):
                records.append((paths[row['image_id']], (None, (x, y, x + width, y + height))))
    except (KeyError, TypeError, ValueError):
        raise InputError(f'Each annotation in {annotations.file} needs a "bbox" and an image\'s "image_id".') from None
    return records


def _keypoint_dataset(content: Mapping[str, Any], annotations: Annotations, model_cfg: Config) -> Any:
    from mmpose.registry import DATASETS

    own = model_cfg.test_dataloader.dataset
    image = content['images'][0]
    path = next(path for path, image_id in annotations.image_ids.items() if image_id == image['id'])
    root = str(path).removesuffix(str(Path(image['file_name'])))
    try:
        return DATASETS.build(
            dict(
                type='CocoDataset',
                ann_file=str(annotations.file),
                data_prefix=dict(img=root),
                metainfo=own.get('metainfo') or DATASETS.get(own['type']).METAINFO,
                pipeline=own['pipeline'],
                test_mode=True,
            )
        )
    except Exception as error:  # A dataset class is code, and can raise anything.
        raise InputError(
            f"mmpose cannot read {annotations.file} ({describe(error)}). Give a file with this model's keypoints."
        ) from error


def _metrics(model_cfg: Config) -> list[dict[str, Any]]:
    evaluator = model_cfg.get('test_evaluator') or []
    listed = [evaluator] if isinstance(evaluator, Mapping) else evaluator
    scoring = [metric for metric in listed if not metric.get('format_only')]
    return [{key: value for key, value in metric.items() if key not in _WRITING_OPTIONS} for metric in scoring]
