"""mAP of stored detections, by pycocotools with the settings of mmdet's ``CocoMetric``."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as mask_util
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mmdeploy_parity.compare.bootstrap import ClassMatches
from mmdeploy_parity.detections import Detections, Mask
from mmdeploy_parity.errors import InputError, describe
from mmdeploy_parity.files import read_text
from mmdeploy_parity.results.accuracy import Metric, Scores
from mmdeploy_parity.samples.categories import tie_labels
from mmdeploy_parity.samples.datasets import Annotations

# COCO's headline figure takes this many detections of a class from each image.
_MAX_DETECTIONS = 100
_PROPOSAL_NUMS = (100, 300, 1000)


class Evaluation(NamedTuple):
    scores: Scores
    matches: list[ClassMatches]


class Evaluator:
    """Scores any model's detections against one annotation file.

    Args:
        class_names: The model's classes, by label. Empty if they are not known.

    Attributes:
        notice: What the user should know about how labels were tied to categories.
    """

    def __init__(self, annotations: Annotations, class_names: Sequence[str]):
        try:
            self._truth = _load_truth(annotations)
            categories = {category['id']: str(category['name']) for category in self._truth.dataset['categories']}
            objects = list(self._truth.anns.values())
            for key in ('bbox', 'area', 'category_id'):
                if not all(key in row for row in objects):
                    raise ValueError(f'an annotation has no "{key}"')
        except (AssertionError, KeyError, TypeError, ValueError, RecursionError) as error:
            raise InputError(f'mAP cannot be computed from {annotations.file} ({describe(error)}).') from error
        self.has_masks = any(row.get('segmentation') for row in objects) and all(
            'segmentation' in row for row in objects
        )
        self._names = categories
        self._category_of, self.notice = tie_labels(categories, annotations.classes or class_names, annotations.file)
        self._options = annotations.metric_options

    def evaluate(self, name: str, detections: Mapping[Any, Detections], metric: Metric) -> Evaluation | None:
        """Score detections that are keyed by image id. None if those images hold no objects of the model's classes."""
        rows = [row for image, found in detections.items() for row in self._rows(image, found, metric)]
        if not rows:  # pycocotools gives no figures for no detections. One that can match nothing gives the true 0.
            nothing = Detections(np.zeros((1, 4)), np.zeros(1), np.array([next(iter(self._category_of))]))
            rows = self._rows(next(iter(detections)), nothing, metric)
        evaluation = COCOeval(self._truth, self._truth.loadRes(rows), metric)
        evaluation.params.imgIds, evaluation.params.catIds = list(detections), list(self._category_of.values())
        evaluation.params.maxDets = list(self._options.get('proposal_nums', _PROPOSAL_NUMS))
        if self._options.get('iou_thrs') is not None:
            evaluation.params.iouThrs = np.atleast_1d(self._options['iou_thrs'])
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
        overall, at_50, at_75, *sizes = (None if value < 0 else float(value) for value in evaluation.stats[:6])
        if overall is None:
            return None
        curves = np.moveaxis(evaluation.eval['precision'][..., 0, -1], 2, 0)
        by_class = {
            self._names[category]: float(curve.mean()) if curve.min() >= 0 else None
            for category, curve in zip(evaluation.params.catIds, curves)
        }
        by_size = dict(zip(('small', 'medium', 'large'), sizes))
        scores = Scores(model=name, map=overall, map_50=at_50, map_75=at_75, by_size=by_size, by_class=by_class)
        return Evaluation(scores, _class_matches(evaluation))

    def _rows(self, image: Any, found: Detections, metric: Metric) -> list[dict[str, Any]]:
        """Return an image's detections as entries of a COCO results file."""
        finite = np.isfinite(found.scores) & np.isfinite(found.boxes).all(axis=1)
        found = found.take(np.flatnonzero(finite & np.isin(found.labels, list(self._category_of))))
        shapes: list[dict[str, Any]]
        if metric == 'segm':
            size = self._truth.imgs[image]['height'], self._truth.imgs[image]['width']
            masks = found.masks or [Mask(np.zeros(0, np.int64))] * len(found)
            shapes = [dict(segmentation=_run_lengths(mask, *size)) for mask in masks]
        else:
            shapes = [dict(bbox=[x1, y1, x2 - x1, y2 - y1]) for x1, y1, x2, y2 in found.boxes.tolist()]
        entries = zip(shapes, found.scores.tolist(), found.labels.tolist())
        return [
            dict(shape, image_id=image, score=score, category_id=self._category_of[label])
            for shape, score, label in entries
        ]


def _load_truth(annotations: Annotations) -> COCO:
    truth = COCO()
    truth.dataset = json.loads(read_text(annotations.file))
    # Labelling tools leave out keys that pycocotools reads.
    truth.dataset.setdefault('info', {})
    for row in truth.dataset['annotations']:
        row.setdefault('iscrowd', 0)
    if annotations.metric_options.get('sort_categories'):
        truth.dataset['categories'].sort(key=lambda category: category['id'])
    truth.createIndex()
    return truth


def _run_lengths(mask: Mask, height: int, width: int) -> dict[str, Any]:
    counts = np.diff(np.concatenate([[0], mask.edges, [height * width]]))
    if counts[-1] < 0:
        raise ValueError(f'a mask is larger than the {width}x{height} that the annotations give its image')
    return mask_util.frPyObjects(dict(counts=counts.tolist(), size=[height, width]), height, width)


def _class_matches(evaluation: Any) -> list[ClassMatches]:
    images, thresholds = len(evaluation.params.imgIds), len(evaluation.params.iouThrs)
    classes = []
    # evalImgs runs over classes, then ranges of area (the first is "all"), then images.
    for start in range(0, len(evaluation.evalImgs), images * len(evaluation.params.areaRng)):
        rows = {index: row for index, row in enumerate(evaluation.evalImgs[start : start + images]) if row}
        objects = np.zeros(images, np.int32)
        objects[list(rows)] = [np.count_nonzero(row['gtIgnore'] == 0) for row in rows.values()]
        if not objects.any():
            continue
        scores = [row['dtScores'][:_MAX_DETECTIONS] for row in rows.values()]
        order = np.argsort(-np.concatenate(scores), kind='stable')
        hits, ignored = (
            np.hstack([row[key].reshape(thresholds, -1)[:, :_MAX_DETECTIONS] != 0 for row in rows.values()])[:, order]
            for key in ('dtMatches', 'dtIgnore')
        )
        classes.append(ClassMatches(np.repeat(list(rows), list(map(len, scores)))[order], hits, ignored, objects))
    return classes
