"""Find the smallest set of imitations that closes a gap.

Causes stack, and imitating only some of them can widen the gap, so the search starts from all that apply and leaves
them out. It works on the worst samples, and any sample on which its answer then fails joins those.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from mmdeploy_parity.explain.experiments import Experiments, Hypothesis
from mmdeploy_parity.explain.progress import Progress
from mmdeploy_parity.samples.images import ImageSample

SEARCH_SAMPLES = 3
_MAX_ROUNDS = 8
_MAX_EXHAUSTIVE = 5
_FAILED_RUN = 1 << 20


@dataclass
class Answer:
    """What a search found.

    Attributes:
        needed: The imitations of which none can be left out.
        samples: The samples that it was searched on.
        closes: Whether the gap is gone with them, on every sample.
        alternatives: For an imitation outside ``needed``, the one in it whose place it can take.
    """

    needed: Hypothesis
    samples: list[ImageSample]
    closes: bool
    alternatives: dict[str, str] = field(default_factory=dict)


def worst_samples(experiments: Experiments, samples: Sequence[ImageSample]) -> list[ImageSample]:
    differing = [sample for sample in samples if not experiments.compare(sample, Hypothesis()).agrees]
    differing.sort(key=lambda sample: experiments.compare(sample, Hypothesis()).severity, reverse=True)
    return differing[:SEARCH_SAMPLES]


def search(experiments: Experiments, samples: Sequence[ImageSample], progress: Progress) -> Answer:
    trial = _Trial(experiments, worst_samples(experiments, samples))
    for _ in range(_MAX_ROUNDS):
        with progress.step(f'Trying {len(experiments.suspects)} possible causes'):
            needed = trial.smallest(trial.best())
        if trial.loss(needed):
            break
        checked = progress.track(samples, 'Confirming the causes')
        counterexample = next((one for one in checked if not experiments.agrees_after_rounding(one, needed)), None)
        if counterexample is None:
            return Answer(needed, trial.samples, True, trial.alternatives(needed, samples))
        trial.add(counterexample)
    return Answer(needed, trial.samples, closes=False)


class _Trial:
    """The search on a few samples."""

    def __init__(self, experiments: Experiments, samples: list[ImageSample]):
        self._experiments = experiments
        self.samples = samples
        experiments.features.pinned.update(samples)

    def add(self, sample: ImageSample) -> None:
        self.samples.insert(0, sample)
        self._experiments.features.pinned.add(sample)

    def loss(self, hypothesis: Hypothesis, limit: float = float('inf')) -> int:
        """Count the boxes that disagree. The count stops once it has passed ``limit``."""
        total = 0
        for sample in self.samples:
            comparison = self._experiments.compare(sample, hypothesis)
            total += sum(match.disagrees for match in comparison.matches) + _FAILED_RUN * (not comparison.finite)
            if total > limit:
                break
        return total

    def best(self) -> Hypothesis:
        """Return a set with the least loss. It is all suspects, unless one is not in the export or does not fit."""
        everything = Hypothesis(self._experiments.suspects)
        if self._closes(everything):
            return everything
        found = min(self._descend(Hypothesis()), self._descend(everything), key=self.loss)
        self._closes(found)  # Settles any tie that is left.
        return found

    def _closes(self, hypothesis: Hypothesis) -> bool:
        return all(self._experiments.agrees_after_rounding(sample, hypothesis) for sample in self.samples)

    def _descend(self, current: Hypothesis) -> Hypothesis:
        while loss := self.loss(current):
            neighbours = (current ^ {suspect} for suspect in self._experiments.suspects)
            better = next((other for other in neighbours if self.loss(other, loss - 1) < loss), None)
            if better is None:
                break
            current = better
        return current

    def smallest(self, current: Hypothesis) -> Hypothesis:
        """Leave out all that the loss does not need."""
        loss = self.loss(current)
        while True:
            before = current
            for suspect in reversed(self._experiments.suspects):
                if suspect in current and self.loss(current - {suspect}, loss) <= loss:
                    current -= {suspect}
            # Two imitations can be needed only to cancel each other.
            if len(current) <= _MAX_EXHAUSTIVE:
                sizes = range(len(current) - 1)
                subsets = (Hypothesis(ids) for size in sizes for ids in itertools.combinations(sorted(current), size))
                current = next((subset for subset in subsets if self.loss(subset, loss) <= loss), current)
            if current == before:
                return current

    def alternatives(self, needed: Hypothesis, samples: Sequence[ImageSample]) -> dict[str, str]:
        found: dict[str, str] = {}
        for member in sorted(needed):
            rest = needed - {member}
            witness = next(sample for sample in self.samples if not self._experiments.compare(sample, rest).agrees)
            for other in self._experiments.suspects:
                if other not in needed and other not in found:
                    in_turn = itertools.chain([witness], self.samples, samples)
                    if all(self._experiments.compare(sample, rest | {other}).agrees for sample in in_turn):
                        found[other] = member
        return found
