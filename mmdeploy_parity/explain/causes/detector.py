"""The base of the causes that the reference detector can imitate."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from mmdeploy_parity.explain.causes.base import Cause
from mmdeploy_parity.runners.deployment import Deployment
from mmdeploy_parity.runners.reference import Imitation


@dataclass(frozen=True)
class Export:
    """A detector and the way it is deployed: all that a cause may look at.

    Attributes:
        model: The PyTorch model.
    """

    deployment: Deployment
    model: Any


class DetectorCause(Cause, ABC):
    """A cause that is proven by making PyTorch behave as the converted model does."""

    @abstractmethod
    def locate(self, export: Export) -> str | None:
        """Return the module path at which the cause acts, or None if it cannot apply to this export."""

    @abstractmethod
    def imitate(self, export: Export) -> Imitation:
        """Return the change that gives the reference this behaviour."""

    def foretell(self, export: Export) -> str | None:
        """Return a warning if the configs alone show that the export will ignore a setting."""
        return None
