"""The models of mmdeploy's SDK, as functions for the program worker. The SDK can abort or segfault."""

from __future__ import annotations

import functools
from typing import Any

import cv2
import numpy as np
from mmdeploy_runtime import Classifier, Detector, PoseDetector, Segmentor


@functools.lru_cache
def load(folder: str, kind: Any = Detector) -> Any:
    return kind(folder, 'cpu')


def read(image_path: str) -> np.ndarray:
    return cv2.imdecode(np.fromfile(image_path, np.uint8), cv2.IMREAD_COLOR)


def detect(image_path: str, folder: str) -> dict[str, Any]:
    image = read(image_path)
    dets, labels, patches = load(folder)(image)
    masks = np.zeros((len(dets), *image.shape[:2]), bool) if any(patch.size for patch in patches) else None
    for mask, box, patch in zip(() if masks is None else masks, np.nan_to_num(dets), patches):
        # A patch is the whole image, or starts one pixel before its box.
        left, top = (0, 0) if patch.shape == mask.shape else (max(int(corner) - 1, 0) for corner in box[:2])
        if patch.ndim == 2:
            region = mask[top : top + patch.shape[0], left : left + patch.shape[1]]
            region[:] = patch[: region.shape[0], : region.shape[1]]
    return dict(boxes=dets[:, :4], scores=dets[:, 4], labels=labels, masks=masks)


def classify(image_path: str, folder: str) -> dict[str, Any]:
    labels, scores = zip(*load(folder, Classifier)(read(image_path)))
    return dict(labels=labels, scores=scores)


def segment(image_path: str, folder: str) -> np.ndarray:
    found = load(folder, Segmentor)(read(image_path))
    return found if found.ndim == 2 or not np.isfinite(found).all() else found.argmax(axis=0)


def estimate_pose(image_path: str, folder: str, *box: list[float]) -> np.ndarray:
    return load(folder, PoseDetector)(read(image_path), *box)
