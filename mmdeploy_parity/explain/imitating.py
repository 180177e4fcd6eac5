"""Find the smallest set of imitations with which a reference gives a target's results, whatever their kind."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from mmdeploy_parity.compare.comparator import Comparator, Judgement
from mmdeploy_parity.compare.loss import SAMPLES_FOR_A_LOSS, measure_loss
from mmdeploy_parity.errors import describe, log_error
from mmdeploy_parity.explain.causes.imitated import Suspect
from mmdeploy_parity.explain.progress import Progress
from mmdeploy_parity.explain.status import CLEAR, Contrast, tested_finding
from mmdeploy_parity.report.text import plural
from mmdeploy_parity.results.explanation import Finding
from mmdeploy_parity.samples.images import ImageSample
from mmdeploy_parity.samples.names import seeded_subset

Hypothesis = frozenset[Suspect]
Samples = Sequence[ImageSample]
# Names the other explanations that would give the same results as a suspect.
Rivals = Callable[[Suspect], Sequence[str]]

_WITNESSES = 3
# Under a loose tolerance no single sample refutes anything, so each experiment takes this many.
_POOLED_WITNESSES = 16
_MAX_ROUNDS = 8
_SOMETHING_ELSE = 'the part of the gap that is unexplained'


def hypotheses(suspects: Iterable[Suspect]) -> list[Hypothesis]:
    """Return every set with at most one suspect of each group, the largest first."""
    groups = defaultdict(list)
    for suspect in suspects:
        groups[suspect.group].append(suspect)
    choices = itertools.product(*([*group, None] for group in groups.values()))
    return sorted((Hypothesis(filter(None, choice)) for choice in choices), key=lambda found: -len(found))


def with_faults(known: Sequence[Hypothesis], faults: Sequence[Suspect]) -> Iterator[Hypothesis]:
    """Yield each known set with no fault, then with one, then with two."""
    pairs = (pair for pair in itertools.combinations(faults, 2) if pair[0].group != pair[1].group)
    for added in itertools.chain([()], zip(faults), pairs):
        yield from (hypothesis.union(added) for hypothesis in known)


class Trials:
    """Compares the imitating reference with a target, and remembers every result.

    Args:
        run: Gives the reference's prediction under a hypothesis.
        baseline: Its predictions as they were judged.
        is_exact: Whether every result must agree, so that one sample can refute a hypothesis.

    Attributes:
        witnesses: The samples that hypotheses are tried on. One that refutes an answer joins them.
        errors: What kept experiments from running.
    """

    def __init__(
        self,
        run: Callable[[ImageSample, Hypothesis], Any],
        comparator: Comparator,
        samples: Samples,
        baseline: Mapping[str, Any],
        target: Mapping[str, Any],
        progress: Progress,
        *,
        is_exact: bool,
        accept: Collection[str] = (),
    ):
        self._run, self._comparator, self._progress = run, comparator, progress
        self._samples, self._target, self._is_exact = samples, target, is_exact
        self._baseline, self._accept = baseline, accept
        self._predictions: dict[tuple[str, Hypothesis], Any] = {}
        self._gaps: dict[Hypothesis, float] = {}
        self.errors: set[str] = set()
        by_name = {sample.name: sample for sample in samples}
        ranked = comparator.judge_experiment(list(by_name), baseline, target).ranked
        self._worst = [by_name[name] for name in reversed(ranked)]
        self.witnesses = self._worst[:_WITNESSES] if is_exact else list(samples[:_POOLED_WITNESSES])

    def predictions(self, hypothesis: Hypothesis, samples: Samples) -> dict[str, Any]:
        return {sample.name: self._predict(sample, hypothesis) for sample in samples}

    def judge(self, hypothesis: Hypothesis, samples: Samples) -> Judgement:
        predictions = self.predictions(hypothesis, samples)
        return self._comparator.judge_experiment(list(predictions), predictions, self._target)

    def closes(self, hypothesis: Hypothesis) -> bool:
        """Whether the gap is gone on the witnesses."""
        if not self._is_exact:
            judgement = self.judge(hypothesis, self.witnesses)
            self._gaps[hypothesis] = judgement.gap
            return not judgement.fails
        self._gaps[hypothesis] = self.judge(hypothesis, self._worst[:1]).gap
        if any(self.judge(hypothesis, [sample]).fails for sample in (self._worst[0], *self.witnesses)):
            return False
        return not self.judge(hypothesis, self.witnesses).fails

    def search(self, candidates: Iterable[Hypothesis], kept: Hypothesis = frozenset()) -> Hypothesis | None:
        """Return the first candidate that closes the gap on every sample, less all but ``kept`` that it can spare."""
        if not self._is_exact:
            return self._search_pooled(candidates, kept)
        for candidate in candidates:
            for _ in range(_MAX_ROUNDS):
                if not self.closes(candidate):
                    break
                needed = self._smallest(candidate, kept)
                refuting = self._counterexamples(needed)
                if not refuting:
                    return needed
                self.witnesses[:0] = [sample for sample in refuting if sample not in self.witnesses]
        return None

    def findings(self, needed: Hypothesis, suspects: Sequence[Suspect], rivals_of: Rivals) -> list[Finding]:
        """Return the findings for those of ``suspects`` that a set which closes the gap holds."""
        present = filter(needed.__contains__, suspects)
        findings = {one: self._finding(one, needed, self.witnesses, rivals_of(one), self._accept) for one in present}
        # The loss of a cause that is the whole gap is the stage's own, and takes no run.
        for suspect, finding in findings.items() if len(needed) > 1 else ():
            finding.loss = self._loss_alone(suspect)
        return list(findings.values())

    def partial_findings(self, suspects: Sequence[Suspect], rivals_of: Rivals) -> list[Finding]:
        """While a gap remains, a cause is proven only by the samples that it brings into full agreement."""
        best = min(self._gaps, key=lambda hypothesis: (self._gaps[hypothesis], len(hypothesis)))
        closed: list[ImageSample] = []
        for candidate in (best, next(iter(self._gaps))) if self._is_exact else ():
            agreeing = [one for one in self._worst[:_POOLED_WITNESSES] if not self.judge(candidate, [one]).fails]
            if len(agreeing) > len(closed):
                best, closed = candidate, agreeing
        findings = []
        for suspect in filter(best.__contains__, suspects):
            if closed and self.judge(best - {suspect}, closed).fails:
                findings.append(self._finding(suspect, best, closed, rivals_of(suspect)))
            elif self._contrast(suspect, best, self.witnesses).shows_effect:
                findings.append(self._finding(suspect, best, self.witnesses, [_SOMETHING_ELSE]))
        return findings

    def _predict(self, sample: ImageSample, hypothesis: Hypothesis) -> Any:
        key = sample.name, hypothesis
        if key not in self._predictions:
            self._progress.check_time()
            try:
                self._predictions[key] = self._run(sample, hypothesis)
            except Exception as error:  # An imitation may not fit this version of the codebase, or a user's subclass.
                if describe(error) not in self.errors:
                    log_error(error)
                    self.errors.add(describe(error))
                self._predictions[key] = self._comparator.nothing()
        return self._predictions[key]

    def _smallest(self, hypothesis: Hypothesis, kept: Hypothesis) -> Hypothesis:
        """One imitation can hide another, so leaving out goes on until nothing more can be spared."""
        for suspect in sorted(hypothesis - kept, key=lambda suspect: suspect.group):
            if self.closes(hypothesis - {suspect}):
                return self._smallest(hypothesis - {suspect}, kept)
        return hypothesis

    def _counterexamples(self, hypothesis: Hypothesis) -> list[ImageSample]:
        for sample in self._progress.track(self._samples, 'Confirming the causes'):
            if self.judge(hypothesis, [sample]).fails:
                return [sample]
        whole = self.judge(hypothesis, self._samples)
        return [sample for sample in self._samples if sample.name in whole.ranked[-_WITNESSES:]] if whole.fails else []

    def _search_pooled(self, candidates: Iterable[Hypothesis], kept: Hypothesis) -> Hypothesis | None:
        """Several can pass a loose tolerance, so the nearest is taken."""
        closing = list(filter(self.closes, candidates))
        if not closing:
            return None
        needed = self._smallest(min(closing, key=self._gaps.__getitem__), kept)
        return None if self.judge(needed, self._samples).fails else needed

    def _contrast(self, suspect: Suspect, hypothesis: Hypothesis, samples: Samples) -> Contrast:
        count = plural(len(samples), self._comparator.sample_noun)
        method = f'On {count}, PyTorch imitated the other causes, then this one too.'
        without, with_it = self.judge(hypothesis - {suspect}, samples), self.judge(hypothesis, samples)
        return Contrast(method, without, with_it, 1 if self._is_exact else CLEAR)

    def _finding(
        self,
        suspect: Suspect,
        hypothesis: Hypothesis,
        samples: Samples,
        rivals: Sequence[str],
        accept: Collection[str] = (),
    ) -> Finding:
        contrast = self._contrast(suspect, hypothesis, samples)
        return tested_finding(suspect.cause, suspect.where, contrast, rivals=rivals, accept=accept)

    def _loss_alone(self, suspect: Suspect) -> float | None:
        errors = len(self.errors)
        alone = self.predictions(Hypothesis([suspect]), seeded_subset(self._samples, SAMPLES_FOR_A_LOSS))
        return measure_loss(self._comparator, self._baseline, alone) if len(self.errors) == errors else None
