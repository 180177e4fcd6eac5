"""Load a user's decoder, check what it returns for a detector, and see that it reads the outputs."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from mmdeploy_parity.compare.control import altered, are_identical
from mmdeploy_parity.compare.keys import holds, refuse_misnamed
from mmdeploy_parity.compare.measures.base import is_whole
from mmdeploy_parity.compare.raw import Arrays
from mmdeploy_parity.detections import HIGHEST_SCORE, Detections, Mask
from mmdeploy_parity.errors import InputError, MalformedOutputError, describe, suggest
from mmdeploy_parity.files import read_text, require_file
from mmdeploy_parity.results.report import Limit

DETECTIONS = "dict(boxes=, scores=, labels=), with boxes as x1, y1, x2, y2 in the image's pixels"
DETECTION_KEYS = ('boxes', 'scores', 'labels', 'masks')
IGNORES_OUTPUTS = (
    'The decoder returns the same result whatever outputs it is given, so any model would pass. '
    'Make it compute the result from its argument.'
)

# A last axis of up to this length holds the coordinates of a landmark, and no row of a mask.
_WIDEST_POINT = 3


def load_decoder(address: str) -> tuple[Path, Callable]:
    """Return the file and the function that ``FILE.py:FUNCTION`` names."""
    path, _, name = address.rpartition(':')
    if not path or not name.isidentifier():
        raise InputError(f'The decoder must be given as FILE.py:FUNCTION, not {address}.')
    file = require_file(path, 'decoder')
    sys.path.append(str(file.parent))  # It may import its neighbours, as it does when it is run.
    module = types.ModuleType(f'_parity_decoder_{file.stem}')
    module.__file__ = str(file)
    sys.modules[module.__name__] = module
    try:
        exec(compile(read_text(file), str(file), 'exec', dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:  # A decoder is code, and can raise anything.
        raise InputError(f'Cannot load the decoder {file}: {describe(error)}') from error
    functions = {key: value for key, value in vars(module).items() if callable(value)}
    if name not in functions:
        raise InputError(f'{file} has no function {name}. {suggest(name, functions)}')
    return file, functions[name]


def read_detections(decoded: Any) -> Detections:
    """Return what a decoder gave, or raise `ValueError`. Without labels there is one class."""
    if not isinstance(decoded, Mapping) or not {'boxes', 'scores'} <= decoded.keys():
        raise ValueError(f'it has the keys {list(decoded)}' if isinstance(decoded, Mapping) else 'it is no dict')
    boxes, scores = np.asarray(decoded['boxes'], np.float32), np.asarray(decoded['scores'], np.float32).ravel()
    labels = _read_labels(decoded, len(scores))
    if (boxes.size and boxes.shape[-1] != 4) or not boxes.size == 4 * len(scores) == 4 * len(labels):
        raise ValueError(
            f'it has boxes of the shape {list(boxes.shape)}, {len(scores)} scores and {len(labels)} labels'
        )
    return Detections(boxes.reshape(-1, 4), scores, labels, _read_masks(decoded, len(scores)))


def _read_labels(decoded: Mapping, count: int) -> np.ndarray:
    refuse_misnamed(decoded, DETECTION_KEYS, 'labels', holds(count))
    if decoded.get('labels') is None:
        return np.zeros(count, np.int64)
    labels = np.asarray(decoded['labels'], np.float64).ravel()
    if not (np.isfinite(labels).all() and is_whole(labels)):
        raise ValueError('its labels are not whole numbers')
    return labels.astype(np.int64)


def _read_masks(decoded: Mapping, count: int) -> tuple[Mask, ...] | None:
    def fits(shape: tuple[int, ...]) -> bool:
        return len(shape) >= 3 and shape[0] == count and min(shape[-2:]) > _WIDEST_POINT

    refuse_misnamed(decoded, DETECTION_KEYS, 'masks', fits)
    if decoded.get('masks') is None:
        return None
    bitmaps = [np.asarray(mask) for mask in decoded['masks']]
    if len(bitmaps) != count:
        raise ValueError(f'it has {len(bitmaps)} masks for {count} boxes')
    for bitmap in bitmaps:
        # Every pixel of a map of probabilities is above 0, so any two such masks would agree.
        if bitmap.dtype != bool and not np.isin(bitmap, (0, 1, 255)).all():
            raise ValueError('its masks are not binary. Apply your threshold to them')
    return tuple(map(Mask.from_bitmap, bitmaps))


def require_usual_form(detections: Detections, image_shape: tuple[int, int] | None) -> None:
    """Raise `ValueError` for a reference's boxes or scores in another form, in which any two would agree or none."""
    boxes, scores = detections.boxes, detections.scores
    if len(boxes) > 1 and (boxes[:, 2:] < boxes[:, :2]).any(axis=1).mean() >= 0.5:
        raise ValueError('most of its boxes end before they begin')
    is_large = image_shape is None or min(image_shape) > 16
    if is_large and len(boxes) and 0 < np.abs(boxes).max() <= 2:
        raise ValueError('its boxes lie within 0 and 1')
    # The threshold and the limits are for probabilities. Rows that only pad a list can have the score -1.
    strange = scores[(scores > HIGHEST_SCORE) | ((scores < 1 - HIGHEST_SCORE) & (scores != -1))]
    if strange.size:
        raise ValueError(f'it has a score of {strange[0]:g}, and scores run from 0 to 1')


class DecoderControl:
    """The negative control of a user's decoder. If it ignores the outputs, any two models agree."""

    def __init__(self) -> None:
        self._calls: list[tuple[Callable[[Arrays], Arrays], Arrays]] = []

    def watch(self, decode: Callable[[Arrays], Arrays], outputs: Arrays) -> None:
        """Keep the first call and the latest. ``decode`` gives the result of any outputs for that sample."""
        self._calls[1:] = [(decode, outputs)]

    def limits(self) -> list[Limit]:
        if not self._calls or any(self._responds(*call) for call in self._calls):
            return []
        return [Limit(verdict='inconclusive', reason=IGNORES_OUTPUTS)]

    def _responds(self, decode: Callable[[Arrays], Arrays], outputs: Arrays) -> bool:
        others = [other for _, other in self._calls if other is not outputs]
        try:
            result = decode(outputs)
            return not all(are_identical(result, decode(other)) for other in chain(others, altered(outputs)))
        except MalformedOutputError:  # To stumble over them is to read them.
            return True
