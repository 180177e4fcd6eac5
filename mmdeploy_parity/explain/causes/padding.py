"""Whether a graph can tell the padding of its input from the image. It is given nothing but the padded tensor."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

# Added to the colour of a letterbox's bars. No 8-bit pixel has such a fraction, and no network notices it.
MARK = 2**-10


def padding_is_recognisable(preprocessor: Mapping[str, Any]) -> bool:
    """Whether there is no padding, or no 8-bit colour that normalises to its value. With a mean of 0, black does."""
    if preprocessor.get('pad_size_divisor', 1) == 1:
        return True
    mean, std = (np.array(preprocessor.get(key) or [neutral], np.float32) for key, neutral in (('mean', 0), ('std', 1)))
    normalised = (np.arange(256, dtype=np.float32)[:, None] - mean) / std
    return not (normalised == np.float32(preprocessor.get('pad_value', 0))).any(axis=0).all()


def padding_marker(preprocessor: Mapping[str, Any]) -> float:
    """Return a pad value that no colour has, and that is too near the present one for a network to notice."""
    value = preprocessor.get('pad_value', 0)
    return value * (1 + 2**-21) if value else -1e-12
