"""The search for a hypothesis under which the reference gives a target's results. It needs no torch.

Hypotheses are tried on a few samples, the witnesses. One that holds there is confirmed on all the samples, and any
sample that refutes it becomes a witness too.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any, Generic, TypeVar

from mmdeploy_parity.compare.comparator import Comparator, Judgement
from mmdeploy_parity.compare.loss import SAMPLES_FOR_A_LOSS, measure_loss
from mmdeploy_parity.errors import describe, log_error
from mmdeploy_parity.explain.progress import Progress
from mmdeploy_parity.explain.status import Contrast
from mmdeploy_parity.report.text import plural
from mmdeploy_parity.samples.images import ImageSample
from mmdeploy_parity.samples.names import seeded_subset

T = TypeVar('T')
Samples = Sequence[ImageSample]
# Gives the reference's prediction for a sample while it imitates a set of suspects.
RunWith = Callable[[ImageSample, frozenset], Any]

WITNESSES = 3
_MAX_ROUNDS = 8


def confirm(
    propose: Callable[[], T | None],
    refute: Callable[[T], Samples],
    witnesses: list[ImageSample],
    *,
    append: bool = False,
) -> T | None:
    """Return the first proposal that no sample refutes, or None if the proposals or the rounds run out.

    Args:
        propose: Returns an answer that holds on ``witnesses``, if there is one.
        refute: Returns the samples on which an answer fails. They join ``witnesses`` before the next proposal.
        append: Whether they join at the end. At the front, they refute a wrong hypothesis sooner.
    """
    for _ in range(_MAX_ROUNDS):
        answer = propose()
        refuting = [] if answer is None else refute(answer)
        if not refuting:
            return answer
        new = [sample for sample in refuting if sample not in witnesses]
        if not new:
            break
        witnesses[:] = witnesses + new if append else new + witnesses
    return None


class Trials(ABC, Generic[T]):
    """Compares the reference with a target under hypotheses, which are sets of suspects, and remembers every run.

    Args:
        baseline: The reference's predictions as they were judged, by sample name.
        target: The predictions that are to be explained.

    Attributes:
        witnesses: The samples that hypotheses are tried on. A subclass chooses the first ones.
        errors: What kept experiments from running.
    """

    def __init__(
        self,
        run: RunWith,
        comparator: Comparator,
        samples: Samples,
        baseline: Mapping[str, Any],
        target: Mapping[str, Any],
        progress: Progress,
    ):
        self.samples, self.target = samples, target
        self.witnesses: list[ImageSample] = []
        self.errors: set[str] = set()
        self._comparator, self._baseline, self._progress = comparator, baseline, progress
        self._runs: dict[str, RunWith] = defaultdict(lambda: run)
        self._predictions: dict[str, dict[frozenset[T], Any]] = defaultdict(dict)
        self._nothing = comparator.nothing()

    @abstractmethod
    def narrow(self, candidate: frozenset[T]) -> frozenset[T] | None:
        """Return the smallest hypothesis that a candidate leads to, if it closes the gap on the witnesses."""

    def search(self, candidates: Iterable[frozenset[T]]) -> frozenset[T] | None:
        """Return the first narrowed candidate that closes the gap on every sample."""
        answers = (confirm(partial(self.narrow, one), self.counterexamples, self.witnesses) for one in candidates)
        return next((answer for answer in answers if answer is not None), None)

    def agrees(self, hypothesis: frozenset[T], sample: ImageSample) -> bool:
        return not self.judge(hypothesis, [sample]).fails

    def counterexamples(self, hypothesis: frozenset[T]) -> Samples:
        checked = self._progress.track(self.samples, 'Confirming the causes')
        return list(islice((sample for sample in checked if not self.agrees(hypothesis, sample)), 1))

    def predict(self, hypothesis: frozenset[T], sample: ImageSample) -> Any:
        known = self._predictions[sample.name]
        if hypothesis not in known:
            known[hypothesis] = self._attempt(self._runs[sample.name], hypothesis, sample)
        return known[hypothesis]

    def predictions(self, hypothesis: frozenset[T], samples: Iterable[ImageSample]) -> dict[str, Any]:
        return {sample.name: self.predict(hypothesis, sample) for sample in samples}

    def judge(self, hypothesis: frozenset[T], samples: Samples) -> Judgement:
        predictions = self.predictions(hypothesis, samples)
        return self._comparator.judge_experiment(list(predictions), predictions, self.target)

    def contrast(self, suspect: T, hypothesis: frozenset[T], samples: Samples, margin: float = 1) -> Contrast:
        """Return the experiment that leaves one suspect out of a hypothesis."""
        count = plural(len(samples), self._comparator.sample_noun)
        method = f'On {count}, PyTorch imitated the other causes, then this one too.'
        return Contrast(method, self.judge(hypothesis - {suspect}, samples), self.judge(hypothesis, samples), margin)

    def loss_alone(self, suspect: T) -> float | None:
        """Return the share of the results that a suspect harms. None if it cannot run without the others."""
        samples = seeded_subset(self.samples, SAMPLES_FOR_A_LOSS)
        alone = self.predictions(frozenset([suspect]), self._progress.track(samples, 'Measuring what each cause harms'))
        return (
            measure_loss(self._comparator, self._baseline, alone) if all(map(self._has_run, alone.values())) else None
        )

    def _has_run(self, prediction: Any) -> bool:
        return prediction is not self._nothing

    def _attempt(self, run: RunWith, hypothesis: frozenset[T], sample: ImageSample) -> Any:
        self._progress.check_time()
        try:
            return run(sample, hypothesis)
        except Exception as error:  # An imitation may not fit this version of the codebase, or a user's subclass.
            if describe(error) not in self.errors:
                log_error(error)
                self.errors.add(describe(error))
            return self._nothing
