"""mmpretrain's classifiers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from mmdeploy_parity.compare.final.classification import all_scores, stored_scores
from mmdeploy_parity.compare.final.multi_label import every_score, stored_label_scores
from mmdeploy_parity.compare.keys import holds, refuse_misnamed
from mmdeploy_parity.models.codebase import Codebase, whole_numbers
from mmdeploy_parity.models.deployment import Deployment
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.samples.images import ImageSample

_USUAL_THRESHOLD = 0.5
# The cut of a program that gives fewer labels than topk, which puts those that it lacks at about 0.
_LEAST_SCORE = 1e-30


class Classification(Codebase):
    name = 'mmpretrain'
    kind = 'classification'
    head_class = 'ClsHead'
    model_class = 'ImageClassifier'
    sdk_function = 'classify'
    repair_module = 'mmdeploy_parity.repair.codebases.classification'
    result_form = 'a score for each class, or dict(labels=, scores=) for the best few'
    result_keys = ('labels', 'scores')
    may_give_none = False

    @classmethod
    def serves(cls, deployment: Deployment, model: Any) -> bool:
        heads = {base.__name__ for base in type(getattr(model, 'head', None)).__mro__}
        return super().serves(deployment, model) and cls.head_class in heads

    def read(self, predicted: Any, sample: ImageSample) -> Arrays:
        return self._stored(predicted.pred_score.cpu().numpy())

    def read_program(self, result: Mapping[str, np.ndarray], sample: ImageSample) -> Arrays:
        scores, labels = result.get('result', result.get('scores')), result.get('labels')
        if scores is None:
            raise ValueError('it returned no such numbers')
        if labels is None:
            integers = {key: array for key, array in result.items() if array.dtype.kind in 'iu'}
            refuse_misnamed(integers, ('result', 'scores'), 'labels', holds(scores.size))
            if not scores.ndim or scores.dtype.kind != 'f' or not 0 < scores.size == scores.shape[-1]:
                raise ValueError(f'it is an array of {scores.dtype} with the shape {list(scores.shape)}')
            return self._stored(scores)
        if labels.size != scores.size or not (labels.size or self.may_give_none):
            raise ValueError(f'it has {labels.size} labels and {scores.size} scores')
        return self._stored(scores, whole_numbers(labels, 'labels'))

    def write(self, prediction: Arrays, labelled: Any, model: Any) -> None:
        scores = torch.from_numpy(all_scores(prediction, np.zeros(getattr(model.head, 'num_classes', 0))))
        labelled.set_pred_score(scores).set_pred_label(scores.argmax())

    def _stored(self, scores: np.ndarray, labels: np.ndarray | None = None) -> Arrays:
        return stored_scores(scores, labels)


class MultiLabel(Classification):
    """A classifier whose labels are all the classes from the head's ``thr``, or its ``topk`` best."""

    kind = 'multi_label'
    head_class = 'MultiLabelClsHead'
    result_form = "a score for each class, or dict(labels=, scores=) for the image's labels"
    may_give_none = True

    def write(self, prediction: Arrays, labelled: Any, model: Any) -> None:
        classes = self.deployment.model_cfg.model.head.get('num_classes', 0)
        scores = torch.from_numpy(every_score(prediction, np.zeros(classes)))
        labelled.set_pred_score(scores).set_pred_label(torch.where(scores >= float(prediction[1][0]))[0])

    def _stored(self, scores: np.ndarray, labels: np.ndarray | None = None) -> Arrays:
        head = self.deployment.model_cfg.model.head
        cut, count = head.get('thr'), head.get('topk')
        if cut is None and count and scores.size:
            cut = np.sort(scores, axis=None)[-count:][0] if scores.size >= count else _LEAST_SCORE
        return stored_label_scores(scores, labels, _USUAL_THRESHOLD if cut is None else cut)
