"""Samples for any model: ``.npz`` files keyed by input name, ``.npy`` files, and images."""

from __future__ import annotations

import glob
import os
import zipfile
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mmdeploy_parity.errors import InputError, describe
from mmdeploy_parity.files import absolute, readable_name
from mmdeploy_parity.samples.names import unique_names

ARRAY_SUFFIXES = ('.npy', '.npz')
MAX_BYTES = 4 << 30

# Brings a picture to a width and a height.
Resize = Callable[[np.ndarray, tuple[int, int]], np.ndarray]


@dataclass(frozen=True)
class ArraySample:
    """The files of one sample: one ``.npz`` file, or a ``.npy`` file or an image for each input."""

    name: str
    files: Sequence[Path]


def find_samples(sources: Iterable[str | Path], inputs: Sequence[str]) -> list[ArraySample]:
    """Expand files, folders and glob patterns. Files that hold one array each fill the inputs in turn."""
    files = [file for source in sources for file in _expand(source)]
    archives = [file.suffix.lower() == '.npz' for file in files]
    step = 1 if all(archives) else len(inputs)
    if step > 1 and (any(archives) or len(files) % step):
        raise InputError(
            f'The model has {step} inputs ({", ".join(inputs)}). Give .npz files keyed by those names, or {step} '
            '.npy files or images in a row for each sample.'
        )
    groups = [files[start : start + step] for start in range(0, len(files), step)]
    names = unique_names('+'.join(readable_name(file.name) for file in row) for row in groups)
    return list(map(ArraySample, names, groups))


def _expand(source: str | Path) -> list[Path]:
    path = absolute(source)
    if path.is_file():
        return [path]
    matches = path.iterdir() if path.is_dir() else map(absolute, glob.glob(os.path.expanduser(source), recursive=True))
    arrays = sorted(file for file in matches if is_array_file(file) and not file.name.startswith('.'))
    if arrays:
        return arrays
    from mmdeploy_parity.samples.images import find_images  # Only images need OpenCV.

    try:
        return [image.path for image in find_images([source])]
    except InputError:
        raise InputError(f'No .npz file, .npy file or image matches {source}') from None


def is_array_file(path: Path) -> bool:
    return path.suffix.lower() in ARRAY_SUFFIXES


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Read numbers, and never unpickle. A ``.npy`` file's array gets NumPy's name for a first one, ``arr_0``."""
    try:
        if _unpacked_size(path) > MAX_BYTES:
            raise InputError(
                f'{path} holds more than {MAX_BYTES >> 30} GB of arrays. Give each sample a file of its own.'
            )
        with open(path, 'rb') as stream:
            loaded = np.load(stream, allow_pickle=False)
            arrays = {'arr_0': loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        reason = 'pickled objects are never loaded' if 'pickle' in str(error) else describe(error)
        raise InputError(f'Cannot read {path} ({reason}). Save plain arrays with numpy.savez or numpy.save.') from None
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray) or array.dtype.kind not in 'biuf':
            raise InputError(f'{path}: {name} is not an array of real numbers.')
    return arrays


def _unpacked_size(path: Path) -> int:
    if path.suffix.lower() != '.npz' or not zipfile.is_zipfile(path):
        return path.stat().st_size
    with zipfile.ZipFile(path) as archive:
        return sum(member.file_size for member in archive.infolist())


def in_order(arrays: Mapping[str, np.ndarray], names: Sequence[str], source: object) -> list[np.ndarray]:
    """Return the arrays of these names. Unnamed arrays count by position, and a lone one needs no name."""
    for keys in (names, [f'arr_{index}' for index in range(len(names))]):
        if all(key in arrays for key in keys) and (keys is names or len(arrays) == len(names)):
            return [arrays[key] for key in keys]
    if len(arrays) == len(names) == 1:
        return list(arrays.values())
    raise InputError(f'{source} holds {list(arrays)}, but the model has {list(names)}. Use those names as its keys.')


def channel_axis(shape: Sequence[int]) -> int | None:
    """Return the axis of an image's colours, or None for a shape that is no image's."""
    return next((axis for axis in (1, 3) if len(shape) == 4 and shape[axis] in (1, 3)), None)


def resampled(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Stretch an array to a shape of the same rank. Values are repeated or dropped, so any type stays valid."""
    for axis, length in enumerate(shape):
        if length != array.shape[axis]:
            array = array.take(np.arange(length) * array.shape[axis] // length, axis)
    return array


def read_pixels(path: Path, shape: Sequence[int], *, bgr: bool = False, resize: Resize | None = None) -> np.ndarray:
    """Return an image as 8-bit colour or grey, in an input's shape (NCHW or NHWC). By default it is stretched."""
    import cv2

    from mmdeploy_parity.samples.images import ImageSample

    picture, axis = ImageSample(path, path.name).read(), channel_axis(shape)
    if axis is None:
        raise InputError(f'{path} is an image, but the input has the shape {list(shape)}. Give .npz files.')
    canvas = (resize or cv2.resize)(picture, input_size(shape))
    if shape[axis] == 1:
        pixels = cv2.cvtColor(canvas, cv2.COLOR_BGR2GRAY)[..., None]
    else:
        pixels = canvas if bgr else canvas[..., ::-1]
    return np.repeat(np.moveaxis(pixels[None], 3, axis), shape[0], axis=0)


def input_size(shape: Sequence[int]) -> tuple[int, int]:
    """Return the width and the height of an input that takes images."""
    height, width = shape[2:] if channel_axis(shape) == 1 else shape[1:3]
    return width, height
