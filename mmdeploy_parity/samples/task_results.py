"""The entries of a results file for a classifier, a segmentor or a pose estimator, as a program's results."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

Entries = Sequence[Mapping[str, Any]]
# Has the keys of what a program's function returns.
Result = dict[str, np.ndarray]


class ResultsFormat(NamedTuple):
    """How one kind of result is written.

    Attributes:
        read: Turns an image's entries and the file's folder into its result, or one for each of its objects.
        entry: The form of an entry, for the error that says so.
    """

    read: Callable[[Entries, Path], list[Result]]
    entry: str


def _class_scores(entries: Entries, _: Path) -> list[Result]:
    if any('scores' in entry for entry in entries):
        return [{key: np.array(_only(entries)[key], float) for key in ('scores', 'labels') if key in entries[0]}]
    labels = _column(entries, 'category_id')
    if len(set(labels.tolist())) < len(labels):
        raise ValueError('it has a category_id twice')
    return [dict(labels=labels, scores=_column(entries, 'score'))]


def _label_map(entries: Entries, folder: Path) -> list[Result]:
    from pycocotools import mask

    if any('file_name' in entry for entry in entries):
        with Image.open(folder / _only(entries)['file_name']) as image:
            if len(image.getbands()) > 1:
                raise ValueError(f'{entries[0]["file_name"]} has colours, and not one label for each pixel')
            return [dict(labels=np.array(image, np.int64))]
    labels = np.zeros(entries[0]['segmentation']['size'], np.int64)
    for entry, label in zip(entries, _column(entries, 'category_id')):
        encoded = entry['segmentation']
        if list(encoded['size']) != list(labels.shape):
            raise ValueError('its masks have several sizes')
        if isinstance(encoded['counts'], list):
            encoded = mask.frPyObjects(encoded, *labels.shape)
        labels[mask.decode(encoded) > 0] = label
    return [dict(labels=labels)]


def _objects(entries: Entries, _: Path) -> list[Result]:
    points = _column(entries, 'keypoints').reshape(len(entries), -1, 3)
    # COCO's own format has a flag for visibility in the place of a score.
    has_scores = not np.isin(points[..., 2], (0, 1, 2)).all()
    return [dict(keypoints=one if has_scores else one[:, :2]) for one in points]


def _people(entries: Entries, _: Path) -> list[Result]:
    found = [entry for entry in entries if entry['keypoints']]
    points = _column(found, 'keypoints').reshape(len(found), -1 if found else 0, 3)
    corners, sizes = np.split(_column(found, 'bbox').reshape(len(found), 4), 2, axis=1)
    boxes, box_scores = np.c_[corners, corners + sizes], _column(found, 'score')
    return [dict(keypoints=points[..., :2], scores=points[..., 2], boxes=boxes, box_scores=box_scores)]


def _only(entries: Entries) -> Mapping[str, Any]:
    if entries[1:]:
        raise ValueError(f'it has {len(entries)} entries of a form that stands for the whole image')
    return entries[0]


def _column(entries: Entries, key: str) -> np.ndarray:
    return np.array([entry[key] for entry in entries], float)


_SCORES = ResultsFormat(
    _class_scores, '{"image_id": ..., "category_id": ..., "score": ...}, or of {"image_id": ..., "scores": [...]}'
)
# By the kind of the task's comparator.
FORMATS = dict(
    classification=_SCORES,
    multi_label=_SCORES,
    segmentation=ResultsFormat(
        _label_map,
        '{"image_id": ..., "category_id": ..., "segmentation": RLE}, or of {"image_id": ..., "file_name": "a.png"}',
    ),
    keypoints=ResultsFormat(_objects, '{"image_id": ..., "keypoints": [x, y, score, ...]}'),
    poses=ResultsFormat(
        _people, '{"image_id": ..., "keypoints": [x, y, score, ...], "bbox": [x, y, width, height], "score": ...}'
    ),
)
