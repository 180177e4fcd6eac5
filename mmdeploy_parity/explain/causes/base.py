"""What every cause has, whatever the kind of model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from mmdeploy_parity.results.explanation import Experiment, Finding, Status

# Where a cause lies. Those of the family "imitated" are the ones that PyTorch can take on before anything has run.
Family = Literal['imitated', 'export', 'feed', 'outputs', 'fp16', 'calibration', 'quantisation', 'operator']
BuildRepair = Literal['recalibrate', 'edit for fp16', 'search']


@dataclass(frozen=True)
class Repair:
    """New values for dotted keys of the two configs. With none, converting again is the repair.

    Attributes:
        calibration: Whether int8 calibration must pass through the model's own pipeline, or needs more images.
        price: What it costs beside time and size, in a sentence.
    """

    deploy_cfg: Mapping[str, Any] = field(default_factory=dict)
    model_cfg: Mapping[str, Any] = field(default_factory=dict)
    calibration: Literal['corrected', 'enlarged'] | None = None
    price: str = ''


@dataclass(frozen=True)
class NoRepair:
    """Why a conversion cannot be rid of a cause."""

    reason: str


class Cause:
    """A known way in which a converted model departs from PyTorch.

    Attributes:
        id: The public name, which users list under ``accept``.
        summary: What happens, in the few words that fit a row of the terminal's table.
        description: What the converted model does differently, in plain words.
        source: Where that behaviour comes from.
        advice: What the user can do about it.
        sign: How much its sign means without an experiment. A weak one is in nearly every network, and goes unsaid.
        spends_samples: Whether its repair takes test samples for calibration.
        build_repairs: The ways in which an RKNN build can be rid of it.
    """

    id: ClassVar[str]
    description: ClassVar[str]
    summary: ClassVar[str] = ''
    family: ClassVar[Family] = 'export'
    source: ClassVar[str] = ''
    advice: ClassVar[str] = ''
    sign: ClassVar[Literal['weak', 'fair', 'strong']] = 'fair'
    spends_samples: ClassVar[bool] = False
    build_repairs: ClassVar[tuple[BuildRepair, ...]] = ()

    def repair(self, export: Any) -> Repair | NoRepair:
        """Return the config changes that rid a conversion of this cause."""
        return NoRepair(self.advice or 'No repair for it is known.')

    def finding(
        self, status: Status, where: str, *, evidence: str = '', experiment: Experiment | None = None
    ) -> Finding:
        return Finding(
            id=self.id,
            status=status,
            where=where,
            summary=self.summary,
            description=self.description,
            source=self.source,
            advice=self.advice,
            evidence=evidence,
            experiment=experiment,
        )


class MendedByExporting(Cause):
    """A fresh export does not have it, unless the exporter itself is at fault. The recheck tells."""

    def repair(self, export: Any) -> Repair:
        return Repair()
