"""From an image to a model's input, in the ways that programs do it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, Union

import cv2
import numpy as np
from PIL import Image

Size = tuple[int, int]
Colour = tuple[float, ...]
Canvas = Union[Size, Literal['square', 'next multiple'], None]
Fit = Literal['none', 'stretch', 'edges', 'inside', 'shrink inside', 'cover']
Rounding = Literal['nearest', 'half to even', 'down', 'float32', 'twice']

ROUNDINGS = ('nearest', 'half to even', 'down')
OPENCV_INTERPOLATIONS = {
    'bilinear': 'INTER_LINEAR',
    'nearest': 'INTER_NEAREST',
    'area': 'INTER_AREA',
    'bicubic': 'INTER_CUBIC',
    'lanczos': 'INTER_LANCZOS4',
}
# YOLOv5's way: area to shrink an image, and bilinear to enlarge it.
AREA_OR_BILINEAR = 'area/bilinear'
_PILLOW_INTERPOLATIONS = ('pillow bilinear', 'pillow bicubic', 'pillow nearest', 'pillow lanczos')
INTERPOLATIONS = (*OPENCV_INTERPOLATIONS, AREA_OR_BILINEAR, *_PILLOW_INTERPOLATIONS)


class Placement(NamedTuple):
    """Where an image lies in the model's input. Each pair is x, then y. After a crop, the offset is negative."""

    image: Size
    resized: Size
    canvas: Size
    tensor: Size
    offset: Size
    ratio: float | None = None  # Where boxes are scaled by the ratio from before the edges were rounded.

    @property
    def factor(self) -> np.ndarray:
        return np.full(2, self.ratio) if self.ratio else np.divide(self.resized, self.image)

    @property
    def input_area(self) -> np.ndarray:
        """The corners of the model's input, in the image's pixels."""
        return (np.array([(0, 0), self.tensor]) - self.offset).ravel() / np.tile(self.factor, 2)


