"""Load a user's decoder, and check what it returns for a detector."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mmdeploy_parity.detections import Detections, Mask
from mmdeploy_parity.errors import InputError, describe, suggest
from mmdeploy_parity.files import read_text, require_file

DETECTIONS = "dict(boxes=, scores=, labels=), with boxes as x1, y1, x2, y2 in the image's pixels"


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
    labels = np.asarray(decoded.get('labels', np.zeros(len(scores))), np.int64).ravel()
    if (boxes.size and boxes.shape[-1] != 4) or not boxes.size == 4 * len(scores) == 4 * len(labels):
        raise ValueError(
            f'it has boxes of the shape {list(boxes.shape)}, {len(scores)} scores and {len(labels)} labels'
        )
    masks = tuple(Mask.from_bitmap(np.asarray(mask)) for mask in decoded['masks']) if 'masks' in decoded else None
    if masks is not None and len(masks) != len(scores):
        raise ValueError(f'it has {len(masks)} masks for {len(scores)} boxes')
    return Detections(boxes.reshape(-1, 4), scores, labels, masks)


def require_corners(detections: Detections, image_shape: tuple[int, int] | None) -> None:
    """Raise `ValueError` for a reference's boxes in another form, in which any two would agree or none."""
    boxes = detections.boxes
    if len(boxes) > 1 and (boxes[:, 2:] < boxes[:, :2]).any(axis=1).mean() >= 0.5:
        raise ValueError('most of its boxes end before they begin')
    if image_shape and min(image_shape) > 16 and len(boxes) and 0 < np.abs(boxes).max() <= 2:
        raise ValueError('its boxes lie within 0 and 1')
