"""mmpretrain's classifiers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from mmdeploy_parity.compare.final.classification import all_scores, stored_scores
from mmdeploy_parity.compare.keys import holds, refuse_misnamed
from mmdeploy_parity.models.codebase import Codebase, whole_numbers
from mmdeploy_parity.models.deployment import Deployment
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.samples.images import ImageSample


class Classification(Codebase):
    name = 'mmpretrain'
    model_class = 'ImageClassifier'
    sdk_function = 'classify'
    repair_module = 'mmdeploy_parity.repair.codebases.classification'
    result_form = 'a score for each class, or dict(labels=, scores=) for the best few'
    result_keys = ('labels', 'scores')

    @classmethod
    def serves(cls, deployment: Deployment, model: Any) -> bool:
        heads = {base.__name__ for base in type(getattr(model, 'head', None)).__mro__}
        return super().serves(deployment, model) and bool(heads & {'ClsHead', 'MultiLabelClsHead'})

    def read(self, predicted: Any, sample: ImageSample) -> Arrays:
        return stored_scores(predicted.pred_score.cpu().numpy())

    def read_program(self, result: Mapping[str, np.ndarray], sample: ImageSample) -> Arrays:
        scores, labels = result.get('result', result.get('scores')), result.get('labels')
        if scores is None:
            raise ValueError('it returned no such numbers')
        if labels is None:
            integers = {key: array for key, array in result.items() if array.dtype.kind in 'iu'}
            refuse_misnamed(integers, ('result', 'scores'), 'labels', holds(scores.size))
            if not scores.ndim or scores.dtype.kind != 'f' or not 0 < scores.size == scores.shape[-1]:
                raise ValueError(f'it is an array of {scores.dtype} with the shape {list(scores.shape)}')
            return stored_scores(scores)
        if not 0 < labels.size == scores.size:
            raise ValueError(f'it has {labels.size} labels and {scores.size} scores')
        return stored_scores(scores, whole_numbers(labels, 'labels'))

    def write(self, prediction: Arrays, labelled: Any, model: Any) -> None:
        scores = torch.from_numpy(all_scores(prediction, np.zeros(getattr(model.head, 'num_classes', 0))))
        labelled.set_pred_score(scores).set_pred_label(scores.argmax())
