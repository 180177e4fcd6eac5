"""What differs from one codebase to the next: how an image goes in, and what comes out."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from mmdeploy_parity.models.deployment import Deployment
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.models.preprocessing import Steps, top_level_steps
from mmdeploy_parity.samples.datasets import Box
from mmdeploy_parity.samples.images import ImageSample


class Codebase(ABC):
    """One codebase's kind of model.

    Args:
        boxes: By sample name, the box of the object that a sample stands for.

    Attributes:
        kind: The kind of the comparator that judges its results.
        model_class: The name of the class that the models which it serves derive from.
        sdk_function: The function of ``sdk_call.py`` that runs such a model.
        repair_module: The module whose rewriters a repaired deploy config imports.
        result_form: What a program must return, for the error that says so.
        result_keys: The keys that are read where it returns a dict.
        picks_peaks: Whether rounding can move a result far, as it can the place of a maximum.
    """

    name: ClassVar[str]
    kind: ClassVar[str]
    model_class: ClassVar[str]
    sdk_function: ClassVar[str]
    repair_module: ClassVar[str]
    result_form: ClassVar[str]
    result_keys: ClassVar[tuple[str, ...]]
    picks_peaks: ClassVar[bool] = False

    def __init__(self, deployment: Deployment, boxes: Mapping[str, Box]):
        self.deployment = deployment
        self.boxes = boxes

    @classmethod
    def serves(cls, deployment: Deployment, model: Any) -> bool:
        return deployment.codebase == cls.name and any(base.__name__ == cls.model_class for base in type(model).__mro__)

    def wrapper_steps(self) -> Steps:
        """Return the pipeline that mmdeploy starts from."""
        return self.loading(top_level_steps(self.deployment))

    def loading(self, steps: Steps) -> Steps:
        """Return a pipeline that starts from a file. That of a dataset which holds its pixels, like CIFAR, does not."""
        return steps if 'Load' in step_name(steps[0]) else [dict(type='LoadImageFromFile'), *steps]

    def fit_steps(self, steps: Steps) -> Steps:
        """Return a pipeline as mmdeploy edits it for the deploy config."""
        return steps

    def start(self, sample: ImageSample) -> dict[str, Any]:
        """Return what the pipeline is given."""
        return dict(img_path=str(sample.path))

    @abstractmethod
    def read(self, predicted: Any, sample: ImageSample) -> Arrays:
        """Return the prediction in one of the codebase's data samples."""

    @abstractmethod
    def read_program(self, result: Mapping[str, np.ndarray], sample: ImageSample) -> Arrays:
        """Return the prediction that a program gave, or raise `ValueError`. A bare array is under "result"."""

    def not_compared(self, result: Mapping[str, np.ndarray]) -> list[str]:
        """Say what a program's result has or lacks that the comparison passes over."""
        unread = ', '.join(key for key in result if key not in ('result', *self.result_keys))
        return [f"The keys of your program's result that are not read: {unread}."] if unread else []

    @abstractmethod
    def write(self, prediction: Arrays, labelled: Any, model: Any) -> None:
        """Put a prediction into a data sample of the test set, as the model would have."""


def step_name(step: Any) -> str:
    """Return the name of a step's class, without its scope."""
    kind = step['type'] if isinstance(step, Mapping) else type(step)
    return getattr(kind, '__name__', str(kind)).rpartition('.')[2]


def whole_numbers(values: np.ndarray, name: str) -> np.ndarray:
    if not (np.isfinite(values) & (values >= 0) & (values < 2**24) & (values == np.rint(values))).all():
        raise ValueError(f'its {name} are not whole numbers from 0')
    return values.astype(np.int64)
