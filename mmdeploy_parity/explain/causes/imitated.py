"""The base of the causes that are proven by making PyTorch behave as the converted model does."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from mmdeploy_parity.explain.causes.base import Cause
from mmdeploy_parity.models.reference import Imitation

LadderStepName = Literal['preprocessing', 'rewritten functions', 'exporter or runtime', 'host post-processing']


@dataclass(frozen=True, eq=False)
class Suspect:
    """One way in which a cause may be at work. Suspects of the same ``group`` exclude each other."""

    cause: Cause
    where: str
    imitation: Imitation
    group: str


class ImitatedCause(Cause, ABC):
    """A cause that PyTorch can imitate. Its methods take an `ExportedDetector` or an `ExportedModel`.

    Attributes:
        step: The step between PyTorch and the converted model that it belongs to.
        warning: What the user is told before the export, whenever the cause applies.
    """

    family = 'imitated'
    step: ClassVar[LadderStepName] = 'rewritten functions'
    warning: ClassVar[str] = ''

    @abstractmethod
    def locate(self, export: Any) -> str | None:
        """Return the place at which the cause acts, or None if it cannot apply to this export."""

    @abstractmethod
    def imitations(self, export: Any) -> list[Imitation]:
        """Return the changes of which one gives the reference this behaviour, the likeliest first."""

    def config_warning(self, export: Any) -> str | None:
        """Return a warning if the configs alone show that the export will ignore a setting."""
        return self.warning or None

    def applies(self, export: Any) -> bool:
        return bool(self.locate(export))

    def suspects(self, export: Any) -> list[Suspect]:
        imitations = self.imitations(export) if self.applies(export) else []
        return [Suspect(self, str(self.locate(export)), imitation, self.id) for imitation in imitations]
