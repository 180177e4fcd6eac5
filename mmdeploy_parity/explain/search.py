"""Find the smallest set of imitations with which every box of a detector agrees.

Causes stack, and imitating only some of them can widen the gap, so the search starts from all that apply and leaves
them out. It is guided by the number of boxes that disagree.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from mmdeploy_parity.compare.matching import ImageComparison, compare_image
from mmdeploy_parity.detections import Detections
from mmdeploy_parity.explain.trials import WITNESSES, RunWith, Trials
from mmdeploy_parity.samples.images import ImageSample

# The ids of the imitations that are switched on, beside the accepted ones.
Hypothesis = frozenset[str]

_MAX_EXHAUSTIVE = 5
_FAILED_RUN = 1 << 20


class BoxTrials(Trials[str]):
    """The trials of a detector. The empty hypothesis gives the baseline.

    Args:
        tie_breaks: Other runs of the reference, each of which may decide a tie among proposals differently.

    Attributes:
        needed: After `find`, the suspects of which none can be left out.
        closes: Whether the gap is gone with those, on every sample.
        alternatives: For a suspect outside ``needed``, the one in it whose place it can take.
    """

    def __init__(self, *arguments: Any, suspects: Sequence[str], tie_breaks: Sequence[RunWith] = ()):
        super().__init__(*arguments)
        self.suspects, self._tie_breaks = suspects, tie_breaks
        self.needed, self.closes = Hypothesis(), False
        self.alternatives: dict[str, str] = {}
        self._comparisons: dict[str, dict[Hypothesis, ImageComparison]] = defaultdict(dict)
        for name, found in self._baseline.items():
            self._predictions[name][Hypothesis()] = found

    def find(self) -> None:
        """Search from the worst samples, and leave the answer in the attributes."""
        differing = [sample for sample in self.samples if not self.compare(Hypothesis(), sample).agrees]
        differing.sort(key=lambda sample: self.compare(Hypothesis(), sample).severity, reverse=True)
        self.witnesses[:] = differing[:WITNESSES]
        self.closes = self.search([Hypothesis(self.suspects)]) is not None
        if self.closes:
            self._find_alternatives()

    def narrow(self, candidate: Hypothesis) -> Hypothesis | None:
        with self._progress.step(f'Trying {len(self.suspects)} possible causes'):
            self.needed = self._smallest(self._nearest(candidate))
        return None if self._misses(self.needed) else self.needed

    def compare(self, hypothesis: Hypothesis, sample: ImageSample) -> ImageComparison:
        known = self._comparisons[sample.name]
        if hypothesis not in known:
            known[hypothesis] = self._with_target(self.predict(hypothesis, sample), sample)
        return known[hypothesis]

    def agrees(self, hypothesis: Hypothesis, sample: ImageSample) -> bool:
        """Whether every box agrees, if need be with a tie decided otherwise. That decision then stays."""
        if self.compare(hypothesis, sample).agrees:
            return True
        for run in self._tie_breaks:
            if self._with_target(self._attempt(run, hypothesis, sample), sample).agrees:
                self._runs[sample.name] = run
                del self._predictions[sample.name], self._comparisons[sample.name]
                return True
        return False

    def _with_target(self, found: Detections, sample: ImageSample) -> ImageComparison:
        return compare_image(found, self.target[sample.name], self._comparator.criteria)

    def _has_run(self, prediction: Detections) -> bool:
        return prediction.finite

    def _misses(self, hypothesis: Hypothesis, limit: float = math.inf) -> int:
        """Count the witnesses' boxes that disagree. The count stops once it has passed ``limit``."""
        total = 0
        for sample in self.witnesses:
            comparison = self.compare(hypothesis, sample)
            total += sum(match.disagrees for match in comparison.matches) + _FAILED_RUN * (not comparison.finite)
            if total > limit:
                break
        return total

    def _nearest(self, everything: Hypothesis) -> Hypothesis:
        """Return a set with the fewest misses. It is all suspects, unless one is not in the export or does not fit."""
        if self._witnesses_agree(everything):
            return everything
        found = min(self._descend(Hypothesis()), self._descend(everything), key=self._misses)
        self._witnesses_agree(found)  # Settles any tie that is left.
        return found

    def _witnesses_agree(self, hypothesis: Hypothesis) -> bool:
        return all(self.agrees(hypothesis, sample) for sample in self.witnesses)

    def _descend(self, current: Hypothesis) -> Hypothesis:
        while misses := self._misses(current):
            neighbours = (current ^ {suspect} for suspect in self.suspects)
            better = next((other for other in neighbours if self._misses(other, misses - 1) < misses), None)
            if better is None:
                break
            current = better
        return current

    def _smallest(self, current: Hypothesis) -> Hypothesis:
        """Leave out every suspect without which there are no more misses."""
        misses = self._misses(current)
        while True:
            before = current
            for suspect in reversed(self.suspects):
                if suspect in current and self._misses(current - {suspect}, misses) <= misses:
                    current -= {suspect}
            # Two imitations can be needed only to cancel each other.
            if len(current) <= _MAX_EXHAUSTIVE:
                sizes = range(len(current) - 1)
                subsets = (Hypothesis(ids) for size in sizes for ids in itertools.combinations(sorted(current), size))
                current = next((subset for subset in subsets if self._misses(subset, misses) <= misses), current)
            if current == before:
                return current

    def _find_alternatives(self) -> None:
        for member in sorted(self.needed):
            rest = self.needed - {member}
            witness = next(sample for sample in self.witnesses if not self.compare(rest, sample).agrees)
            in_turn = [witness, *self.witnesses, *self.samples]
            for other in self.suspects:
                is_free = other not in self.needed and other not in self.alternatives
                if is_free and all(self.compare(rest | {other}, sample).agrees for sample in in_turn):
                    self.alternatives[other] = member
