"""Find which of a list of hypotheses gives a target's results, for any kind of result and any tolerance."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Union

from mmdeploy_parity.explain.causes.imitated import Suspect
from mmdeploy_parity.explain.status import CLEAR, tested_finding
from mmdeploy_parity.explain.trials import WITNESSES, Samples, Trials
from mmdeploy_parity.results.explanation import Finding
from mmdeploy_parity.samples.images import ImageSample

Hypothesis = frozenset[Suspect]
# Some candidates, or what makes them from the gaps that the earlier ones have left.
Tier = Union[Sequence[Hypothesis], Callable[[Mapping[Hypothesis, float]], Sequence[Hypothesis]]]
# Names the other explanations that would give the same results as a suspect.
Rivals = Callable[[Suspect], Sequence[str]]

# Under a loose tolerance no single sample refutes anything, so each experiment takes this many.
_POOLED_WITNESSES = 16
_PAIRS_EXTENDED = 16
_SOMETHING_ELSE = 'the part of the gap that is unexplained'


def hypotheses(suspects: Iterable[Suspect]) -> list[Hypothesis]:
    """Return every set with at most one suspect of each group, the largest first."""
    groups = defaultdict(list)
    for suspect in suspects:
        groups[suspect.group].append(suspect)
    choices = itertools.product(*([*group, None] for group in groups.values()))
    return sorted((Hypothesis(filter(None, choice)) for choice in choices), key=lambda found: -len(found))


def with_faults(known: Sequence[Hypothesis], faults: Sequence[Suspect]) -> list[Tier]:
    """Return four tiers of candidates: the known sets with no fault of a program, with one, with two and with three."""
    pairs = [pair for pair in itertools.combinations(faults, 2) if pair[0].group != pair[1].group]
    tiers: list[Iterable[tuple[Suspect, ...]]] = [[()], zip(faults), pairs]
    listed = [[hypothesis.union(added) for added in tier for hypothesis in known] for tier in tiers]
    return [*listed, partial(_with_a_third, listed[-1], faults)]


def _with_a_third(
    pairs: Sequence[Hypothesis], faults: Sequence[Suspect], gaps: Mapping[Hypothesis, float]
) -> list[Hypothesis]:
    """Extend the pairs that came nearest. All triples would take several times as long as all pairs."""
    nearest: dict[Hypothesis, Hypothesis] = {}
    for pair in sorted(pairs, key=gaps.__getitem__):
        nearest.setdefault(pair.intersection(faults), pair)
    triples = []
    for own, pair in itertools.islice(nearest.items(), _PAIRS_EXTENDED):
        taken = {fault.group for fault in own}
        triples += [pair | {fault} for fault in faults if fault.group not in taken]
    return list(dict.fromkeys(triples))


class ListedTrials(Trials[Suspect]):
    """The trials of a segmentor, a pose estimator or a classifier, whose candidates are few enough to list.

    Args:
        is_exact: Whether every result must agree, so that one sample can refute a hypothesis.
        kept: The suspects that stay in a candidate even where it could do without them.
    """

    def __init__(self, *arguments: Any, is_exact: bool, kept: Hypothesis = frozenset()):
        super().__init__(*arguments)
        self._is_exact, self._kept = is_exact, kept
        self._margin = 1 if is_exact else CLEAR
        self._gaps: dict[Hypothesis, float] = {}
        by_name = {sample.name: sample for sample in self.samples}
        ranked = self._comparator.judge_experiment(list(by_name), self._baseline, self.target).ranked
        self._worst = [by_name[name] for name in reversed(ranked)]
        self.witnesses += self._worst[:WITNESSES] if is_exact else self.samples[:_POOLED_WITNESSES]

    def find(self, *tiers: Tier) -> Hypothesis | None:
        """Return the smallest hypothesis that closes the gap on every sample, from the first tier that has one."""
        listed = (tier(self._gaps) if callable(tier) else tier for tier in tiers)
        return self.search(itertools.chain.from_iterable(listed)) if self._is_exact else self._search_pooled(listed)

    def closes(self, hypothesis: Hypothesis) -> bool:
        """Whether the gap is gone on the witnesses."""
        if not self._is_exact:
            judgement = self.judge(hypothesis, self.witnesses)
            self._gaps[hypothesis] = judgement.gap
            return not judgement.fails
        self._gaps[hypothesis] = self.judge(hypothesis, self._worst[:1]).gap
        each_agrees = all(self.agrees(hypothesis, sample) for sample in (self._worst[0], *self.witnesses))
        return each_agrees and not self.judge(hypothesis, self.witnesses).fails

    def narrow(self, candidate: Hypothesis) -> Hypothesis | None:
        return self._smallest(candidate) if self.closes(candidate) else None

    def counterexamples(self, hypothesis: Hypothesis) -> Samples:
        if alone := super().counterexamples(hypothesis):
            return alone
        whole = self.judge(hypothesis, self.samples)
        return [sample for sample in self.samples if sample.name in whole.ranked[-WITNESSES:]] if whole.fails else []

    def findings(
        self, needed: Hypothesis, suspects: Sequence[Suspect], rivals_of: Rivals, accept: Collection[str]
    ) -> list[Finding]:
        """Return a finding for each of ``suspects`` that is in ``needed``, a hypothesis that closes the gap."""
        present = filter(needed.__contains__, suspects)
        findings = {one: self._finding(one, needed, self.witnesses, rivals_of(one), accept) for one in present}
        # The loss of a cause that is the whole gap is the stage's own, and takes no run.
        for suspect, finding in findings.items() if len(needed) > 1 else ():
            finding.loss = self.loss_alone(suspect)
        return list(findings.values())

    def partial_findings(self, suspects: Sequence[Suspect], rivals_of: Rivals) -> list[Finding]:
        """Return the findings while a gap remains. A cause is then proven only by samples that it makes agree."""
        best = min(self._gaps, key=lambda hypothesis: (self._gaps[hypothesis], len(hypothesis)))
        closed: list[ImageSample] = []
        for candidate in (best, next(iter(self._gaps))) if self._is_exact else ():
            agreeing = [one for one in self._worst[:_POOLED_WITNESSES] if self.agrees(candidate, one)]
            if len(agreeing) > len(closed):
                best, closed = candidate, agreeing
        findings = []
        for suspect in filter(best.__contains__, suspects):
            if closed and self.judge(best - {suspect}, closed).fails:
                findings.append(self._finding(suspect, best, closed, rivals_of(suspect)))
            elif self.contrast(suspect, best, self.witnesses, self._margin).shows_effect:
                findings.append(self._finding(suspect, best, self.witnesses, [_SOMETHING_ELSE]))
        return findings

    def _smallest(self, hypothesis: Hypothesis) -> Hypothesis:
        """Leave out suspects until none can be spared. One imitation can hide another, so each removal starts anew."""
        for suspect in sorted(hypothesis - self._kept, key=lambda suspect: suspect.group):
            if self.closes(hypothesis - {suspect}):
                return self._smallest(hypothesis - {suspect})
        return hypothesis

    def _search_pooled(self, tiers: Iterable[Sequence[Hypothesis]]) -> Hypothesis | None:
        """Try a whole tier and take the nearest candidate, since several can pass a loose tolerance."""
        closing: list[Hypothesis] = []
        for tier in tiers:
            closing += filter(self.closes, tier)
            if closing:
                needed = self._smallest(min(closing, key=self._gaps.__getitem__))
                if not self.judge(needed, self.samples).fails:
                    return needed
        return None

    def _finding(
        self,
        suspect: Suspect,
        hypothesis: Hypothesis,
        samples: Samples,
        rivals: Sequence[str],
        accept: Collection[str] = (),
    ) -> Finding:
        contrast = self.contrast(suspect, hypothesis, samples, self._margin)
        return tested_finding(suspect.cause, suspect.where, contrast, rivals=rivals, accept=accept)
