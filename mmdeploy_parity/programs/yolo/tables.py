"""Recognise the outputs that hold a row for each candidate, as the YOLO projects export them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from mmdeploy_parity.programs.yolo import heads
from mmdeploy_parity.programs.yolo.layout import Layout
from mmdeploy_parity.programs.yolo.observation import Observation, are_scores

_STRIDES = (4, 8, 16, 32, 64)
# The usual three come first, then every other run of neighbours.
_PYRAMIDS = [(8, 16, 32), *(_STRIDES[start:end] for start in range(5) for end in range(start + 1, 6))]
_ANCHORS_PER_CELL = (1, 3)
_FOLLOWS = 0.7
# Nearly all coordinates lie below this if they are fractions of the input, and nearly all offsets below the second.
_LARGEST_FRACTION, _LARGEST_OFFSET = 2, 10


class _Grid(NamedTuple):
    """The cells that a table's rows stand for. ``centres`` has each row's x and y."""

    strides: tuple[int, ...]
    anchors: int
    centres: np.ndarray


def table_layouts(seen: Observation) -> Iterator[Layout]:
    """Yield each way in which the only output of three axes can be read."""
    positions = [index for index, output in enumerate(seen.outputs) if output.ndim == 3]
    if len(positions) != 1:
        return
    output = seen.outputs[positions[0]]
    if final := _final_rows(seen, positions[0]):
        yield final
        return
    for transposed in (False, True):
        table = output.transpose(0, 2, 1) if transposed else output
        place = dict(output=positions[0], transposed=transposed)
        if table.shape[2] >= 5:
            yield from _anchor_rows(seen, table, place)


def _final_rows(seen: Observation, position: int) -> Layout | None:
    """Such rows are sorted by score, and have a label where other tables have a second score."""
    table = seen.outputs[position]
    if table.shape[2] < 6 or not are_scores(table[..., 4]):
        return None
    scores, labels = table[..., 4], table[..., 5]
    signs = np.diff(scores) <= 0, labels == np.rint(labels), labels >= 0
    has_corners = (table[..., 2:4] >= table[..., :2]).mean() > 0.9
    further = _further_columns(seen, table[..., 6:])
    if further is None or not (has_corners and scores.any() and all(sign.all() for sign in signs)):
        return None
    settings = dict(output=position, unit=_unit(table[scores > 0], seen), **further)
    words = 'a row of x1, y1, x2, y2, score and label for each detection'
    return Layout('yolov10', heads.decode_final, settings, words, needs_nms=False)


def _anchor_rows(seen: Observation, table: np.ndarray, place: dict[str, Any]) -> Iterator[Layout]:
    grid = _find_grid(seen, table.shape[1])
    form = _box_form(table, grid)
    is_vouched_for = seen.is_named or bool(seen.metadata.class_names)
    if is_vouched_for and grid is None and table.shape[1] > table.shape[2]:
        form = 'centres'  # Its strides are unusual, so the values cannot be held against the cells.
    if form is None:
        return
    for family, objectness in _families(table, form, grid, transposed=place['transposed']):
        columns = _score_columns(seen, table[..., 4:], objectness, grid)
        if columns is None:
            continue
        unit = [1, 1] if form == 'offsets' else _unit(table, seen)
        settings = dict(place, boxes=form, unit=unit, objectness=objectness, **columns)
        if grid and form == 'offsets':
            settings.update(size=list(seen.size), strides=list(grid.strides))
        yield Layout(family, heads.decode_table, settings, _describe(settings))


def _families(table: np.ndarray, form: str, grid: _Grid | None, *, transposed: bool) -> list[tuple[str, int]]:
    """Return the conventions that can have such a table, each with its number of columns for objectness."""
    if form == 'offsets':
        return [('yolox', 1)]
    if (grid and grid.anchors > 1) or (table[..., 4] == 1).all():  # YOLOv6 fills the column with ones.
        return [('yolov5', 1)]
    return [('yolov8', 0)] if transposed else [('yolov8', 0), ('yolov5', 1), ('yolox', 1)]


def _find_grid(seen: Observation, rows: int) -> _Grid | None:
    for strides in _PYRAMIDS:
        for anchors in _ANCHORS_PER_CELL:
            places, steps = heads.grid(list(seen.size), list(strides), anchors)
            if len(places) == rows:
                return _Grid(strides, anchors, (places + 0.5) * steps)
    return None


def _box_form(table: np.ndarray, grid: _Grid | None) -> str | None:
    """Decoded coordinates move with their cells. Sizes and offsets do not."""
    if grid is None:
        return None
    if _follows_grid(table[..., :2], grid):
        return 'corners' if _follows_grid(table[..., 2:4], grid) else 'centres'
    are_small = np.percentile(np.abs(table[..., :4]), 99) < _LARGEST_OFFSET
    return 'offsets' if are_small and grid.anchors == 1 and not are_scores(table[..., :4]) else None


def _follows_grid(points: np.ndarray, grid: _Grid) -> bool:
    """Whether the two columns are an x and a y that lie near each row's cell."""
    centres = np.broadcast_to(grid.centres, points.shape)
    pairs = ((points[..., axis].ravel(), centres[..., axis].ravel()) for axis in (0, 1))
    return all(np.ptp(ours) > 0 and np.corrcoef(ours, theirs)[0, 1] > _FOLLOWS for ours, theirs in pairs)


