"""A program that goes from an image to a result of any task but detection. The task imitates it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from mmdeploy_parity.check.interfaces import ConvertedModel, Evidence, ModelResults, Runner, Task
from mmdeploy_parity.explain.causes.base import Cause
from mmdeploy_parity.explain.explanation import Explanation, Search
from mmdeploy_parity.samples.images import ImageSample


class CalledModel(ConvertedModel):
    """An application or the SDK, around the converted model that is its source.

    Args:
        call: Returns its prediction, or raises `RunnerError`.
        gaps: What its verdict cannot cover, in sentences.
    """

    processes_images = True

    def __init__(self, runtime: str, source: ConvertedModel, call: Callable[[ImageSample], Any], gaps: Sequence[str]):
        super().__init__(runtime, source.precision, [], source)
        self._call = call
        self._gaps = gaps

    def open(self, task: Task) -> Runner:
        return Runner(self._call)

    def not_checked(self) -> list[str]:
        return list(self._gaps)

    def explain(self, evidence: Evidence, source: ModelResults, search: Search) -> None:
        evidence.task.explain(evidence, search)

    def why_no_repair(self, cause: Cause, task: Task) -> str | None:
        return task.why_no_repair(cause)

    def inherited(self, explanation: Explanation) -> Explanation:
        """Its own explanation starts from PyTorch, and so has the causes that it shares with the wrapper."""
        return Explanation(unexplained=False)
