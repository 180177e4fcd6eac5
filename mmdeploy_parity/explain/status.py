"""The one rule by which a cause is proven, only suspected, or accepted. docs/causes.md states it for users."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from mmdeploy_parity.compare.comparator import Judgement
from mmdeploy_parity.explain.causes.base import Cause
from mmdeploy_parity.results.explanation import Experiment, Finding, Status
from mmdeploy_parity.results.loss import harmed_share

# How many times larger the gap must be with a cause than without it. docs/score.md has the measurements.
# Any change shuffles the rounding of an int8 build, which can tip a verdict that is close.
BEYOND_ROUNDING = 1.25
# A narrower gap that still fails, or the best of many guesses under a loose tolerance, is weaker evidence.
CLEAR = 3.0


@dataclass(frozen=True)
class Contrast:
    """Two runs that differ in one cause and in nothing else.

    Attributes:
        method: What was changed between them, in a sentence.
        margin: How many times larger the gap must be with the cause, even where only the run without it passes.
    """

    method: str
    with_cause: Judgement
    without_cause: Judgement
    margin: float = 1.0

    @property
    def shows_effect(self) -> bool:
        """Whether the cause makes more of a difference than chance could."""
        closes_the_gap = self.without_cause.passes and not self.with_cause.passes
        if closes_the_gap and self.margin == 1:
            return True
        return self.with_cause.gap > (self.margin if closes_the_gap else CLEAR) * self.without_cause.gap

    @property
    def loss(self) -> float | None:
        """How much more of the results is harmed with the cause than without it."""
        before, after = harmed_share(self.with_cause.summary), harmed_share(self.without_cause.summary)
        return None if before is None or after is None else max(before - after, 0.0)

    def record(self) -> Experiment:
        return Experiment(method=self.method, gap_with=self.with_cause.summary, gap_without=self.without_cause.summary)


def decide_status(
    cause_id: str,
    contrast: Contrast | None,
    *,
    rivals: Sequence[str] = (),
    accept: Collection[str] = (),
    is_named_by_runtime: bool = False,
) -> Status:
    """Return a cause's status.

    Args:
        contrast: The experiment, if one was run.
        rivals: The other explanations that would give the same two runs, and have not been ruled out.
        accept: The ids of the causes that the user can live with.
        is_named_by_runtime: Whether the runtime has refused the model and named this cause, so that nothing can run.
    """
    has_proof = contrast.shows_effect if contrast else is_named_by_runtime
    if rivals or not has_proof:
        return 'suspected'
    return 'accepted' if cause_id in accept else 'proven'


def tested_finding(
    cause: Cause,
    where: str,
    contrast: Contrast | None,
    *,
    evidence: str = '',
    rivals: Sequence[str] = (),
    accept: Collection[str] = (),
) -> Finding:
    """Return a cause's finding, with the status that `decide_status` gives it and with its rivals named."""
    status = decide_status(cause.id, contrast, rivals=rivals, accept=accept)
    if rivals:
        evidence = f'{evidence} The same could come of {" or ".join(rivals)}.'.lstrip()
    return cause.finding(status, where, evidence=evidence, experiment=contrast.record() if contrast else None)


def carried_over(finding: Finding, rival: str) -> Finding:
    """Return a finding for a later model, on which its experiment was not run and ``rival`` may be at work instead."""
    if finding.status != 'proven':
        return finding
    evidence = f'{finding.evidence} It is proven for the model before this one. This gap could also come of {rival}.'
    status = decide_status(finding.id, None, rivals=[rival])
    return finding.model_copy(update=dict(status=status, evidence=evidence.lstrip(), loss=None))