def _unit(table: np.ndarray, seen: Observation) -> list[int]:
    """Some exports give boxes as fractions of the input, with the same shapes and metadata."""
    return list(seen.size) if np.percentile(np.abs(table[..., :4]), 95) <= _LARGEST_FRACTION else [1, 1]


def _score_columns(seen: Observation, columns: np.ndarray, objectness: int, grid: _Grid | None) -> dict | None:
    """Return the number of classes and what follows them, if the columns after the box can be read so."""
    count = columns.shape[2]
    if seen.metadata.class_names:
        scores = objectness + len(seen.metadata.class_names)
    elif seen.prototypes is not None:
        scores = count - seen.coefficients
    else:
        scores = next((n for n in range(count) if _ends_scores(columns[..., n : n + 2], grid)), count)
    if not objectness < scores <= count or not are_scores(columns[..., :scores]):
        return None
    is_guess = scores < count and seen.prototypes is None and not seen.metadata.keypoints
    if is_guess and not _ends_scores(columns[..., scores : scores + 2], grid):  # These may be more classes.
        return None
    further = _further_columns(seen, columns[..., scores:])
    return None if further is None else dict(classes=scores - objectness, **further)


def _ends_scores(pair: np.ndarray, grid: _Grid | None) -> bool:
    is_point = grid is not None and pair.shape[2] == 2 and _follows_grid(pair, grid)
    return is_point or not are_scores(pair[..., 0])


def _further_columns(seen: Observation, columns: np.ndarray) -> dict[str, Any] | None:
    """Return the settings for mask coefficients, keypoints or nothing. None if the columns are none of those."""
    count, stated = columns.shape[2], seen.metadata.keypoints
    if seen.prototypes is not None:
        return dict(prototypes=seen.prototypes) if count == seen.coefficients else None
    if stated:
        return dict(keypoints=stated) if count == stated[0] * stated[1] and stated[1] in (2, 3) else None
    if count == 0:
        return {}
    has_point_scores = count % 3 == 0 and are_scores(columns[..., 2::3])
    return dict(keypoints=[count // 3, 3]) if has_point_scores else None


def _describe(settings: dict[str, Any]) -> str:
    boxes = dict(
        centres='the centre and the size',
        corners='x1, y1, x2, y2',
        offsets='the offset from its cell and the logarithm of its size, in strides',
    )
    line = 'column' if settings['transposed'] else 'row'
    objectness = ', objectness' * settings['objectness']
    return f'a {line} for each anchor, with {boxes[settings["boxes"]]}{objectness} and class scores'
