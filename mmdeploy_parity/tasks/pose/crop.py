"""Other ways than mmpose's to cut an object's box out of an image, as steps of a test pipeline."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

# The SDK holds a box's size in units of this many pixels, in float32. That decides which way a half is rounded.
_UNIT = np.float32(200)


@dataclass(frozen=True)
class WidenBox:
    """The SDK takes a box's right and lower edges for the last pixels inside it."""

    def __call__(self, results: dict[str, Any]) -> dict[str, Any]:
        return results if results['is_whole_image'] else {**results, 'bbox': results['bbox'] + _floats(0, 0, 1, 1)}


@dataclass(frozen=True)
class SdkCrop:
    """Resizes the whole pixels of the enlarged box into whole pixels of the input.

    Attributes:
        size: The input's width and height.
        use_udp: Whether the region is warped as UDP does, which the SDK itself never does.
    """

    size: tuple[int, ...]
    padding: float
    use_udp: bool | None

    def __call__(self, results: dict[str, Any]) -> dict[str, Any]:
        from mmpose.structures.bbox import get_udp_warp_matrix

        image, size = results['img'], np.array(self.size)
        corner, extent = self._region(results['bbox'][0])
        first = _rounded(corner)
        start, end = np.maximum(first, 0), np.minimum(first + _rounded(extent), image.shape[1::-1])
        factor = np.float32(size[0]) / extent[0]
        to_start = _rounded(np.float32(start - first) * factor)
        to_end = np.minimum(to_start + _rounded(np.float32(end - start) * factor), size)

        # The region that the whole input then stands for.
        zoom = (to_end - to_start) / (end - start)
        centre = (start + end - 1) / 2 + (size - (to_start + to_end - 1)) / 2 / zoom
        scale = size / zoom
        if self.use_udp:
            cropped = cv2.warpAffine(image, get_udp_warp_matrix(centre, scale, 0, self.size), self.size)
        else:
            cropped = np.zeros((*size[::-1], image.shape[2]), image.dtype)
            part = cv2.resize(image[start[1] : end[1], start[0] : end[0]], tuple((to_end - to_start).tolist()))
            cropped[to_start[1] : to_end[1], to_start[0] : to_end[0]] = part
        return {**results, 'img': cropped, 'input_size': self.size, 'input_center': centre, 'input_scale': scale}

    def _region(self, box: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the corner and the size of a box that is enlarged, and brought to the input's proportions."""
        width, height = box[2:] - box[:2]
        centre = box[:2] + _floats(width, height) / 2
        ratio = np.float32(self.size[0] / self.size[1])
        fitted = _floats(width, width / ratio) if width > ratio * height else _floats(height * ratio, height)
        extent = fitted / _UNIT * np.float32(self.padding) * _UNIT
        return centre - extent / 2, extent


def _floats(*values: Any) -> np.ndarray:
    return np.array(values, np.float32)


def _rounded(values: np.ndarray) -> np.ndarray:
    """Round a half away from zero, as C does."""
    return np.trunc(values.astype(np.float64) + np.copysign(0.5, values)).astype(int)


@dataclass(frozen=True)
class StretchBox:
    """Resizes the box as it is to the input, whatever its proportions."""

    size: tuple[int, ...]

    def __call__(self, results: dict[str, Any]) -> dict[str, Any]:
        left, top, right, bottom = box = results['bbox'][0]
        cropped = cv2.resize(results['img'][int(max(top, 0)) : int(bottom), int(max(left, 0)) : int(right)], self.size)
        placing = dict(input_size=self.size, input_center=(box[:2] + box[2:]) / 2, input_scale=box[2:] - box[:2])
        return {**results, 'img': cropped, **placing}
