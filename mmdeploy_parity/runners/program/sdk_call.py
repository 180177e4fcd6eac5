"""A detector in mmdeploy's SDK, as a function for the program worker. The SDK can abort or segfault."""

from __future__ import annotations

import functools
from typing import Any

import cv2
import numpy as np
from mmdeploy_runtime import Detector


@functools.lru_cache
def load(folder: str) -> Any:
    return Detector(folder, 'cpu')


def detect(image_path: str, folder: str) -> dict[str, Any]:
    image = cv2.imdecode(np.fromfile(image_path, np.uint8), cv2.IMREAD_COLOR)
    dets, labels, patches = load(folder)(image)
    masks = np.zeros((len(dets), *image.shape[:2]), bool) if any(patch.size for patch in patches) else None
    for mask, box, patch in zip(() if masks is None else masks, np.nan_to_num(dets), patches):
        # A patch is the whole image, or starts one pixel before its box.
        left, top = (0, 0) if patch.shape == mask.shape else (max(int(corner) - 1, 0) for corner in box[:2])
        if patch.ndim == 2:
            region = mask[top : top + patch.shape[0], left : left + patch.shape[1]]
            region[:] = patch[: region.shape[0], : region.shape[1]]
    return dict(boxes=dets[:, :4], scores=dets[:, 4], labels=labels, masks=masks)
