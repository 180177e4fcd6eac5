"""Tell the check of an image that was read, or of a rectangle that was drawn."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

from .link import ask

SKETCH_SIDE = 32


def after(owner: Any, name: str, tell: Callable[..., None]) -> None:
    """Have ``tell(result, *arguments)`` follow each call of a function, whose result stays as it is."""
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def watched(*arguments: Any, **keywords: Any) -> Any:
        result = stock(*arguments, **keywords)
        tell(result, *arguments, **keywords)
        return result

    setattr(owner, name, watched)


def tell_picture(pixels: Any, name: Any, *, is_rgb: bool = False, is_file: bool = False) -> None:
    if pixels is not None and pixels.dtype == 'uint8' and pixels.ndim in (2, 3):
        name = os.fsdecode(name) if isinstance(name, (str, bytes, os.PathLike)) else ''
        ask('picture', [pixels], name=name, is_rgb=is_rgb, is_file=is_file and bool(name))


def sketch(pixels: Any) -> Any:
    """Return a grid of an image's green values. It shows which image a canvas holds, in either colour order."""
    height, width = pixels.shape[:2]
    steps = range(1, 2 * SKETCH_SIDE, 2)
    rows, columns = ([step * edge // (2 * SKETCH_SIDE) for step in steps] for edge in (height, width))
    plane = pixels if pixels.ndim == 2 else pixels[:, :, min(1, pixels.shape[2] - 1)]
    return plane[rows][:, columns]


def tell_rectangle(canvas: Any, corners: Sequence[Any], *, address: int, is_filled: bool) -> None:
    if canvas.size:
        corners = list(map(float, corners))
        ask(
            'rectangle',
            [sketch(canvas)],
            size=canvas.shape[1::-1],
            address=address,
            corners=corners,
            is_filled=is_filled,
        )
