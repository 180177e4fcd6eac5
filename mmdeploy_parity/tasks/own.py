"""A task that the user describes in Python."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mmdeploy_parity.check import interfaces
from mmdeploy_parity.compare.comparator import Comparator, Judgement
from mmdeploy_parity.compare.measures.base import View
from mmdeploy_parity.errors import InputError, MalformedOutputError, describe
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.settings import Tolerance
from mmdeploy_parity.tasks.meaning import Meaning


class Task(ABC):
    """A model's right results, and the way from a sample to a converted model's inputs and from its outputs back.

    Attributes:
        kind: What a result is: detection, classification, segmentation, keypoints, text or embedding.
    """

    kind: str

    @abstractmethod
    def reference(self, sample: Any) -> Any:
        """Return the right result."""

    @abstractmethod
    def feed(self, sample: Any) -> Sequence[np.ndarray]:
        """Return the converted model's inputs."""

    @abstractmethod
    def decode(self, sample: Any, outputs: Sequence[np.ndarray]) -> Any:
        """Return the result that the converted model's outputs stand for."""


class NamedSample(NamedTuple):
    name: str
    value: Any


class OwnTask(interfaces.Task):
    """Presents a `Task` to the pipeline."""

    def __init__(self, task: Task):
        self._task = task
        if not isinstance(getattr(task, 'kind', None), str):
            raise InputError(f"{type(task).__name__} needs a kind, such as kind = 'classification'.")
        self._meaning = Meaning(task.kind, task.decode)

    def comparator(
        self, model: interfaces.ConvertedModel, tolerance: Tolerance | None, score_threshold: float | None = None
    ) -> Comparator:
        return self._meaning.comparator(model.precision, tolerance, score_threshold)

    def reference(self) -> interfaces.Runner:
        def run(sample: NamedSample) -> Any:
            result = self._task.reference(sample.value)
            try:
                return self._meaning.read([], View(), is_reference=True, decoder=lambda *_: result)
            except MalformedOutputError as error:
                raise InputError(
                    f'The reference gave no {self._task.kind} result for {sample.name}. {error}'
                ) from error

        return interfaces.Runner(run, is_reference=True)

    def feed(self, sample: NamedSample) -> Arrays:
        try:
            inputs = self._task.feed(sample.value)
        except Exception as error:  # The user's code can raise anything.
            raise InputError(f'feed raised {describe(error)} on {sample.name}.') from error
        if not isinstance(inputs, (list, tuple)):
            raise InputError(f'feed must return a list with an array for each input, not {type(inputs).__name__}.')
        return inputs

    def decode(self, sample: NamedSample, outputs: Arrays) -> Any:
        return self._meaning.read(outputs, View(), decoder=lambda copies, _: self._task.decode(sample.value, copies))

    def probe(self, evidence: interfaces.Evidence, judgement: Judgement) -> interfaces.Probing:
        return interfaces.Probing(limits=self._meaning.control.limits())

    def not_checked(self, evidence: interfaces.Evidence) -> list[str]:
        return [f'Any pre- or post-processing but that of {type(self._task).__name__}.', *self._meaning.not_checked()]
