"""What a stage is."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from mmdeploy_parity.check.interfaces import ConvertedModel
from mmdeploy_parity.results.base import Verdict
from mmdeploy_parity.results.report import StageResult
from mmdeploy_parity.settings import Step, Tolerance

if TYPE_CHECKING:
    from mmdeploy_parity.stages.job import Job


class Stage(ABC):
    """Compares a converted model with PyTorch. Register a subclass in `mmdeploy_parity.registry.STAGES`.

    Args:
        after: The conversion step whose result it checks.
        tolerance: The fields that replace the defaults of the model's precision.
    """

    def __init__(self, *, after: Step, tolerance: Tolerance | None = None):
        self.after = after
        self.tolerance = tolerance

    def prepare(self, job: Job) -> None:  # noqa: B027 - optional
        """Run before the export: raise `InputError` if the stage cannot serve this job."""

    @abstractmethod
    def run(self, job: Job, model: ConvertedModel) -> StageResult:
        """Judge the model. An exception makes the stage inconclusive and does not stop later stages."""

    def unjudged(self, model: ConvertedModel) -> StageResult:
        """Return the result that names the stage, for when it has nothing to judge."""
        return model.blank_result(type(self).__name__, self.after)

    def result(self, model: ConvertedModel, verdict: Verdict, reason: str, **details: Any) -> StageResult:
        """Return a result with a verdict of the stage's own. ``details`` are further fields of it."""
        name = type(self).__name__
        own = dict(verdict=verdict, reason=reason, not_checked=[f'Anything but what {name} itself tests.'])
        return StageResult(**{**dict(model.blank_result(name, self.after)), **own, **details})
