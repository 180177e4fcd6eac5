"""What every cause has, whatever the kind of model."""

from __future__ import annotations

from typing import ClassVar

from mmdeploy_parity.results.explanation import Experiment, Finding, Status


class Cause:
    """A known way in which a converted model departs from PyTorch.

    Attributes:
        id: The public name, which users list under ``accept``.
        description: What the converted model does differently, in plain words.
        source: Where that behaviour comes from.
        advice: What the user can do about it.
    """

    id: ClassVar[str]
    description: ClassVar[str]
    source: ClassVar[str] = ''
    advice: ClassVar[str] = ''

    def finding(
        self, status: Status, where: str, *, evidence: str = '', experiment: Experiment | None = None
    ) -> Finding:
        return Finding(
            id=self.id,
            status=status,
            where=where,
            description=self.description,
            source=self.source,
            advice=self.advice,
            evidence=evidence,
            experiment=experiment,
        )
