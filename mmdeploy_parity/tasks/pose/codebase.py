"""mmpose's top-down estimators. A sample is one object's box, or else the whole image."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from mmengine.registry import MODELS
from mmengine.structures import InstanceData

from mmdeploy_parity.compare.final.keypoints import stored_keypoints
from mmdeploy_parity.compare.keys import holds, refuse_misnamed
from mmdeploy_parity.errors import InputError
from mmdeploy_parity.models.codebase import Codebase
from mmdeploy_parity.models.deployment import Deployment
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.models.preprocessing import Steps, reference_steps
from mmdeploy_parity.samples.datasets import Box
from mmdeploy_parity.samples.images import ImageSample

# For keypoints that the dataset has no constant for. COCO's own run from 0.025 to 0.107.
_USUAL_SIGMA = 0.05


class Pose(Codebase):
    name = 'mmpose'
    kind = 'keypoints'
    model_class = 'TopdownPoseEstimator'
    sdk_function = 'estimate_pose'
    repair_module = 'mmdeploy_parity.repair.codebases.pose'
    result_form = "x and y of each point in the image's pixels, or dict(keypoints=, scores=)"
    result_keys: ClassVar[tuple[str, ...]] = ('keypoints', 'scores')
    picks_peaks = True

    @cached_property
    def dataset_meta(self) -> dict[str, Any]:
        from mmdeploy.codebase.mmpose.deploy.pose_detection import _get_dataset_metainfo
        from mmpose.datasets.datasets.utils import parse_pose_metainfo

        meta = _get_dataset_metainfo(self.deployment.model_cfg)
        # For a dataset that combines or wraps others, mmdeploy returns the metainfo before it is read, or none.
        dataset = (self.deployment.model_cfg.get('test_dataloader') or {}).get('dataset') or {}
        if 'flip_indices' not in (meta or {}) and dataset.get('metainfo'):
            meta = parse_pose_metainfo(dataset['metainfo'])
        if not meta:
            raise InputError("The model config's test_dataloader needs one of mmpose's datasets, or a metainfo.")
        return meta

    def wrapper_steps(self) -> Steps:
        return reference_steps(self.deployment)

    def start(self, sample: ImageSample) -> dict[str, Any]:
        box = np.array([self._box(sample)], np.float32)
        given = dict(bbox=box, bbox_score=np.ones(1, np.float32), is_whole_image=sample.name not in self.boxes)
        return {**self.dataset_meta, **super().start(sample), **given}

    def read(self, predicted: Any, sample: ImageSample) -> Arrays:
        found = predicted.pred_instances
        return self._stored(found.keypoints[..., :2], found.keypoint_scores, sample)

    def read_program(self, result: Mapping[str, np.ndarray], sample: ImageSample) -> Arrays:
        found = result.get('result', result.get('keypoints'))
        if found is None:
            raise ValueError('it returned no such numbers')
        if found.ndim < 2 or found.shape[-1] not in (2, 3) or not 0 < found.size == np.prod(found.shape[-2:]):
            raise ValueError(f'it has the shape {list(found.shape)}')
        refuse_misnamed(result, ('result', 'keypoints'), 'scores', holds(found.shape[-2]))
        scores = result.get('scores', found[..., 2:])
        if scores.size not in (0, found.shape[-2]):
            raise ValueError(f'it has {scores.size} scores for {found.shape[-2]} points')
        return self._stored(found[..., :2], scores, sample)

    def not_compared(self, result: Mapping[str, np.ndarray]) -> list[str]:
        has_scores = 'scores' in result or any(array.shape[-1:] == (3,) for array in result.values())
        unscored = [] if has_scores else ["The keypoints' scores: your program returns none."]
        return [*unscored, *super().not_compared(result)]

    def write(self, prediction: Arrays, labelled: Any, model: Any) -> None:
        points, scores = prediction[:2]
        given = labelled.gt_instances
        labelled.pred_instances = InstanceData(
            keypoints=points,
            keypoint_scores=scores if scores.size else np.ones(points.shape[:2]),
            bboxes=given.bboxes,
            bbox_scores=given.bbox_scores,
        )

    def _stored(self, points: np.ndarray, scores: np.ndarray, sample: ImageSample) -> Arrays:
        left, top, right, bottom = self._box(sample)
        side = np.sqrt(max((right - left) * (bottom - top), 1))
        return stored_keypoints(points, scores, self._size(sample), 2 * self._sigmas(points.shape[-2]) * side)

    def _sigmas(self, count: int) -> np.ndarray:
        sigmas = np.asarray(self.dataset_meta.get('sigmas', ()))
        return sigmas if sigmas.shape == (count,) else np.full(count, _USUAL_SIGMA)

    def _box(self, sample: ImageSample) -> Box:
        return self.boxes.get(sample.name) or (0, 0, *self._size(sample))

    def _size(self, sample: ImageSample) -> tuple[int, int]:
        if sample.path not in self._sizes:
            height, width = sample.read().shape[:2]
            self._sizes[sample.path] = width, height
        return self._sizes[sample.path]

    @cached_property
    def _sizes(self) -> dict[Any, tuple[int, int]]:
        return {}


def is_top_down(deployment: Deployment) -> bool:
    """Tell before the model is built, since that decides what a sample is."""
    deployment.task  # noqa: B018 - registers the codebase's models and datasets
    kind = deployment.model_cfg.model.get('type')
    with MODELS.switch_scope_and_registry(deployment.codebase) as registry:
        found = registry.get(kind) if isinstance(kind, str) else kind
    return any(base.__name__ == Pose.model_class for base in getattr(found, '__mro__', ()))
