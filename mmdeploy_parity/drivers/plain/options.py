"""What the user says about a model that has no configs."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from mmdeploy_parity.errors import InputError
from mmdeploy_parity.files import read_text, require_file
from mmdeploy_parity.programs.yolo.conventions import family_named
from mmdeploy_parity.tasks.meaning import check_task_name

_NUMBER = re.compile(r'\d+\.?\d*(?:e[-+]?\d+)?')
_ONLY_NUMBERS = re.compile(rf'(?:{_NUMBER.pattern}(?![\d.])|[\s,;\[\]()])+')


@dataclass(frozen=True)
class PlainOptions:
    """The arguments of the same names of ``tensors`` and `check_module`. Raises `InputError` for a bad one.

    Attributes:
        recognises: Whether a YOLO model is taken for a detector even if no task is named.
    """

    task: str | None = None
    decode: str | Callable | None = None
    model_input: Mapping[str, Any] = field(default_factory=dict)
    anchors: Any = None
    nms_iou: float | None = None
    recognises: bool = False

    def __post_init__(self) -> None:
        check_task_name(self.task, self.decode)
        if self.task == 'detection' and self._names_a_decoder:
            family_named(str(self.decode))
        if not self.is_built_in and (self.anchors is not None or self.nms_iou is not None):
            raise InputError('--anchors and --nms-iou serve the built-in decoders of --task detection. Leave them out.')
        if self.nms_iou is not None and not 0 < self.nms_iou <= 1:
            raise InputError(f'--nms-iou must be above 0 and at most 1, not {self.nms_iou}.')

    @property
    def is_built_in(self) -> bool:
        """Whether one of the built-in decoders of YOLO's outputs is to serve."""
        return self.task == 'detection' and (self.decode is None or self._names_a_decoder)

    @property
    def family(self) -> str | None:
        return None if self.decode is None else family_named(str(self.decode))

    @property
    def _names_a_decoder(self) -> bool:
        return isinstance(self.decode, str) and ':' not in self.decode

    def anchor_sizes(self) -> Sequence[float] | None:
        """Read the anchors from numbers, or from a text file that holds nothing else."""
        if self.anchors is None:
            return None
        text = str(self.anchors if isinstance(self.anchors, (str, Path)) else np.ravel(self.anchors).tolist())
        if not _ONLY_NUMBERS.fullmatch(text):
            text = read_text(require_file(text, 'file of anchors'))
        sizes = list(map(float, _NUMBER.findall(text)))
        if not (_ONLY_NUMBERS.fullmatch(text) and sizes and min(sizes) > 0):
            raise InputError('--anchors takes numbers above 0, or a file that holds only those: 10,13,16,30,...')
        return sizes
