"""Find image files, and read them as mmcv does."""

from __future__ import annotations

import glob
import hashlib
import os
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from mmdeploy_parity.errors import InputError, UnusableSampleError
from mmdeploy_parity.files import absolute, readable_name, similar_name
from mmdeploy_parity.samples.names import short_names

IMAGE_SUFFIXES = frozenset({'.bmp', '.jfif', '.jpeg', '.jpg', '.pgm', '.png', '.ppm', '.tif', '.tiff', '.webp'})
MAX_PIXELS = 150_000_000


class UnreadableImageError(UnusableSampleError):
    """An image file cannot be decoded."""

    def __init__(self, path: Path, reason: str):
        super().__init__(f'Cannot read the image {readable_name(str(path))}: {reason}.', reason)


@dataclass(frozen=True)
class ImageSample:
    """An image file, and a name for it that is unique within a run."""

    path: Path
    name: str

    def check(self) -> None:
        """Raise `UnreadableImageError` if the header shows that the file is no usable image."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter('ignore', Image.DecompressionBombWarning)
                with Image.open(self.path) as image:
                    too_large = image.width * image.height > MAX_PIXELS
        except Image.DecompressionBombError:
            too_large = True
        except (OSError, ValueError) as error:
            # OpenCV, which does the decoding, knows formats that Pillow does not. It crashes on a name not in UTF-8.
            if not (self.path.is_file() and str(self.path).isprintable() and cv2.haveImageReader(str(self.path))):
                raise UnreadableImageError(self.path, getattr(error, 'strerror', None) or 'not an image') from None
            too_large = False
        if too_large:
            raise UnreadableImageError(self.path, f'more than {MAX_PIXELS:,} pixels')

    def read(self) -> np.ndarray:
        """Return the pixels as 8-bit BGR, turned as the EXIF tag says."""
        self.check()
        try:
            pixels = cv2.imdecode(np.fromfile(self.path, np.uint8), cv2.IMREAD_COLOR)
        except (OSError, cv2.error):
            pixels = None
        if pixels is None:
            raise UnreadableImageError(self.path, 'damaged, cut short or in a format that OpenCV lacks')
        return pixels


def content_digest(array: np.ndarray) -> str:
    """Identify pixels or a tensor by their values, whatever file or number type holds them."""
    return hashlib.sha256(np.ascontiguousarray(array, np.float32).data).hexdigest()


def write_image(path: Path, bgr: np.ndarray) -> ImageSample:
    """Save pixels without loss."""
    path.parent.mkdir(parents=True, exist_ok=True)
    cv2.imencode('.png', bgr)[1].tofile(path)
    return ImageSample(path, path.name)


def find_images(sources: Iterable[str | Path]) -> list[ImageSample]:
    """Expand files, folders (with their subfolders) and glob patterns. Each file is taken once."""
    return name_images(path for source in sources for path in _expand(source))


def name_images(paths: Iterable[Path]) -> list[ImageSample]:
    """Make a sample of each file, once. The files need not exist."""
    files = list(dict.fromkeys(paths))
    return list(map(ImageSample, files, short_names(files)))


def _expand(source: str | Path) -> list[Path]:
    path = absolute(source)
    if path.is_file():
        return [path]
    if path.is_dir():
        found = _images_under(path)
        if not found:
            raise InputError(f'The folder {source} holds no images ({", ".join(sorted(IMAGE_SUFFIXES))}).')
        return found
    found = []
    for match in sorted(map(absolute, glob.glob(os.path.expanduser(source), recursive=True))):
        found += _images_under(match) if match.is_dir() else [match] if _is_image(match) else []
    if not found:
        raise InputError(f'No image file or folder matches {source}{similar_name(path)}')
    return found


def _images_under(folder: Path) -> list[Path]:
    found: list[Path] = []
    visited = set()
    # Datasets are often put together from links, and a link can lead back up.
    for parent, subfolders, names in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        if real in visited:
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith('.'))
        found += filter(_is_image, (Path(parent, name) for name in names))
    return sorted(found)


def _is_image(path: Path) -> bool:
    # macOS leaves a hidden "._name.jpg" beside each file.
    return path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith('.')
