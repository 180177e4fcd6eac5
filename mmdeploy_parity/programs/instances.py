"""A detection's mask or keypoints, in the image's pixels. These functions are copied into ``infer.py``.

A point of the image lies at ``point * factor + offset`` in the model's input. A mask is returned as its left edge, its
top edge and its pixels.
"""

from __future__ import annotations

import cv2
import numpy as np


def keypoints_in_image(further: np.ndarray, head: dict, factor: np.ndarray, offset: np.ndarray) -> np.ndarray:
    """Return x, y and the score of each detection's points. Points that come without a score get 1."""
    points = further.reshape(len(further), *head['keypoints'])
    scores = points[..., 2:] if head['keypoints'][1] == 3 else np.ones_like(points[..., :1])
    return np.concatenate([(points[..., :2] * head['unit'] - offset) / factor, scores], axis=2).astype(np.float32)


def sampled(values: np.ndarray, area: np.ndarray, box: np.ndarray, image_size: tuple, border: int) -> tuple:
    """Stretch a map over an area of the image, and return its values at the pixels whose centres lie in a box."""
    first, last = np.ceil(np.nan_to_num(box).reshape(2, 2) - 0.5).clip(0, image_size).astype(int)
    if (last <= first).any() or (area[2:] <= area[:2]).any():
        return 0, 0, np.zeros((0, 0), np.float32)
    steps = np.array(values.shape[::-1]) / (area[2:] - area[:2])
    matrix = np.column_stack([np.diag(steps), (first + 0.5 - area[:2]) * steps - 0.5])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return *first, cv2.warpAffine(np.float32(values), matrix, (last - first).tolist(), flags=flags, borderMode=border)


def mask_from_prototypes(
    prototypes: np.ndarray, coefficients: np.ndarray, box: np.ndarray, input_area: np.ndarray, image_size: tuple
) -> tuple:
    """Weigh YOLO's prototypes, which cover the model's input, and keep the part within the box."""
    logits = np.tensordot(np.float32(coefficients), prototypes, 1)
    left, top, values = sampled(logits, input_area, box, image_size, cv2.BORDER_REPLICATE)
    return left, top, values > 0


def mask_from_box(probabilities: np.ndarray, box: np.ndarray, image_size: tuple, threshold: float) -> tuple:
    """Paste the small mask that Mask R-CNN predicts for a box: bilinear, with zeros around it."""
    weights = []
    for start, end, pixels, count in zip(box[:2], box[2:], image_size, probabilities.shape[::-1]):
        positions = (np.arange(pixels) + 0.5 - start) / max(end - start, 1e-6) * count - 0.5
        weights.append(np.maximum(1 - np.abs(positions[:, None] - np.arange(count)), 0))
    return 0, 0, weights[1] @ probabilities @ weights[0].T > threshold


def mask_from_input(probabilities: np.ndarray, input_area: np.ndarray, image_size: tuple, threshold: float) -> tuple:
    """Bring a mask that covers the model's input to the image."""
    left, top, values = sampled(
        probabilities, input_area, np.array([0, 0, *image_size]), image_size, cv2.BORDER_REPLICATE
    )
    return left, top, values > threshold


def whole_masks(masks: list, image_size: tuple) -> np.ndarray:
    """Return the masks as one array of the shape (detections, height, width)."""
    whole = np.zeros((len(masks), *image_size[::-1]), bool)
    for canvas, (left, top, pixels) in zip(whole, masks):
        canvas[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels
    return whole
