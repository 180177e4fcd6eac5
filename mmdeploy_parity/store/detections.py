"""One model's detections on every sample, in one ``.npz`` file."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mmdeploy_parity.detections import Detections, Mask
from mmdeploy_parity.store.arrays import load_arrays


def load_detections(path: Path) -> dict[str, Detections]:
    """Read stored detections, by sample name."""
    return unpack_detections(load_arrays(path))


def pack_detections(detections: Mapping[str, Detections]) -> dict[str, np.ndarray]:
    rows = list(detections.values())
    masks = [mask.edges for row in rows for mask in row.masks or ()]
    return {
        'names': np.array(list(detections), str),
        'finite': np.array([row.finite for row in rows], bool),
        'has_masks': np.array([row.masks is not None for row in rows], bool),
        'mask_lengths': np.array([len(edges) for edges in masks], np.int64),
        'mask_edges': np.concatenate([np.zeros(0, np.int64), *masks]),
        **_pack('', rows),
        **_pack_keypoints(rows),
        **_pack('suppressed_', [row.suppressed or Detections() for row in rows]),
    }


def unpack_detections(arrays: Mapping[str, np.ndarray]) -> dict[str, Detections]:
    masks = map(Mask, _split(arrays['mask_edges'], arrays['mask_lengths']))
    columns = (_unpack('', arrays), _unpack('suppressed_', arrays), arrays['has_masks'], arrays['finite'].tolist())
    keypoints = _unpack_keypoints(arrays)
    return {
        name: Detections(
            boxes,
            scores,
            labels,
            masks=tuple(next(masks) for _ in range(len(scores))) if has_masks else None,
            suppressed=Detections(*suppressed) if len(suppressed[0]) else None,
            finite=finite,
            keypoints=keypoints.get(name),
        )
        for name, (boxes, scores, labels), suppressed, has_masks, finite in zip(arrays['names'].tolist(), *columns)
    }


_COLUMNS = ('boxes', 'scores', 'labels')


def _pack(prefix: str, rows: Sequence[Detections]) -> dict[str, np.ndarray]:
    arrays = {prefix + key: np.concatenate([getattr(row, key) for row in (Detections(), *rows)]) for key in _COLUMNS}
    return {f'{prefix}counts': np.array([len(row) for row in rows], np.int64), **arrays}


def _unpack(prefix: str, arrays: Mapping[str, np.ndarray]) -> Iterator[tuple[Any, ...]]:
    return zip(*(_split(arrays[prefix + key], arrays[f'{prefix}counts']) for key in _COLUMNS))


def _pack_keypoints(rows: Sequence[Detections]) -> dict[str, np.ndarray]:
    points = [row.keypoints for row in rows if row.keypoints is not None]
    if not points:
        return {}
    return {
        'has_keypoints': np.array([row.keypoints is not None for row in rows], bool),
        'keypoint_shapes': np.array([array.shape for array in points], np.int64),
        'keypoints': np.concatenate([array.ravel() for array in points]),
    }


def _unpack_keypoints(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the keypoints by sample name. The file of a model without keypoints has no such arrays."""
    if 'keypoints' not in arrays:
        return {}
    names, shapes = arrays['names'][arrays['has_keypoints']].tolist(), arrays['keypoint_shapes']
    return dict(zip(names, map(np.reshape, _split(arrays['keypoints'], shapes.prod(axis=1)), shapes)))


def _split(array: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
    ends = np.cumsum(lengths).tolist()
    return [array[start:end] for start, end in zip([0, *ends], ends)]
