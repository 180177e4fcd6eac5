"""mmseg's segmentors."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from mmengine import Config
from mmengine.structures import PixelData

from mmdeploy_parity.compare.final.base import NOT_FINITE
from mmdeploy_parity.compare.final.segmentation import label_map, stored_labels
from mmdeploy_parity.models.codebase import Codebase, whole_numbers
from mmdeploy_parity.models.deployment import Deployment
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.models.preprocessing import Steps
from mmdeploy_parity.samples.images import ImageSample


class Segmentation(Codebase):
    name = 'mmseg'
    kind = 'segmentation'
    model_class = 'EncoderDecoder'
    sdk_function = 'segment'
    repair_module = 'mmdeploy_parity.repair.codebases.segmentation'
    result_form = "a map of labels of the image's height and width, or one of scores for each class"
    result_keys = ('labels',)

    @classmethod
    def serves(cls, deployment: Deployment, model: Any) -> bool:
        estimates_depth = any(base.__name__ == 'DepthEstimator' for base in type(model).__mro__)
        return super().serves(deployment, model) and not estimates_depth

    def fit_steps(self, steps: Steps) -> Steps:
        from mmdeploy.codebase.mmseg.deploy.segmentation import process_model_config

        config = Config(dict(test_pipeline=copy.deepcopy(steps)))
        return process_model_config(config, [''], self.deployment.input_shape).test_pipeline

    def read(self, predicted: Any, sample: ImageSample) -> Arrays:
        if 'seg_logits' in predicted and not torch.isfinite(predicted.seg_logits.data).all():
            return NOT_FINITE
        return stored_labels(predicted.pred_sem_seg.data[0].cpu().numpy())

    def read_program(self, result: Mapping[str, np.ndarray], sample: ImageSample) -> Arrays:
        found = result.get('result', result.get('labels'))
        if found is None:
            raise ValueError('it returned no such numbers')
        maps = found.reshape(-1, *found.shape[-2:])
        if found.ndim < 2 or not found.size:
            raise ValueError(f'it has the shape {list(found.shape)}')
        if not np.isfinite(maps).all():
            return NOT_FINITE
        return stored_labels(whole_numbers(maps[0], 'labels') if len(maps) == 1 else maps.argmax(axis=0))

    def write(self, prediction: Arrays, labelled: Any, model: Any) -> None:
        labelled.pred_sem_seg = PixelData(data=torch.from_numpy(label_map(prediction)[None]).long())
