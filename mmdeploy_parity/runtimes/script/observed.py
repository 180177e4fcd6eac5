"""What a script was seen to read, feed and draw."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Union

import cv2
import numpy as np

from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.programs.feed import Size
from mmdeploy_parity.programs.listener import Line
from mmdeploy_parity.runtimes.rknn.stand_in.served import ServedModel
from mmdeploy_parity.samples.images import ImageSample
from mmdeploy_parity.store.spool import Spool

# An RKNN build, or the file of a session of ONNX Runtime.
Model = Union[ServedModel, Path]

_MOST_UNFED_PICTURES = 400
_MOST_RECTANGLES = 50_000


@dataclass(eq=False)
class Picture:
    """An image as the script has decoded it.

    Attributes:
        image: A lossless copy, since the script may overwrite the file, and a video's frame has none.
        moment: How many calls had been recorded when it was first read.
    """

    image: ImageSample
    size: Size
    lines: Sequence[Line]
    moment: int


@dataclass(eq=False)
class Call:
    """A run of a model.

    Attributes:
        options: The further arguments of ``inference``.
        shapes: Those in which the arrays were passed.
    """

    number: int
    model: Model
    options: Mapping[str, Any]
    shapes: tuple[tuple[int, ...], ...]
    lines: Sequence[Line]
    _spool: Spool = field(repr=False)

    @property
    def fed(self) -> Arrays:
        return self._spool[self.number]


class Rectangle(NamedTuple):
    """A rectangle that was drawn on a canvas of some size.

    Attributes:
        canvas_id: Tells the canvas from others, until the script reads or feeds something new.
        sketch: Shows what the canvas holds.
        moment: How many calls had been recorded by then.
    """

    corners: tuple[float, ...]
    is_filled: bool
    canvas: Size
    canvas_id: tuple[int, int]
    sketch: np.ndarray
    lines: Sequence[Line]
    moment: int


class Observed:
    """The record of one run. A picture or a call that repeats an earlier one is recorded once.

    Args:
        most_calls: How many calls of each model are recorded.

    Attributes:
        unrecorded: The number of further calls.
    """

    def __init__(self, scratch: Path, most_calls: int):
        self.scratch, self.most_calls = scratch, most_calls
        self.calls: list[Call] = []
        self.rectangles: list[Rectangle] = []
        self.unrecorded = 0
        self._pictures: dict[str, Picture] = {}
        self._seen: set[object] = set()
        self._arrays = Spool()

    @property
    def pictures(self) -> list[Picture]:
        return list(self._pictures.values())

    @property
    def models(self) -> list[Model]:
        return list(dict.fromkeys(call.model for call in self.calls))

    def calls_of(self, model: Model) -> list[Call]:
        return [call for call in self.calls if call.model == model]

    def add_picture(self, pixels: np.ndarray, name: str, lines: Sequence[Line], *, is_rgb: bool = False) -> bool:
        """Return whether the picture is new."""
        colours = pixels.reshape(*pixels.shape[:2], -1)
        colours = colours[..., :3] if colours.shape[2] >= 3 else colours[..., [0, 0, 0]]
        bgr = np.ascontiguousarray(colours[..., ::-1] if is_rgb else colours)
        digest = _digest([bgr])
        if not self._is_new(digest):
            return False
        if any(len(self.calls_of(model)) < self.most_calls for model in self.models) or not self.calls:
            file = self.scratch / f'{digest}.bmp'
            cv2.imencode('.bmp', bgr)[1].tofile(file)
            image = ImageSample(file, name or f'image {len(self._pictures) + 1}')
            self._pictures[digest] = Picture(image, (bgr.shape[1], bgr.shape[0]), lines, len(self.calls))
            self._forget_unfed()
        return True

    def add_call(
        self, model: Model, passed: Arrays, fed: Arrays, options: Mapping[str, Any], lines: Sequence[Line]
    ) -> bool:
        """Return whether the call was recorded. ``fed`` holds the arrays in the shapes in which they are read."""
        if not self._is_new((model, repr(options), _digest(fed))):
            return False
        if len(self.calls_of(model)) >= self.most_calls:
            self.unrecorded += 1
            return False
        self._arrays.append(fed)
        shapes = tuple(array.shape for array in passed)
        self.calls.append(Call(len(self.calls), model, options, shapes, lines, self._arrays))
        return True

    def add_rectangle(self, rectangle: Rectangle) -> None:
        if len(self.rectangles) < _MOST_RECTANGLES:
            self.rectangles.append(rectangle)

    def _is_new(self, key: object) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

    def _forget_unfed(self) -> None:
        """A script can read thousands of images to calibrate with, and none of them fills the disk."""
        unfed = [digest for digest, picture in self._pictures.items() if picture.moment == len(self.calls)]
        if len(unfed) > _MOST_UNFED_PICTURES + self.most_calls:
            self._seen.discard(unfed[self.most_calls])
            self._pictures.pop(unfed[self.most_calls]).image.path.unlink()


def _digest(arrays: Arrays) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(repr((array.shape, array.dtype)).encode())
        digest.update(array.tobytes())
    return digest.hexdigest()
