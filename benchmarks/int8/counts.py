"""Count what a build keeps of the ONNX model's results, with none of the product's rules."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scipy.special import softmax

_SURE, _FOUND, _SAME_PLACE = 0.4, 0.3, 0.5


def _rectangles(boxes: np.ndarray) -> np.ndarray:
    return np.c_[boxes[:, :2], boxes[:, 2:] - boxes[:, :2]].astype(float)


def detections(expected: Sequence[dict], found: Sequence[dict]) -> dict[str, float]:
    """An object has a score of 0.4 or more. It is kept if a box of its class has a score of 0.3 and an IoU of 0.5."""
    total, overlaps = 0, []
    for ours, theirs in zip(expected, found):
        sure, offered = ours['scores'] >= _SURE, theirs['scores'] >= _FOUND
        total += int(sure.sum())
        if sure.any() and offered.any():
            boxes = _rectangles(ours['boxes'][sure]), _rectangles(theirs['boxes'][offered])
            iou = coco_masks.iou(*boxes, [0] * int(offered.sum()))
            best = (iou * (ours['labels'][sure, None] == theirs['labels'][offered])).max(1)
            overlaps += best[best >= _SAME_PLACE].tolist()
    return dict(kept=len(overlaps), total=total, iou=float(np.mean(overlaps or [0])))


def classes(expected: Sequence[np.ndarray], found: Sequence[np.ndarray]) -> dict[str, float]:
    """The drift is the mean of each image's largest change of a probability."""
    ours, theirs = (softmax(np.concatenate(side), axis=1) for side in (expected, found))
    kept = int((ours.argmax(1) == theirs.argmax(1)).sum())
    return dict(kept=kept, total=len(ours), drift=float(np.abs(ours - theirs).max(1).mean()))


def texts(expected: Sequence[list[int]], found: Sequence[list[int]]) -> dict[str, float]:
    return dict(kept=sum(ours == theirs for ours, theirs in zip(expected, found)), total=len(expected))


def average_precision(annotations: Path, images: Sequence[Path], found: Sequence[dict]) -> float:
    """Return AP50:95 against a COCO file whose categories, in the order of their ids, are the model's classes."""
    labels = json.loads(annotations.read_bytes())
    ids = {Path(image['file_name']).name: image['id'] for image in labels['images']}
    categories = sorted(category['id'] for category in labels['categories'])
    results = [
        dict(image_id=ids[image.name], category_id=categories[label], bbox=box.tolist(), score=float(score))
        for image, result in zip(images, found)
        for box, score, label in zip(_rectangles(result['boxes']), result['scores'], result['labels'])
    ]
    if not results:
        return 0.0
    truth = COCO(str(annotations))
    truth.dataset.setdefault('info', {})
    evaluation = COCOeval(truth, truth.loadRes(results), 'bbox')
    evaluation.params.imgIds = [ids[image.name] for image in images]
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return float(evaluation.stats[0])
