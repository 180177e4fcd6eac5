"""Other ways than mmpose's to find a heatmap's peak between its cells."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import cv2
import numpy as np

from mmdeploy_parity.explain.causes.detector import intercept

# Under this determinant of the Hessian, the SDK leaves a peak on its cell.
_SDK_FLATNESS = 1e-6


def leaving_peaks(decoder: Any, leaves: Callable[[Any, np.ndarray, int, int], bool]) -> AbstractContextManager:
    """Have an ``MSRAHeatmap`` codec put each peak for which ``leaves(decoder, heatmap, x, y)`` holds on its cell."""

    def decode(original: Callable, encoded: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        points, scores = original(encoded)
        for index, heatmap in enumerate(encoded):
            y, x = divmod(int(heatmap.argmax()), heatmap.shape[1])
            if heatmap[y, x] > 0 and leaves(decoder, heatmap, x, y):
                points[0, index] = np.array([x, y]) * decoder.scale_factor
        return points, scores

    return intercept(decoder, 'decode', decode)


def sdk_leaves(decoder: Any, heatmap: np.ndarray, x: int, y: int) -> bool:
    from mmpose.codecs.utils import gaussian_blur

    height, width = np.array(heatmap.shape) - decoder.unbiased
    if not (1 < x < width - 1 and 1 < y < height - 1):
        return True
    if not decoder.unbiased:
        return False
    logs = np.log(gaussian_blur(heatmap[None].copy(), decoder.blur_kernel_size)[0].clip(1e-10))
    hessian = np.array([np.gradient(slope) for slope in np.gradient(logs)])[..., y, x]
    return abs(np.linalg.det(hessian)) <= _SDK_FLATNESS


def refining_udp_as_the_sdk(decoder: Any) -> AbstractContextManager:
    def decode(original: Callable, encoded: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        points, scores = original(encoded)
        _, height, width = encoded.shape
        kernel = (decoder.blur_kernel_size,) * 2
        logs = np.log(np.clip([cv2.GaussianBlur(heatmap, kernel, 0) for heatmap in encoded], 0.001, 50))
        for index in np.flatnonzero(scores[0] > 0):
            y, x = divmod(int(encoded[index].argmax()), width)
            rows, columns = (np.maximum(np.arange(-1, 2) + centre, 0) for centre in (y, x))
            around = logs.take((index * height + rows[:, None]) * width + columns, mode='clip')
            points[0, index] = np.add((x, y), _newton_step(around)) / (width - 1, height - 1) * decoder.input_size
        return points, scores

    return intercept(decoder, 'decode', decode)


def _newton_step(around: np.ndarray) -> np.ndarray:
    """Return the way from the centre of 3x3 values to the top of their parabola, in x and y."""
    lines = np.array([around[1], around[:, 1], around.diagonal()], np.float64)
    along_x, along_y, along_both = lines @ (1, -2, 1)
    mixed = (along_both - along_x - along_y) / 2
    return -np.linalg.pinv([[along_x, mixed], [mixed, along_y]]) @ (lines[:2] @ (-0.5, 0, 0.5))
