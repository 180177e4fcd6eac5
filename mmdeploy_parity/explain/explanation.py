"""What is known about a gap, and what a search for more is given."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mmdeploy_parity.explain.progress import Progress
from mmdeploy_parity.results.explanation import Attachment, Finding, LadderStep, LayerError


@dataclass
class Explanation:
    """Where a gap starts and why. It fills as the work goes on, so a stop loses only what was still to come.

    Attributes:
        unexplained: Whether a gap remains after the proven and the accepted causes.
        accepted_reference: The reference's predictions, by sample name, while it imitates accepted causes.
        accepted_converted: The converted model's, with accepted causes undone.
    """

    findings: list[Finding] = field(default_factory=list)
    ladder: list[LadderStep] = field(default_factory=list)
    layers: list[LayerError] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    attachments: list[Attachment] = field(default_factory=list)
    unexplained: bool = True
    accepted_reference: Mapping[str, Any] | None = None
    accepted_converted: Mapping[str, Any] | None = None


def joined(parts: Sequence[Explanation]) -> Explanation:
    """Return the explanation of a whole from those of its steps, in the order of the conversion."""
    whole = Explanation(unexplained=any(part.unexplained for part in parts))
    for part in parts:
        whole.findings += part.findings
        whole.ladder += part.ladder
        whole.notes += part.notes
        whole.attachments += part.attachments
        whole.layers = part.layers or whole.layers
        whole.accepted_reference = part.accepted_reference or whole.accepted_reference
        whole.accepted_converted = part.accepted_converted or whole.accepted_converted
    return whole


@dataclass(frozen=True)
class Search:
    """The search for the causes of one step's gap.

    Attributes:
        scratch: A folder that lasts as long as the search.
        save: Puts the explanation, as it stands, into the report.
        keep: Copies a file into the stored run, and returns its path relative to the report.
    """

    scratch: Path
    explanation: Explanation = field(default_factory=Explanation)
    progress: Progress = field(default_factory=Progress)
    accept: Collection[str] = ()
    save: Callable[[], None] = lambda: None
    keep: Callable[[Path], str] = str
