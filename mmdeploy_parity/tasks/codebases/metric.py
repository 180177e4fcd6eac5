"""Score predictions with the evaluator of the model config."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

from mmengine.evaluator import Evaluator

from mmdeploy_parity.compare.final.base import is_result
from mmdeploy_parity.explain.causes.codebase import ExportedModel
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.results.accuracy import ACCEPTING, OwnMetric
from mmdeploy_parity.samples.datasets import Labels
from mmdeploy_parity.samples.images import ImageSample

# The figures that a model is known by, each with its value for a perfect model.
_HEADLINES = dict(mIoU=100, mDice=100, mFscore=100, AP=1, PCK=1, AUC=1, top1=100, mAP=100)


def own_metrics(
    labels: Labels,
    export: ExportedModel,
    predictions: Mapping[str, Mapping[str, Arrays]],
    samples: Sequence[ImageSample],
) -> list[OwnMetric]:
    """Return each figure for every model, on the samples for which they all gave a result."""
    samples = [sample for sample in samples if all(is_result(side[sample.name]) for side in predictions.values())]
    indices = [labels.indices[sample.name] for sample in samples]
    evaluators = {name: _evaluator(labels, indices) for name in predictions}
    for sample, index in zip(samples, indices):
        truth = labels.dataset[index]['data_samples']
        for name, evaluator in evaluators.items():
            labelled = truth.new()
            export.codebase.write(predictions[name][sample.name], labelled, export.model)
            evaluator.process([labelled])
    figures = _figures(evaluators, len(samples)) if samples else {}
    return [_metric(figure, values, len(samples)) for figure, values in figures.items()]


def _figures(evaluators: Mapping[str, Any], count: int) -> dict[str, dict[str, float]]:
    figures: dict[str, dict[str, float]] = {}
    for name, evaluator in evaluators.items():
        for figure, value in evaluator.evaluate(count).items():
            # COCO gives -1 for a size of object that the set lacks.
            if not hasattr(value, '__len__') and math.isfinite(value) and value != -1:
                figures.setdefault(figure, {})[name] = float(value)
    return figures


def _metric(figure: str, values: dict[str, float], count: int) -> OwnMetric:
    metric = OwnMetric(name=figure, samples=count, values=values)
    before, after = values.get(ACCEPTING, values.get('PyTorch')), list(values.values())[-1]
    if perfect := _HEADLINES.get(figure.rpartition('/')[2]):
        perfect = 100 if max(values.values()) > 1 else perfect  # MPII's PCK is in percent.
        metric.lost = 1 - after / before if before else None
        metric.drop = (values['PyTorch'] - after) / perfect if 'PyTorch' in values else None
    return metric


def _evaluator(labels: Labels, indices: Sequence[int]) -> Any:
    evaluator = Evaluator(copy.deepcopy(labels.metrics))
    evaluator.dataset_meta = labels.dataset.metainfo
    if len(indices) == len(labels.dataset):
        return evaluator
    for coco in filter(None, (getattr(metric, 'coco', None) for metric in evaluator.metrics)):
        # The objects of images that were not run must not count as missed.
        coco.imgs = {key: coco.imgs[key] for key in (labels.dataset.get_data_info(n)['img_id'] for n in indices)}
    return evaluator
