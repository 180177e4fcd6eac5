"""Watch what a script reads and draws with Pillow."""

from __future__ import annotations

import functools
from typing import Any

from .telling import after, tell_picture, tell_rectangle

_EIGHT_BIT_MODES = ('RGB', 'RGBA', 'L', 'LA', 'P', 'CMYK', 'YCbCr')
_ORIENTATION = 0x0112


def watch_images(module: Any) -> None:
    module.Image.show = lambda *_, **__: None


def watch_files(module: Any) -> None:
    """Pillow decodes a file when its pixels are first needed."""
    stock = module.ImageFile.load

    @functools.wraps(stock)
    def load(image: Any) -> Any:
        decodes = bool(image.tile)
        pixels = stock(image)
        if decodes:
            _tell(image, image.filename, is_file=True)
        return pixels

    module.ImageFile.load = load


def watch_operations(module: Any) -> None:
    def on_transpose(turned: Any, image: Any, **_: Any) -> None:
        if turned and image.getexif().get(_ORIENTATION, 1) != 1:
            _tell(turned, getattr(image, 'filename', ''), is_file=True)

    after(module, 'exif_transpose', on_transpose)


def watch_drawing(module: Any) -> None:
    def on_rectangle(_: Any, draw: Any, xy: Any, fill: Any = None, outline: Any = None, *__: Any, **___: Any) -> None:
        _tell_rectangle(draw, xy, fill, outline)

    after(module.ImageDraw, 'rectangle', on_rectangle)


def _tell(image: Any, name: Any, *, is_file: bool) -> None:
    import numpy as np

    if image.mode in _EIGHT_BIT_MODES:
        tell_picture(np.asarray(image.convert('RGB')), name, is_rgb=True, is_file=is_file)


def _tell_rectangle(draw: Any, xy: Any, fill: Any, outline: Any) -> None:
    import numpy as np

    is_translucent = isinstance(fill, tuple) and len(fill) == 4 and fill[3] < 255
    is_filled = fill is not None and not (is_translucent and outline is not None)
    tell_rectangle(np.asarray(draw._image), np.ravel(xy).tolist(), address=id(draw._image), is_filled=is_filled)


WATCHERS = {
    'PIL.Image': watch_images,
    'PIL.ImageFile': watch_files,
    'PIL.ImageOps': watch_operations,
    'PIL.ImageDraw': watch_drawing,
}
