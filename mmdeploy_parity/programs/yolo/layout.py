"""One way to read a YOLO model's outputs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Layout:
    """A reading that fits the shapes and the values of the outputs.

    Attributes:
        family: The name of its convention.
        settings: The second argument of ``decode``.
        words: What the outputs hold.
        is_split: Whether the model ends at its heads, as those of Rockchip's model zoo do.
    """

    family: str
    decode: Callable[[list, dict], tuple]
    settings: dict[str, Any]
    words: str
    needs_nms: bool = True
    is_split: bool = False
