"""mmpose's one-stage estimators, RTMO and YOLOX-Pose, which find the people in an image themselves."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from mmengine.structures import InstanceData

from mmdeploy_parity.compare.final.poses import CORNERS, stored_poses
from mmdeploy_parity.explain.causes import clipping, nms
from mmdeploy_parity.explain.causes.base import NoRepair, Repair
from mmdeploy_parity.explain.causes.codebase import CodebaseCause, ExportedModel, restoring
from mmdeploy_parity.explain.causes.detector import intercept
from mmdeploy_parity.models.deployment import Deployment
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.models.reference import Imitation
from mmdeploy_parity.samples.images import ImageSample
from mmdeploy_parity.tasks.pose.codebase import Pose
from mmdeploy_parity.upstream.patching import replaced

# The lowest score of a person that the verdict covers, as for a detector's box.
LOWEST_SCORE = 0.3

_HEADS = ('RTMOHead', 'YOLOXPoseHead')
_SETTINGS = 'codebase_config.post_processing'
_REWRITERS = 'mmdeploy/codebase/mmpose/models/heads/'
_NO_CAP = 100_000


class People(Pose):
    kind = 'poses'
    model_class = 'BottomupPoseEstimator'
    result_form = "dict(keypoints=, scores=, boxes=, box_scores=), with a row for each person, in the image's pixels"
    result_keys = ('keypoints', 'scores', 'boxes', 'box_scores')

    @classmethod
    def serves(cls, deployment: Deployment, model: Any) -> bool:
        return super().serves(deployment, model) and _stock_head(model) is not None

    def start(self, sample: ImageSample) -> dict[str, Any]:
        return {**self.dataset_meta, 'img_path': str(sample.path)}

    def read(self, predicted: Any, sample: ImageSample) -> Arrays:
        found = predicted.pred_instances
        parts = found.keypoints, found.keypoint_scores, found.bboxes, found.bbox_scores
        points, scores, boxes, box_scores = (torch.as_tensor(part).cpu().numpy() for part in parts)
        return self._stored_people(points, scores, boxes, box_scores, sample)

    def read_program(self, result: Mapping[str, np.ndarray], sample: ImageSample) -> Arrays:
        if lacking := [key for key in self.result_keys if key not in result]:
            raise ValueError(f'it has no {lacking[0]}')
        points, scores, boxes, box_scores = (result[key] for key in self.result_keys)
        people, count = box_scores.size, self.deployment.model_cfg.model.head.num_keypoints
        shapes = (people, count, 2), (people, count), (people, 4), (people,)
        for key, shape in zip(self.result_keys, shapes):
            if result[key].shape != shape and (people or result[key].size):
                raise ValueError(f'its {key} have the shape {list(result[key].shape)}, not {list(shape)}')
        return self._stored_people(points.reshape(shapes[0]), scores.reshape(shapes[1]), boxes, box_scores, sample)

    def not_compared(self, result: Mapping[str, np.ndarray]) -> list[str]:
        return super(Pose, self).not_compared(result)

    def write(self, prediction: Arrays, labelled: Any, model: Any) -> None:
        places, scores = prediction[:2]
        labelled.pred_instances = InstanceData(
            keypoints=places[:, :-CORNERS],
            keypoint_scores=scores[:, :-CORNERS],
            bboxes=places[:, -CORNERS:].reshape(-1, 4),
            bbox_scores=scores[:, -1],
        )

    def _stored_people(
        self, points: np.ndarray, scores: np.ndarray, boxes: np.ndarray, box_scores: np.ndarray, sample: ImageSample
    ) -> Arrays:
        cut = max(LOWEST_SCORE, self.deployment.model_cfg.model.test_cfg.get('score_thr', 0))
        scored = np.c_[boxes.reshape(-1, 4), box_scores.ravel()]
        return stored_poses(points, scores, scored, self._size(sample), self._sigmas(points.shape[1]), cut)


def _stock_head(model: Any) -> type | None:
    return next((kind for kind in type(getattr(model, 'head', None)).__mro__ if kind.__name__ in _HEADS), None)


def _around(model: Any, function: str, around: Callable) -> AbstractContextManager:
    """Route the head's calls of one of its module's functions through ``around(original, *arguments)``."""
    module = sys.modules[_stock_head(model).__module__]
    return replaced(module, function, partial(around, getattr(module, function)))


class _PeopleCause(CodebaseCause):
    source = _REWRITERS

    def locate(self, export: ExportedModel) -> str | None:
        return 'head' if isinstance(export.codebase, People) and self.is_open(export) else None

    def is_open(self, export: ExportedModel) -> bool:
        raise NotImplementedError


def _setting(export: ExportedModel, name: str) -> int:
    return (export.options.get('post_processing') or {}).get(name, -1)


class PreTopK(_PeopleCause):
    id, summary, advice = nms.PreTopK.id, nms.PreTopK.summary, nms.PreTopK.advice
    description = "The export sends at most the deploy config's pre_top_k anchors into NMS. mmpose has no such cap."

    def is_open(self, export: ExportedModel) -> bool:
        return 0 < _setting(export, 'pre_top_k') < export.model.test_cfg.get('nms_pre', _NO_CAP)

    def imitations(self, export: ExportedModel) -> list[Imitation]:
        capped = dict(export.model.test_cfg, nms_pre=_setting(export, 'pre_top_k'))
        return [Imitation(self.id, patch=lambda model: replaced(model, 'test_cfg', capped))]

    def repair(self, export: ExportedModel) -> Repair:
        # With no cap at all, mmdeploy's NMS gives the wrong indices.
        return Repair({f'{_SETTINGS}.pre_top_k': export.model.test_cfg.get('nms_pre', _NO_CAP)})


class EmptyRowKept(_PeopleCause):
    id = 'empty_row_kept'
    summary = "The last anchor's person is always returned"
    description = (
        'NMS ends its result with an empty row of index -1. The export of RTMO and YOLOX-Pose reads that as the last '
        'anchor, so a person in the lower right corner comes twice.'
    )
    advice = 'Run with --fix, which gives that row a score of 0.'

    def is_open(self, export: ExportedModel) -> bool:
        return not export.restores('empty_rows')

    def imitations(self, export: ExportedModel) -> list[Imitation]:
        return [Imitation(self.id, patch=_keeping_the_last_anchor)]

    def repair(self, export: ExportedModel) -> Repair:
        return restoring(export, '', {'codebase_config.restore.empty_rows': True})


@contextmanager
def _keeping_the_last_anchor(model: Any) -> Iterator[None]:
    def choose(original: Callable, scores: torch.Tensor, *args: Any, **kwargs: Any) -> tuple:
        kept, labels, anchors, results = original(scores, *args, **kwargs)
        labels = torch.cat([labels, labels.new_zeros(1)])
        anchors = torch.cat([anchors, anchors.new_tensor([len(scores) - 1])])
        return torch.cat([kept, scores[-1]]), labels, anchors, dict(results, labels=labels)

    def suppress(original: Callable, boxes: torch.Tensor, scores: torch.Tensor, threshold: float) -> torch.Tensor:
        last = torch.tensor([len(boxes) - 1], device=boxes.device)
        return torch.cat([original(boxes[:-1], scores[:-1], threshold), last]) if len(boxes) > 1 else last

    with _around(model, 'filter_scores_and_topk', choose), _around(model, 'nms_torch', suppress):
        yield


class KeepTopK(_PeopleCause):
    id, advice = nms.KeepTopK.id, nms.KeepTopK.advice
    summary = 'An image keeps at most keep_top_k people'
    description = "mmpose returns everyone that it finds. The export returns at most the deploy config's keep_top_k."

    def is_open(self, export: ExportedModel) -> bool:
        return self._cap(export) < _NO_CAP

    def imitations(self, export: ExportedModel) -> list[Imitation]:
        cap = self._cap(export)

        def suppress(original: Callable, *args: Any) -> torch.Tensor:
            return original(*args)[:cap]

        return [Imitation(self.id, patch=lambda model: _around(model, 'nms_torch', suppress))]

    def repair(self, export: ExportedModel) -> Repair | NoRepair:
        if 'max_per_img' in export.model.test_cfg:
            return NoRepair("Take max_per_img out of the model's test_cfg: only the export obeys it.")
        return Repair({f'{_SETTINGS}.keep_top_k': -1, f'{_SETTINGS}.max_output_boxes_per_class': _NO_CAP})

    def _cap(self, export: ExportedModel) -> int:
        in_all = export.model.test_cfg.get('max_per_img', _setting(export, 'keep_top_k'))
        return min(cap for cap in (in_all, _setting(export, 'max_output_boxes_per_class'), _NO_CAP) if cap > 0)


class BoxesNotClipped(_PeopleCause):
    id = clipping.BoxesNotClipped.id
    summary = 'Boxes are not clipped to the input'
    description = "mmpose clips each person's box to the model's input. The export does not, which shows at an edge."
    advice = 'Run with --fix, which clips them inside the graph. The keypoints are the same either way.'

    def is_open(self, export: ExportedModel) -> bool:
        return not export.restores('clipping')

    def imitations(self, export: ExportedModel) -> list[Imitation]:
        return [Imitation(self.id, patch=_unclipped)]

    def repair(self, export: ExportedModel) -> Repair:
        return restoring(export, '', {'codebase_config.restore.clipping': True})


@contextmanager
def _unclipped(model: Any) -> Iterator[None]:
    kept = []

    def suppress(original: Callable, boxes: torch.Tensor, *args: Any) -> torch.Tensor:
        indices = original(boxes, *args)
        kept.append(boxes[indices].cpu().numpy())
        return indices

    def predict(original: Callable, **arguments: Any) -> list:
        results = original(**arguments)
        for people, boxes in zip(filter(len, results), kept):
            people.bboxes = boxes
        return results

    with _around(model, 'nms_torch', suppress), intercept(model.head, 'predict', predict):
        yield


# In the order in which their imitations are applied.
PEOPLE_CAUSES: list[CodebaseCause] = [PreTopK(), EmptyRowKept(), KeepTopK(), BoxesNotClipped()]