@dataclass(frozen=True)
class Feed:
    """A way to make the input. Sizes are width, then height.

    Attributes:
        fit: How the image is brought to ``size``. With ``edges``, as in mmdet, the longer edge of ``size`` limits the
            image's longer edge, whichever way that lies. With ``inside``, the width limits the width, and
            ``shrink inside`` also leaves a smaller image as it is. With ``cover``, no edge is shorter than its size.
        rounding: Of the resized image's edges. With ``twice``, as in mmdet's FixShapeResize, the image is fitted
            again to the rounded size, and its boxes keep the first ratio.
        refit: How a second, bilinear resize brings the image into a canvas of a fixed size, as mmyolo's letterbox does.
        crop: What is cut from the centre of the resized image. Such a feed has no canvas.
        canvas: What the image is padded to with ``colour``.
        divisor: The canvas is then padded to a multiple of this, with ``pad_value``.
        colour: In BGR pixels. With None, ``pad_value`` fills the canvas too.
        pad_value: In normalised values. With None, ``colour`` fills all.
        anchor: Where the image lies. The two ways to centre it differ by a pixel at odd sizes.
        mean: Like ``std``, in the order of the channels that are fed.
        reshapes: Whether the HWC array is only reshaped to CHW, and not transposed.
    """

    fit: Fit = 'none'
    size: Size = (0, 0)
    rounding: Rounding = 'nearest'
    interpolation: str = 'bilinear'
    resizes_floats: bool = False
    refit: Fit = 'none'
    crop: Size | None = None
    canvas: Canvas = None
    divisor: int = 1
    colour: Colour | None = None
    pad_value: float | None = 0.0
    anchor: Literal['top left', 'centre', 'centre on centre', 'bottom right'] = 'top left'
    rgb: bool = False
    mean: Colour = (0.0, 0.0, 0.0)
    std: Colour = (1.0, 1.0, 1.0)
    reshapes: bool = False

    @property
    def normalises(self) -> bool:
        return any(self.mean) or any(value != 1 for value in self.std)

    def place(self, image: np.ndarray) -> Placement:
        return self.place_size((image.shape[1], image.shape[0]))

    def place_size(self, original: Size) -> Placement:
        resized = _fitted(original, self.fit, self.size, self.rounding)
        if self.crop:
            left, top = (-round((edge - kept) / 2) for edge, kept in zip(resized, self.crop))
            return Placement(original, resized, self.crop, self.crop, (left, top))
        if isinstance(self.canvas, tuple):
            resized = _fitted(resized, self.refit, self.canvas, 'half to even')
        canvas = self._canvas(*resized)
        width, height = (math.ceil(edge / self.divisor) * self.divisor for edge in canvas)
        offset = self._offset(resized[0], width), self._offset(resized[1], height)
        ratio = min(np.divide(self.size, original)) if (self.fit, self.rounding) == ('inside', 'twice') else None
        return Placement(original, resized, canvas, (width, height), offset, ratio)

    def resize(self, image: np.ndarray, size: Size) -> np.ndarray:
        """Return an image at the size that `place` gives it."""
        if self.refit == 'none':
            return self._filtered(image, size)
        first = _fitted((image.shape[1], image.shape[0]), self.fit, self.size, self.rounding)
        return cv2.resize(self._filtered(image, first), size, interpolation=cv2.INTER_LINEAR)

    def normalise(self, bgr: np.ndarray | Colour) -> np.ndarray:
        pixels = np.asarray(bgr, np.float32)
        ordered = pixels[..., ::-1] if self.rgb else pixels
        return (ordered - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)

    def tensor(self, image: np.ndarray) -> np.ndarray:
        """Return the NCHW input for an image in BGR."""
        place = self.place(image)
        padded = np.full((*place.tensor[::-1], 3), self.pad_value or 0, np.float32)
        if self.colour is not None:
            width, height = place.tensor if self.pad_value is None else place.canvas
            padded[:height, :width] = self.normalise(self.colour)
        _paste(self.normalise(self.resize(image, place.resized)), padded, place.offset)
        if self.reshapes:
            return padded.reshape(1, 3, *padded.shape[:2])
        return np.ascontiguousarray(padded.transpose(2, 0, 1)[None])

    def pixels(self, image: np.ndarray) -> np.ndarray:
        """Return an image in BGR at the input's size, before its colours are ordered and normalised."""
        place = self.place(image)
        canvas = np.full((*place.tensor[::-1], 3), self.colour or 0, np.uint8)
        _paste(self.resize(image, place.resized), canvas, place.offset)
        return canvas

    def _filtered(self, image: np.ndarray, size: Size) -> np.ndarray:
        library, _, method = self.interpolation.rpartition(' ')
        if library:
            return np.asarray(Image.fromarray(image).resize(size, Image.Resampling[method.upper()]))
        if method == AREA_OR_BILINEAR:
            method = 'area' if size[0] < image.shape[1] else 'bilinear'
        pixels = image.astype(np.float32) if self.resizes_floats else image
        return cv2.resize(pixels, size, interpolation=getattr(cv2, OPENCV_INTERPOLATIONS[method]))

    def _canvas(self, width: int, height: int) -> Size:
        if self.canvas is None:
            return width, height
        if self.canvas == 'square':
            return max(width, height), max(width, height)
        if self.canvas == 'next multiple':
            return (width // self.divisor + 1) * self.divisor, (height // self.divisor + 1) * self.divisor
        return max(width, self.canvas[0]), max(height, self.canvas[1])

    def _offset(self, edge: int, padded: int) -> int:
        offsets = {
            'top left': 0,
            'centre': (padded - edge) // 2,
            'centre on centre': padded // 2 - edge // 2,
            'bottom right': padded - edge,
        }
        return offsets[self.anchor]


def _paste(image: np.ndarray, canvas: np.ndarray, offset: Size) -> None:
    (left, top), (height, width) = offset, canvas.shape[:2]
    visible = image[max(-top, 0) : height - top, max(-left, 0) : width - left]
    canvas[max(top, 0) :, max(left, 0) :][: len(visible), : visible.shape[1]] = visible


def _fitted(image: Size, fit: Fit, size: Size, rounding: Rounding) -> Size:
    if fit in ('none', 'stretch'):
        return size if fit == 'stretch' else image
    if fit == 'cover':  # In whole numbers, since a ratio can bring the shorter edge out a pixel too short.
        wanted, given = max(zip(size, image), key=lambda pair: pair[0] / pair[1])
        return image[0] * wanted // given, image[1] * wanted // given
    if fit == 'edges':
        ratio = min(max(size) / max(image), min(size) / min(image))
    else:
        ratio = min(size[0] / image[0], size[1] / image[1], 1 if fit == 'shrink inside' else math.inf)
    width, height = (max(_scaled(edge, ratio, rounding), 1) for edge in image)
    return _fitted(image, 'edges', (width, height), 'nearest') if rounding == 'twice' else (width, height)


def _scaled(edge: int, ratio: float, rounding: Rounding) -> int:
    if rounding == 'half to even':
        return round(edge * ratio)
    if rounding == 'float32':
        return int(float(np.float32(edge) * np.float32(ratio)) + 0.5)
    return int(edge * ratio + (0 if rounding == 'down' else 0.5))
