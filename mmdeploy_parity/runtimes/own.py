"""A runtime that the user describes in Python."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import get_args

import numpy as np

from mmdeploy_parity.check.interfaces import ConvertedModel, Runner, Task, engine_runner
from mmdeploy_parity.errors import InputError, RunnerError, describe
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.settings import Precision


class Runtime(ABC):
    """A converted model, ready to run.

    Attributes:
        precision: ``'fp32'``, ``'fp16'`` or ``'int8'``. It chooses the tolerance.
    """

    precision: Precision = 'fp32'

    @abstractmethod
    def run(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        """Return the model's outputs."""


class OwnModel(ConvertedModel):
    """Presents a `Runtime` to the pipeline."""

    def __init__(self, runtime: Runtime):
        if runtime.precision not in get_args(Precision):
            raise InputError(f'precision must be one of {", ".join(get_args(Precision))}, not {runtime.precision!r}.')
        super().__init__(type(runtime).__name__, runtime.precision, [])
        self._runtime = runtime

    def open(self, task: Task) -> Runner:
        return engine_runner(task, self._run, None)

    def not_checked(self) -> list[str]:
        return [f'Any other device or settings than those of {self.runtime}.']

    def _run(self, inputs: Arrays) -> list[np.ndarray]:
        try:
            outputs = self._runtime.run(inputs)
        except Exception as error:  # The user's code can raise anything.
            raise RunnerError(f'{self.runtime} raised {describe(error)}') from error
        if not isinstance(outputs, (list, tuple)):
            raise InputError(f'run must return a list with an array for each output, not {type(outputs).__name__}.')
        return [np.asarray(output) for output in outputs]
