"""Recognise the outputs of a model that ends at its heads, with a few maps for each level of the pyramid."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mmdeploy_parity.programs.yolo import heads
from mmdeploy_parity.programs.yolo.layout import Layout
from mmdeploy_parity.programs.yolo.observation import Observation, are_scores

_ANCHORS_PER_CELL = 3
# How many values stand for one distance: YOLOv6 and YOLO26 have one, YOLOv8 has 16 and PP-YOLOE 17.
_BINS = (1, 16, 17)
_USUAL_BINS = 16


class _Levels:
    """The positions of the outputs by level, the finest first."""

    def __init__(self, seen: Observation):
        self.seen = seen
        by_stride = defaultdict(list)
        for index in range(len(seen.outputs)):
            if index != seen.prototypes:
                by_stride[seen.stride_of(index)].append(index)
        self.others = by_stride.pop(None, [])
        self.strides = sorted(filter(None, by_stride))
        self.positions = [by_stride[stride] for stride in self.strides]

    @property
    def are_alike(self) -> bool:
        channels = {tuple(self.seen.outputs[index].shape[1] for index in level) for level in self.positions}
        return len(self.positions) > 1 and len(channels) == 1

    def tables(self) -> list[np.ndarray]:
        """Return each of a level's maps as a table with a row for each cell of every level and sample."""
        columns = zip(*self.positions)
        return [np.concatenate([_as_table(self.seen.outputs[index]) for index in column]) for column in columns]

    def settings(self, used: Sequence[int], **more: Any) -> dict[str, Any]:
        masks = {} if self.seen.prototypes is None else dict(prototypes=self.seen.prototypes)
        levels = [[level[place] for place in used] for level in self.positions]
        return dict(strides=self.strides, levels=levels, **more, **masks)


def _as_table(output: np.ndarray) -> np.ndarray:
    cells_first = output.transpose(0, 2, 3, 1, *range(4, output.ndim))
    return cells_first.reshape(np.prod(cells_first.shape[:3]), -1)


def map_layouts(seen: Observation) -> Iterator[Layout]:
    levels = _Levels(seen)
    if not levels.are_alike:
        return
    tables = levels.tables()
    readers = [_keypoint_maps] if levels.others else [_anchor_maps, _offset_maps, _distance_maps, _joined_maps]
    yield from filter(None, (read(levels, tables) for read in readers))


def _anchor_maps(levels: _Levels, tables: list[np.ndarray]) -> Layout | None:
    main, *further = tables
    coefficients = _ANCHORS_PER_CELL * levels.seen.coefficients
    classes, remainder = divmod(main.shape[1] - 5 * _ANCHORS_PER_CELL, _ANCHORS_PER_CELL)
    if remainder or not levels.seen.allows_classes(classes) or sum(table.shape[1] for table in further) != coefficients:
        return None
    logits = not are_scores(main)
    if logits and not _are_anchor_logits(main.reshape(len(main), _ANCHORS_PER_CELL, -1)):
        return None
    settings = levels.settings(range(len(tables)), classes=classes, logits=logits)
    words = f"a map for each level, with each anchor's box, objectness and class scores{' as logits' * logits}"
    return Layout('yolov5', heads.decode_anchor_maps, settings, words, is_split=True)


def _are_anchor_logits(values: np.ndarray) -> bool:
    """Each anchor's offsets lie around 0, and most cells hold no object."""
    means = values.mean(axis=0)
    return bool((np.abs(means[:, :2]) < 1).all() and (means[:, 4] < -2).all())


def _offset_maps(levels: _Levels, tables: list[np.ndarray]) -> Layout | None:
    main, classes = tables[0], tables[0].shape[1] - 5
    if len(tables) > 1 or levels.seen.coefficients or not levels.seen.allows_classes(classes):
        return None
    if are_scores(main[:, :4]) or not are_scores(main[:, 4:]):
        return None
    words = "a map for each level, with each cell's offset, logarithm of the size, objectness and class scores"
    return Layout('yolox', heads.decode_offset_maps, levels.settings([0], classes=classes), words, is_split=True)


def _distance_maps(levels: _Levels, tables: list[np.ndarray]) -> Layout | None:
    """A level has its distances, its scores, perhaps the sum of the scores, and perhaps mask coefficients."""
    seen, channels = levels.seen, [table.shape[1] for table in tables]
    masks = [seen.coefficients] if seen.coefficients else []
    if len(channels) < 2 or channels[2:] not in (masks, [1, *masks]) or channels[0] / 4 not in _BINS:
        return None
    distances, scores = tables[:2]
    logits = not are_scores(scores)
    is_unclear = logits and (channels[0] == channels[1] or scores.mean() > 0)
    if is_unclear or are_scores(distances) or not seen.allows_classes(channels[1]):
        return None
    used = [0, 1, -1] if masks else [0, 1]
    return _by_distances(levels, used, bins=channels[0] // 4, classes=channels[1], logits=logits, points=None)


def _joined_maps(levels: _Levels, tables: list[np.ndarray]) -> Layout | None:
    """One map holds the distances and the logits. Nothing but the class names tells it from one with landmarks."""
    classes = len(levels.seen.metadata.class_names)
    if not classes or levels.seen.coefficients or [table.shape[1] for table in tables] != [4 * _USUAL_BINS + classes]:
        return None
    logits = not are_scores(tables[0][:, -classes:])
    return _by_distances(levels, [0], bins=_USUAL_BINS, classes=classes, logits=logits, points=None)


def _keypoint_maps(levels: _Levels, tables: list[np.ndarray]) -> Layout | None:
    """Rockchip's pose models have such a joined map for each level, and all decoded points in one more output."""
    seen, classes = levels.seen, tables[0].shape[1] - 4 * _USUAL_BINS
    points = seen.outputs[levels.others[0]]
    fits = points.ndim == 4 and points.shape[2] == 3 and len(points) * points.shape[3] == len(tables[0])
    if not fits or len(tables) + len(levels.others) != 2 or not seen.allows_classes(classes):
        return None
    more = dict(points=levels.others[0], keypoints=list(points.shape[1:3]), unit=[1, 1])
    logits = not are_scores(tables[0][:, -classes:])
    return _by_distances(levels, [0], bins=_USUAL_BINS, classes=classes, logits=logits, **more)


def _by_distances(levels: _Levels, used: Sequence[int], **settings: Any) -> Layout:
    bins = f', each in {settings["bins"]} bins' if settings['bins'] > 1 else ''
    scores = 'logits' if settings['logits'] else 'scores'
    words = f'maps for each level, with the distances to the four edges in strides{bins}, and then the class {scores}'
    needs_nms = not levels.seen.metadata.needs_no_nms
    family = 'yolov8' if needs_nms else 'yolov10'
    return Layout(family, heads.decode_distance_maps, levels.settings(used, **settings), words, needs_nms, True)
