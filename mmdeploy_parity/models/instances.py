"""Turn mmdet's predictions into `Detections`, with the candidates that its last NMS suppressed."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from mmcv.ops import batched_nms

from mmdeploy_parity.detections import MAX_RUNNERS_UP, Detections, Mask
from mmdeploy_parity.errors import RunnerError
from mmdeploy_parity.models.module import as_array
from mmdeploy_parity.upstream.mmdet_fixes import batched_nms_replaced, modules_that_call

MAX_SUPPRESSED = 500


class _NmsCall(NamedTuple):
    boxes: torch.Tensor
    scores: torch.Tensor
    labels: torch.Tensor
    kept: torch.Tensor


class NmsWatcher:
    """Sees the last call of mmcv's ``batched_nms`` that a detector makes, and changes nothing."""

    def __init__(self) -> None:
        self._modules = modules_that_call(batched_nms)
        self._last: _NmsCall | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._last = None
        with batched_nms_replaced(self._modules, self._record):
            yield

    def _record(self, boxes: torch.Tensor, scores: torch.Tensor, idxs: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = batched_nms(boxes, scores, idxs, *args, **kwargs)
        self._last = _NmsCall(boxes, scores, idxs, result[1])
        return result

    def suppressed(self, final_boxes: np.ndarray, scale_factor: tuple[float, ...]) -> Detections | None:
        """Return the strongest candidates that were suppressed or cut off by rank, if that NMS made the final boxes."""
        if self._last is None or not len(final_boxes) or not len(self._last.kept):
            return None
        boxes, scores, labels, kept = (tensor.cpu().numpy() for tensor in self._last)
        # Mask heads scale their boxes back after NMS, the others before it.
        for scale in (np.ones(4, np.float32), np.resize(np.array(scale_factor, np.float32), 4)):
            if np.allclose(boxes[kept[0]] / scale, final_boxes[0], atol=1e-2):
                losers = np.setdiff1d(np.arange(len(scores)), kept)
                strongest = losers[np.argsort(-scores[losers])[:MAX_SUPPRESSED]]
                strongest = np.concatenate([strongest, kept[len(final_boxes) :][:MAX_RUNNERS_UP]])
                return Detections(boxes[strongest] / scale, scores[strongest], labels[strongest].astype(np.int64))
        return None


def to_detections(data_sample: Any, watcher: NmsWatcher, *, finite: bool = True) -> Detections:
    """Read a ``DetDataSample`` that was predicted under ``watcher``."""
    if 'pred_panoptic_seg' in data_sample:
        return _segments(as_array(data_sample.pred_panoptic_seg.sem_seg[0].long()), data_sample.ori_shape, finite)
    if 'pred_instances' not in data_sample:
        raise RunnerError('The model predicts no instances, so there are no detections to compare.')
    instances = data_sample.pred_instances
    # Copies, since thousands of small tensors that stay alive fragment the heap in which the feature maps come and go.
    boxes = as_array(getattr(instances.bboxes, 'tensor', instances.bboxes).float())
    if boxes.shape[1] != 4:
        raise RunnerError('Only axis-aligned boxes can be compared as detections.')
    masks = None
    if 'masks' in instances:
        masks = _masks(torch.as_tensor(instances.masks).cpu().numpy(), data_sample.ori_shape)
    return Detections(
        boxes=boxes,
        scores=as_array(instances.scores.float()),
        labels=as_array(instances.labels.long()),
        masks=masks,
        suppressed=watcher.suppressed(boxes, data_sample.get('scale_factor', (1.0, 1.0))),
        finite=finite,
    )


def _segments(ids: np.ndarray, image_shape: tuple[int, int], finite: bool) -> Detections:
    """Read a panoptic map as masks without boxes, all with the score 1. The unlabelled pixels are one of them."""
    from mmdet.evaluation.functional import INSTANCE_OFFSET

    present = np.unique(ids)
    return Detections(
        boxes=np.zeros((len(present), 4), np.float32),
        scores=np.ones(len(present), np.float32),
        labels=present % INSTANCE_OFFSET,
        masks=_masks(ids == present[:, None, None], image_shape),
        finite=finite,
    )


def _masks(bitmaps: np.ndarray, image_shape: tuple[int, int]) -> tuple[Mask, ...]:
    # Runs compare only on one canvas, and a rescaled mask can miss the image's size by a pixel.
    height, width = image_shape[:2]
    bitmaps = bitmaps[:, :height, :width]
    if bitmaps.shape[1:] != (height, width):
        bitmaps = np.pad(bitmaps, ((0, 0), (0, height - bitmaps.shape[1]), (0, width - bitmaps.shape[2])))
    return tuple(map(Mask.from_bitmap, bitmaps))
