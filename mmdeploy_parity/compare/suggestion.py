"""The task that a model's outputs look like. It is only ever suggested, never assumed."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mmdeploy_parity.compare.raw import Arrays

_EMBEDDING_WIDTHS = (128, 192, 256, 384, 512, 768, 1024, 1280, 1536, 2048, 4096)
# The hand, COCO's body, Halpe's, BlazePose's, the 68- and 98-point faces, and COCO's whole body.
_SKELETONS = (17, 21, 26, 33, 68, 98, 133)


def suggest_task(outputs: Arrays, squashed_by: Sequence[str | None]) -> str | None:
    """Return the task that one sample's outputs look like. ``squashed_by`` names each one's Sigmoid or Softmax."""
    shapes = [np.squeeze(output).shape for output in outputs]
    if len(shapes) != 1:
        return _of_several(shapes)
    (shape,), (output,), (squash,) = shapes, outputs, squashed_by
    if len(shape) == 1:
        return 'embedding' if not squash and shape[0] in _EMBEDDING_WIDTHS else 'classification'
    if len(shape) == 2 and shape[1] in (2, 3):
        return 'keypoints'
    if len(shape) == 2 and output.ndim == 3 and output.dtype.kind == 'f':
        return _of_a_table(shape, squash)
    return _of_maps(shape, squash, is_float=output.dtype.kind == 'f')


def _of_several(shapes: Sequence[tuple[int, ...]]) -> str | None:
    """Two tables with a row for each point of a skeleton are SimCC. A long table of four or five columns is boxes."""
    tables = [shape for shape in shapes if len(shape) == 2]
    if len(shapes) == len(tables) == 2 and all(rows in _SKELETONS for rows, _ in tables):
        return 'keypoints'
    return 'detection' if any(rows > 50 and columns in (4, 5) for rows, columns in tables) else None


def _of_a_table(shape: tuple[int, ...], squash: str | None) -> str | None:
    if squash == 'Softmax':
        return 'text'
    # A row or a column for each anchor, as YOLO gives.
    return 'detection' if max(shape) >= 1000 and 5 <= min(shape) <= 128 and max(shape) > 20 * min(shape) else None


def _of_maps(shape: tuple[int, ...], squash: str | None, *, is_float: bool) -> str | None:
    if len(shape) == 3 and shape[0] in _SKELETONS and shape[1] != shape[2] and not squash:
        return 'keypoints'
    is_map = len(shape) in (2, 3) and min(shape[-2:]) >= 32
    return 'segmentation' if is_map and (squash or not is_float) else None
