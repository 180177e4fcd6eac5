"""Explain an application: put its gap on one half of it, and find the faults with which an imitation closes the gap."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mmdeploy_parity.detections import Detections
from mmdeploy_parity.explain.explanation import Explanation
from mmdeploy_parity.explain.trials import confirm
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.programs.explain.blind_feed import best_scores, likely_feeds, score_error
from mmdeploy_parity.programs.explain.case import Predictions, ProgramCase, Samples
from mmdeploy_parity.programs.explain.faults import (
    POST_PROCESSING,
    PREPROCESSING,
    ProgramFault,
    feed_faults,
    with_faults,
)
from mmdeploy_parity.programs.explain.readings import reading_faults
from mmdeploy_parity.programs.explain.watched_feed import FeedFit, fit_feed
from mmdeploy_parity.programs.program import Program
from mmdeploy_parity.results.explanation import LadderStep
from mmdeploy_parity.samples.images import ImageSample

_FIRST_SAMPLES = 4
_FIRST_SAMPLES_WHEN_LOOSE = 16
_TELLING_BOXES = 3
# Up to this misfit, a tensor still shows where the image lies in it.
_RECOGNISABLE = 0.1


class ObservedCall(NamedTuple):
    """What a program has fed ONNX Runtime for one image, and what it got back."""

    tensor: np.ndarray
    outputs: Arrays


@dataclass(frozen=True)
class ProgramDiagnosis:
    """The correct program, and the faults that turn its results into the application's."""

    right: Program
    faults: Sequence[ProgramFault]

    @property
    def imitation(self) -> Program:
        return with_faults(self.right, self.faults)


