"""What is known of a model before its convention is: its metadata, and its outputs on a few samples."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mmdeploy_parity.programs.feed import Size

# A model that is quantised already can overshoot by a step.
_SLACK = 0.02


@dataclass(frozen=True)
class Metadata:
    """The properties that Ultralytics' exporters write into an ONNX file. Any of them may be missing."""

    properties: Mapping[str, str]

    @property
    def class_names(self) -> list[str]:
        names = self._literal('names')
        names = list(names.values()) if isinstance(names, dict) else names
        return list(map(str, names)) if isinstance(names, (list, tuple)) else []

    @property
    def task(self) -> str | None:
        return self.properties.get('task')

    @property
    def keypoints(self) -> list[int] | None:
        """The number of points, and of the values of each."""
        return self._pair('kpt_shape')

    @property
    def size(self) -> list[int] | None:
        """The input's height and width."""
        return self._pair('imgsz')

    @property
    def needs_no_nms(self) -> bool:
        """YOLOv10's exports lack the key that says so."""
        return self._literal('end2end') is True or 'yolov10' in self.properties.get('description', '').lower()

    def _pair(self, key: str) -> list[int] | None:
        value = self._literal(key)
        is_pair = isinstance(value, (list, tuple)) and len(value) == 2
        return list(value) if is_pair and all(isinstance(item, int) and item > 0 for item in value) else None

    def _literal(self, key: str) -> Any:
        try:
            return ast.literal_eval(self.properties.get(key, 'None'))
        except (SyntaxError, TypeError, ValueError):  # Another tool uses the same key for plain text.
            return None


@dataclass(frozen=True)
class Observation:
    """A model's outputs on a few samples.

    Attributes:
        outputs: Each holds all the samples, along its first axis.
        size: The input's width and height.
        is_named: Whether the user has named the convention, so that the values need not prove it.
    """

    outputs: Sequence[np.ndarray]
    size: Size
    metadata: Metadata
    is_named: bool = False

    def stride_of(self, index: int) -> int | None:
        """Return the stride of an output that is a map of the input."""
        output = self.outputs[index]
        if output.ndim not in (4, 5):
            return None
        strides = (2**power for power in range(1, 8))
        return next((s for s in strides if output.shape[2:4] == (-(-self.size[1] // s), -(-self.size[0] // s))), None)

    @cached_property
    def prototypes(self) -> int | None:
        """The position of the masks' prototypes, which are the only map that has a stride of 4 or less."""
        fine = [
            index for index, output in enumerate(self.outputs) if output.ndim == 4 and self.stride_of(index) in (2, 4)
        ]
        has_masks = len(fine) == 1 and len(self.outputs) > 1 and self.metadata.task in (None, 'segment')
        return fine[0] if has_masks else None

    @property
    def coefficients(self) -> int:
        """How many mask coefficients a candidate has."""
        return 0 if self.prototypes is None else self.outputs[self.prototypes].shape[1]

    def allows_classes(self, count: int) -> bool:
        return count > 0 and len(self.metadata.class_names) in (0, count)


def are_scores(values: np.ndarray) -> bool:
    return bool(values.size and values.min() >= -_SLACK and values.max() <= 1 + _SLACK)
