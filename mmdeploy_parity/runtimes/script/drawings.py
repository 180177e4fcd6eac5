"""Turn the rectangles that a script has drawn into boxes in the pixels of its pictures."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import cv2
import numpy as np

from mmdeploy_parity.programs.feed import Feed, Size
from mmdeploy_parity.programs.listener import Line
from mmdeploy_parity.programs.reading import Reading
from mmdeploy_parity.runtimes.script.observed import Call, Observed, Picture, Rectangle
from mmdeploy_parity.upstream.site.parity_stand_in.telling import sketch

# A canvas holds a picture if this share of its sketch is the same, or else if the two correlate this well.
_SAME_VALUES, _CORRELATION = 0.5, 0.7
# A label is at most this high, and lies this near the top left corner of its box, in the pixels of the canvas.
_LABEL_HEIGHT, _LABEL_GAP = 48, 12


@dataclass
class Drawings:
    """The boxes on each call's picture.

    Attributes:
        coarseness: How many of a picture's pixels one of a canvas covers, at most.
        strays: The number of rectangles on anything else than a picture that the model has been run on.
    """

    boxes: dict[Call, np.ndarray] = field(default_factory=dict)
    lines: Sequence[Line] = ()
    coarseness: float = 1.0
    strays: int = 0

    def on(self, call: Call) -> tuple[np.ndarray, np.ndarray]:
        """Return a picture's boxes, and which of them may be the frame of a label or a region on every picture."""
        boxes = self.boxes.get(call, np.zeros((0, 4), np.float32))
        (left, top, _, bottom), reach = boxes.T[:, :, None], _LABEL_GAP * self.coarseness
        is_beside = (np.abs(left - left.T) <= reach) & (
            np.minimum(np.abs(top - top.T), np.abs(bottom - top.T)) <= reach
        )
        is_label = (is_beside & (bottom < bottom.T)).any(axis=1) & (bottom - top <= _LABEL_HEIGHT * self.coarseness)[
            :, 0
        ]
        on_all = set.intersection(*({*map(tuple, drawn.tolist())} for drawn in self.boxes.values()))
        is_fixed = [len(self.boxes) > 1 and tuple(box) in on_all for box in boxes.tolist()]
        return boxes, is_label | np.array(is_fixed, bool)


def read_drawings(observed: Observed, pictures: Mapping[Call, Picture], feed: Feed) -> Drawings:
    """``pictures`` are those behind the calls, and ``feed`` says how they were resized."""
    drawings, canvases = Drawings(), _Canvases(observed, pictures, feed)
    by_call: dict[Call, list[Rectangle]] = {}
    previous, call = None, None
    for rectangle in observed.rectangles:
        # The more that has been drawn on a canvas, the less it looks like its picture.
        call = canvases.call_behind(rectangle) or (call if previous and _share_a_canvas(previous, rectangle) else None)
        previous = rectangle
        if call:
            by_call.setdefault(call, []).append(rectangle)
        else:
            drawings.strays += not rectangle.is_filled
    filled = {one.corners for one in observed.rectangles if one.is_filled}
    tints_boxes = filled.issuperset(one.corners for one in observed.rectangles if not one.is_filled)
    for call, rectangles in by_call.items():
        if outlines := _outlines(rectangles, tints_boxes):
            size = pictures[call].size
            drawings.boxes[call] = np.array([_in_picture(one, size, feed) for one in outlines], np.float32)
            drawings.lines = outlines[0].lines
            drawings.coarseness = max(drawings.coarseness, *(size[0] / one.canvas[0] for one in outlines))
    return drawings


def _share_a_canvas(first: Rectangle, second: Rectangle) -> bool:
    return first.canvas_id == second.canvas_id and bool(np.mean(first.sketch == second.sketch) > _SAME_VALUES)


def _outlines(rectangles: Sequence[Rectangle], tints_boxes: bool) -> list[Rectangle]:
    """Leave out the labels' backgrounds, their frames, repeats, and the nested lines that make a thick one.

    An outline around a filled rectangle is a label's frame, unless the script fills all of its boxes to tint them.
    """
    seen = {one.corners for one in rectangles if one.is_filled and not tints_boxes}
    outlines, previous = [], None
    for one in (one for one in rectangles if not one.is_filled):
        step = np.subtract(one.corners, previous) * [1, 1, -1, -1] if previous else np.zeros(4)
        if one.corners not in seen and not (np.allclose(step, 1) or np.allclose(step, -1)):
            outlines.append(one)
        seen.add(previous := one.corners)
    return outlines


def _in_picture(rectangle: Rectangle, size: Size, feed: Feed) -> np.ndarray:
    place, corners = feed.place_size(size), np.array(rectangle.corners)
    if rectangle.canvas != size and rectangle.canvas == place.tensor:
        return Reading().restore(corners[None], place)[0]
    return corners * np.tile(np.divide(size, rectangle.canvas), 2)


class _Canvases:
    """Finds the picture on a canvas by its content, since a script with threads draws in another order than it runs."""

    def __init__(self, observed: Observed, pictures: Mapping[Call, Picture], feed: Feed):
        self._observed, self._pictures, self._feed = observed, pictures, feed
        self._sketch = lru_cache(maxsize=None)(self._sketch_of)

    def call_behind(self, rectangle: Rectangle) -> Call | None:
        calls = {picture: call for call, picture in self._pictures.items() if call.number < rectangle.moment}
        unfed = [one for one in self._observed.pictures if one not in calls and one.moment <= rectangle.moment]
        # Among equals, the picture that was run last. The others are rivals, such as the frames that a script skips.
        candidates = [*reversed(calls), *(one for one in unfed if one.size == rectangle.canvas)]
        if not calls:
            return None
        sketches = np.array([self._sketch(picture, rectangle.canvas) for picture in candidates])
        canvas = rectangle.sketch.ravel().astype(float)
        same = (sketches == canvas).mean(axis=1)
        if same.max() > _SAME_VALUES:
            return calls.get(candidates[int(same.argmax())])
        if self._observed.unrecorded:
            return None
        if np.mean(canvas == np.median(canvas)) > _SAME_VALUES:  # An empty layer, to be blended with the picture.
            return calls[candidates[0]] if candidates[0].size == rectangle.canvas else None
        with np.errstate(all='ignore'):
            correlations = np.nan_to_num(np.corrcoef(canvas, sketches)[0, 1:])
        return calls.get(candidates[int(correlations.argmax())]) if correlations.max() > _CORRELATION else None

    def _sketch_of(self, picture: Picture, canvas: Size) -> np.ndarray:
        pixels = picture.image.read()
        if canvas != picture.size:
            is_input = canvas == self._feed.place_size(picture.size).tensor
            pixels = self._feed.pixels(pixels) if is_input else cv2.resize(pixels, canvas)
        return sketch(pixels).ravel()
