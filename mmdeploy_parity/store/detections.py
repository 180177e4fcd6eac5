"""One model's detections on every sample, in one ``.npz`` file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from mmdeploy_parity.detections import Detections, Mask
from mmdeploy_parity.files import replacing


def save_detections(path: Path, detections: Mapping[str, Detections]) -> None:
    """Store detections by sample name."""
    rows = list(detections.values())
    masks = [mask.edges for row in rows for mask in row.masks or ()]
    arrays = {
        'names': np.array(list(detections), str),
        'finite': np.array([row.finite for row in rows], bool),
        'has_masks': np.array([row.masks is not None for row in rows], bool),
        'mask_lengths': np.array([len(edges) for edges in masks], np.int64),
        'mask_edges': np.concatenate([np.zeros(0, np.int64), *masks]),
        **_pack('', rows),
        **_pack('suppressed_', [row.suppressed or Detections() for row in rows]),
    }
    with replacing(path) as partial:
        np.savez(partial, **arrays)


def load_detections(path: Path) -> dict[str, Detections]:
    """Read what `save_detections` stored."""
    with np.load(path, allow_pickle=False) as archive:
        arrays = dict(archive)
    masks = map(Mask, _split(arrays['mask_edges'], arrays['mask_lengths']))
    columns = (_unpack('', arrays), _unpack('suppressed_', arrays), arrays['has_masks'], arrays['finite'].tolist())
    return {
        name: replace(
            row,
            masks=tuple(next(masks) for _ in range(len(row))) if has_masks else None,
            suppressed=suppressed or None,
            finite=finite,
        )
        for name, row, suppressed, has_masks, finite in zip(arrays['names'].tolist(), *columns)
    }


_COLUMNS = ('boxes', 'scores', 'labels')


def _pack(prefix: str, rows: Sequence[Detections]) -> dict[str, np.ndarray]:
    arrays = {prefix + key: np.concatenate([getattr(row, key) for row in (Detections(), *rows)]) for key in _COLUMNS}
    return {f'{prefix}counts': np.array([len(row) for row in rows], np.int64), **arrays}


def _unpack(prefix: str, arrays: Mapping[str, np.ndarray]) -> list[Detections]:
    boxes, scores, labels = (_split(arrays[prefix + key], arrays[f'{prefix}counts']) for key in _COLUMNS)
    return list(map(Detections, boxes, scores, labels))


def _split(array: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
    return np.split(array, np.cumsum(lengths))[:-1]