class ApplicationSearch:
    """The search for one application's faults.

    Args:
        rights: The programs that have no fault. Among equals, the earlier is taken.
        watch: Runs the application again. It gives None where its call of ONNX Runtime cannot be seen.
        labelings: The ways to number classes wrongly.
    """

    def __init__(
        self,
        case: ProgramCase,
        rights: Sequence[Program],
        watch: Callable[[ImageSample], ObservedCall | None],
        labelings: Sequence[ProgramFault],
        explanation: Explanation,
    ):
        self._case = case
        self._rights = rights
        self._watch = watch
        self._labelings = labelings
        self._explanation = explanation
        self._observed: dict[str, ObservedCall | None] = {}

    def run(self, expected: Predictions) -> ProgramDiagnosis | None:
        """Fill the explanation. Return the diagnosis that closes the gap on every sample, if there is one."""
        case, explanation = self._case, self._explanation
        samples = case.worst(expected, _FIRST_SAMPLES if case.is_exact else _FIRST_SAMPLES_WHEN_LOOSE)
        if not self._seen(samples):
            self._place_by_scores(samples)

        def propose() -> ProgramDiagnosis | None:
            with case.progress.step("Imitating your program's faults"):
                return self._diagnosis(samples)

        def refute(diagnosis: ProgramDiagnosis) -> Samples:
            return list(filter(None, [case.counterexample(diagnosis.imitation)]))

        if diagnosis := confirm(propose, refute, samples, append=True):
            is_telling = self._seen(samples) or self._has_enough_boxes(diagnosis, samples)
            rivals = [] if is_telling else ['many other feeds, since so few boxes are found']
            explanation.findings = case.findings(diagnosis.right, diagnosis.faults, samples, rivals)
            explanation.ladder = self._halves(diagnosis, samples)
            explanation.unexplained = any(finding.status == 'suspected' for finding in explanation.findings)
            return diagnosis
        if seen := self._seen(samples):
            self._explain_halves(samples, seen)
        return None

    def _seen(self, samples: Samples) -> Mapping[str, ObservedCall]:
        for sample in samples:
            if sample.name not in self._observed:
                self._case.progress.check_time()
                self._observed[sample.name] = self._watch(sample)
        seen = {sample.name: call for sample in samples if (call := self._observed[sample.name])}
        return seen if len(seen) == len(samples) else {}

    def _fit(self, right: Program, samples: Samples, seen: Mapping[str, ObservedCall]) -> FeedFit:
        images = list(map(self._case.image, samples))
        return fit_feed(right.feed, images, [seen[sample.name].tensor for sample in samples], self._case.progress)

    def _diagnosis(self, samples: Samples) -> ProgramDiagnosis | None:
        """Return the diagnosis with the fewest faults that closes the gap on some samples."""
        found: list[ProgramDiagnosis] = []
        for feed in dict.fromkeys(right.feed for right in self._rights):
            rights = [right for right in self._rights if right.feed == feed]
            for faults in self._feed_faults(rights[0], samples):
                closing = [self._completed(self._case, right, faults, samples) for right in rights]
                found += filter(None, closing)
                if any(closing):
                    break
        return min(found, key=lambda diagnosis: len(diagnosis.faults), default=None)

    def _feed_faults(self, right: Program, samples: Samples) -> Iterator[list[ProgramFault]]:
        if seen := self._seen(samples):
            fit = self._fit(right, samples, seen)
            yield from [feed_faults(right.feed, fit.feed)] if fit.is_exact else []
            return
        if not any(len(self._case.target[sample.name]) for sample in samples):
            return
        for feed in likely_feeds(self._case, right, samples):
            yield feed_faults(right.feed, feed)
            if self._case.is_exact and self._has_same_scores(replace(right, feed=feed), samples):
                return

    def _has_enough_boxes(self, diagnosis: ProgramDiagnosis, samples: Samples) -> bool:
        """Many feeds give next to no boxes, so agreeing on that tells none of them from the others."""
        if self._case.judge(diagnosis.imitation, samples).summary.matched >= _TELLING_BOXES:  # type: ignore[union-attr]
            return True
        return self._has_same_scores(diagnosis.imitation, samples)

    def _has_same_scores(self, program: Program, samples: Samples) -> bool:
        """Whether scores agree so closely that no other feed can be the one."""
        best = np.concatenate([best_scores(self._case.target[sample.name]) for sample in samples])
        count = np.count_nonzero(best < 0.99)  # Very unlike feeds all drive a score to 1.
        return count >= _TELLING_BOXES and score_error(self._case, program, samples) < 0.01

    def _completed(
        self, case: ProgramCase, right: Program, faults: list[ProgramFault], samples: Samples
    ) -> ProgramDiagnosis | None:
        faults = faults + reading_faults(case, with_faults(right, faults), samples, self._labelings)
        if not case.closes(with_faults(right, faults), samples):
            return None
        return ProgramDiagnosis(right, case.needed(right, faults, samples))

    def _step(self, name: str, before: Predictions, after: Predictions) -> LadderStep:
        gap = self._case.comparator.judge(list(before), before, after)
        return LadderStep(step=f"your program's {name}", differs=gap.fails, gap=gap.summary)

    def _halves(self, diagnosis: ProgramDiagnosis, samples: Samples) -> list[LadderStep]:
        right = self._case.predictions(diagnosis.right, samples)
        fed = self._case.predictions(replace(diagnosis.right, feed=diagnosis.imitation.feed), samples)
        return [self._step(PREPROCESSING, right, fed), self._step(POST_PROCESSING, fed, self._case.target)]

    def _place_by_scores(self, samples: Samples) -> None:
        case = self._case
        if not case.is_exact or not any(len(case.target[sample.name]) for sample in samples):
            return
        same = any(score_error(case, right, samples) <= 1 for right in self._rights)
        step = f"your program's {POST_PROCESSING if same else PREPROCESSING}"
        sign = (
            "its scores are the model's own" if same else 'its scores differ, as another model or rescoring would too'
        )
        self._explanation.ladder = [LadderStep(step=step, differs=True, places=[sign])]

    def _explain_halves(self, samples: Samples, seen: Mapping[str, ObservedCall]) -> None:
        """With the tensors in hand, each half can be judged, and perhaps proven, whatever the other does."""
        # A cause cannot be set aside while the rest of the program is unknown.
        case, explanation = replace(self._case, accept=()), self._explanation
        fits = [(right, self._fit(right, samples, seen)) for right in self._rights]
        right, fit = min(fits, key=lambda pair: (not pair[1].is_exact, len(feed_faults(pair[0].feed, pair[1].feed))))
        is_placed = fit.misfit < _RECOGNISABLE
        placed = replace(right, feed=fit.feed) if is_placed else right
        outputs = {sample.name: case.engine([seen[sample.name].tensor]) for sample in samples}
        ours = replace(case, replayed=outputs).predictions(placed, samples)
        replay = replace(case, replayed={name: call.outputs for name, call in seen.items()})
        theirs = replay.predictions(placed, samples)

        first = self._step(PREPROCESSING, case.predictions(right, samples), ours)
        model = self._step('model, which is not the one under test', ours, theirs)
        explanation.ladder = [first, *([model] if model.differs else [])]
        if first.differs and fit.is_exact:
            aimed = case.aimed_at(ours)
            faults = aimed.needed(right, feed_faults(right.feed, fit.feed), samples)
            explanation.findings += aimed.findings(right, faults, samples)
        if not is_placed:
            return
        readers = [replace(other, feed=fit.feed) for other in self._rights if other.feed == right.feed]
        diagnoses = filter(None, (self._completed(replay, reader, [], samples) for reader in readers))
        diagnosis = min(diagnoses, key=lambda diagnosis: len(diagnosis.faults), default=None)
        if diagnosis:
            explanation.findings += replay.findings(diagnosis.right, diagnosis.faults, samples)
            theirs = replay.predictions(diagnosis.right, samples)
        if diagnosis or fit.is_exact:
            explanation.ladder.append(self._step(POST_PROCESSING, theirs, case.target))


def place_without_imitation(
    case: ProgramCase,
    expected: Predictions,
    watch: Callable[[ImageSample], ObservedCall | None],
    feed: Callable[[ImageSample], Arrays],
    decode: Callable[[ImageSample, Arrays], Detections],
) -> list[LadderStep]:
    """Name the half that brings the gap, for a pipeline that only mmdeploy's wrapper can run."""
    sample = case.worst(expected, 1)[0]
    seen = watch(sample)
    if seen is None:
        return []
    right = feed(sample)[0]
    if right.shape != seen.tensor.shape or not np.allclose(right, seen.tensor, 1e-4, 1e-4):
        return [LadderStep(step=f"your program's {PREPROCESSING}", differs=True)]
    is_other_model = case.differences(expected[sample.name], decode(sample, seen.outputs))
    step = 'model, which is not the one under test' if is_other_model else POST_PROCESSING
    return [LadderStep(step=f"your program's {step}", differs=True)]
