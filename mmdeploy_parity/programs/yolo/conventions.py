"""The conventions of the YOLO families, and the choice among them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mmdeploy_parity.errors import InputError, suggest
from mmdeploy_parity.programs.yolo import heads
from mmdeploy_parity.programs.yolo.layout import Layout
from mmdeploy_parity.programs.yolo.maps import map_layouts
from mmdeploy_parity.programs.yolo.observation import Observation
from mmdeploy_parity.programs.yolo.tables import table_layouts


@dataclass(frozen=True)
class Convention:
    """How a family's own project prepares an image.

    Attributes:
        std: What its pixels are divided by.
    """

    title: str
    channel_order: str = 'rgb'
    std: float = 255
    resize: str = 'letterbox_center'


CONVENTIONS = {
    'yolov5': Convention('YOLOv5'),
    'yolov8': Convention('YOLOv8 or YOLO11'),
    'yolov10': Convention('YOLOv10 or YOLO26'),
    'yolox': Convention('YOLOX', 'bgr', 1, 'letterbox'),
}
# That of the demos in Rockchip's model zoo, for every family.
USUAL_NMS_IOU = 0.45
_ALIASES = {'yolo11': 'yolov8', 'yolov11': 'yolov8', 'yolo26': 'yolov10', 'yolov26': 'yolov10'}
_NAMES = 'yolov5, yolov8, yolo11, yolov10, yolo26 and yolox'
_OWN_DECODER = 'give a decoder of your own with --decode FILE.py:FUNCTION'

# The width and the height of each anchor of YOLOv5's three levels, as they were fitted to COCO.
COCO_ANCHORS = (10, 13, 16, 30, 33, 23, 30, 61, 62, 45, 59, 119, 116, 90, 156, 198, 373, 326)
# The setting that each of Ultralytics' tasks needs. Its other tasks have no plain boxes.
_NEEDED = {None: 'classes', 'detect': 'classes', 'segment': 'prototypes', 'pose': 'keypoints'}


def family_named(name: str) -> str:
    """Return the convention of a built-in decoder's name. Masks, keypoints and split heads are found by themselves."""
    stem = re.sub(r'[-_](seg|pose|split)', '', name.strip().lower())
    if _ALIASES.get(stem, stem) not in CONVENTIONS:
        hint = suggest(stem, [*CONVENTIONS, *_ALIASES])
        raise InputError(f'The decoder must be given as FILE.py:FUNCTION or by its name, not as {name}. {hint}')
    return _ALIASES.get(stem, stem)


def recognise(seen: Observation, family: str | None, shapes: str) -> Layout:
    """Return the only layout that fits, or raise `InputError` with the choices.

    Args:
        family: The convention that the user has named, if any.
        shapes: Those of the outputs, in words.
    """
    fitting = [layout for layout in (*table_layouts(seen), *map_layouts(seen)) if _serves_task(layout, seen)]
    if family == 'yolov10':  # Its heads are YOLOv8's, and only the selection differs.
        fitting = [replace(one, family=family, needs_nms=False) if one.family == 'yolov8' else one for one in fitting]
    chosen = [layout for layout in fitting if family in (None, layout.family)]
    if len(chosen) == 1:
        return chosen[0]
    choices = ' or '.join(f'--decode {layout.family} ({layout.words})' for layout in fitting)
    if chosen:
        raise InputError(f'The outputs {shapes} can be read in several ways. Choose {choices}, or {_OWN_DECODER}.')
    if fitting:
        raise InputError(f'The outputs {shapes} are not those of {family}. They fit {choices}. Else {_OWN_DECODER}.')
    task = f', for the task {seen.metadata.task!r} of its metadata' if seen.metadata.task else ''
    raise InputError(
        f'Detection needs a decoder for this model. The shapes and the values of its outputs {shapes} fit none of the '
        f'built-in ones{task}. Those are {_NAMES}, whole or split at the heads. So {_OWN_DECODER}.'
    )


def _serves_task(layout: Layout, seen: Observation) -> bool:
    needed = _NEEDED.get(seen.metadata.task)
    return needed == 'classes' or needed in layout.settings


def with_anchors(layout: Layout, anchors: Sequence[float] | None) -> Layout:
    """Return the layout with the anchors that it needs. A split file does not hold them."""
    if layout.decode is not heads.decode_anchor_maps:
        if anchors:
            raise InputError("--anchors serves YOLOv5's split heads, and this model has none. Leave it out.")
        return layout
    levels = len(layout.settings['levels'])
    if len(anchors or COCO_ANCHORS) != 6 * levels:
        raise InputError(
            f'This model has {levels} levels of 3 anchors. Give --anchors {6 * levels} numbers: the width and the '
            'height of each anchor in pixels, the finest level first.'
        )
    sizes = np.reshape(anchors or COCO_ANCHORS, (levels, 3, 2)).tolist()
    return replace(layout, settings={**layout.settings, 'anchors': sizes})
