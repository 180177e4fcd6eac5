"""What happens around a classifier, a segmentor or a pose estimator."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mmdeploy_parity.programs.feed import Feed, Size

Reader = Callable[[list, dict, np.ndarray, tuple], Any]


class BoxCrop(NamedTuple):
    """How a top-down pose estimator warps an object's box to its input.

    Attributes:
        padding: The factor by which the box is enlarged first.
    """

    size: Size
    padding: float


@dataclass(frozen=True)
class TaskProgram:
    """A way to make the input, and a function of `mmdeploy_parity.programs.readers` that reads the outputs.

    Attributes:
        kind: The name of the task.
        settings: The reader's second argument.
        layout: What the outputs hold and how they are read, in words.
        box: Takes the place of the feed's resize.
    """

    kind: str
    feed: Feed
    read: Reader
    settings: dict[str, Any]
    layout: str
    box: BoxCrop | None = None
