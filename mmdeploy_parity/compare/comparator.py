"""A task's NumPy half: how two sets of predictions are compared, judged and stored."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

import numpy as np

from mmdeploy_parity.compare.control import FOLLOWS, mismatched, slopes, spread_over
from mmdeploy_parity.results.base import Verdict
from mmdeploy_parity.results.control import Control
from mmdeploy_parity.results.detections import SampleResult, SelectionRules
from mmdeploy_parity.results.explanation import Summary
from mmdeploy_parity.settings import Tolerance

# What a model makes of one sample: detections, a label map, raw tensors.
P = TypeVar('P')

# As a share of the limit.
_NARROW = 0.7
_CONTROL_SAMPLES = 32

BOX_LIMITS = frozenset({'max_shift_px', 'min_iou', 'max_box_bias', 'min_mean_iou'})
SCORE_LIMITS = frozenset({'max_score_delta', 'max_score_bias'})
SHARE_LIMITS = frozenset({'min_share', 'max_loss', 'max_borderline'})
TENSOR_LIMITS = frozenset({'max_relative_l2', 'max_pooled_l2', 'max_signal_error', 'undecided_factor'})
_OWN_LIMITS = BOX_LIMITS | SCORE_LIMITS | SHARE_LIMITS | TENSOR_LIMITS | {'min_mask_iou', 'max_drift'}


@dataclass(frozen=True)
class Criteria:
    """All that decides a comparison.

    Attributes:
        samples_differ: Whether the inputs are unlike one another, so that the results must tell them apart.
        leans: Whether each figure is taken at its word, as it can be where both sides run the very same model.
    """

    tolerance: Tolerance = field(default_factory=Tolerance)
    score_threshold: float = 0.3
    rules: SelectionRules = field(default_factory=SelectionRules)
    class_names: Sequence[str] = ()
    samples_differ: bool = False
    leans: bool = False

    @property
    def allowed_loss(self) -> float:
        """The share of the results that may differ. It is rounded, since 1 - 0.9 is less than 0.1 in binary."""
        tolerance = self.tolerance
        return round(1 - tolerance.min_share, 12) if tolerance.max_loss is None else tolerance.max_loss


@dataclass(frozen=True)
class Judgement:
    """What two sets of predictions say about a model, before anything else that is known about it.

    Attributes:
        gap: The size of the difference. Where the verdict can be inconclusive, it is in multiples of the limit.
        ranked: The samples' names, with the worst last.
        lacks_only_samples: Whether it is inconclusive for no other reason than too few samples.
        leans_to_fail: Whether it is so although a figure is over its limit.
        is_narrow: Whether an experiment passes by so little that other samples may well not.
        asks_for_task: Whether the reason tells the user to name a task, without which it cannot be settled.
    """

    verdict: Verdict
    reason: str
    summary: Summary
    gap: float
    ranked: Sequence[str] = ()
    lacks_only_samples: bool = False
    leans_to_fail: bool = False
    is_narrow: bool = False
    asks_for_task: bool = False

    @property
    def passes(self) -> bool:
        return self.verdict == 'pass'

    @property
    def fails(self) -> bool:
        return self.verdict == 'fail'

    @property
    def is_undecided(self) -> bool:
        """Whether a figure is over its limit, and more samples would not tell if that does harm."""
        return self.verdict == 'inconclusive' and self.gap > 1 and not self.lacks_only_samples


class Comparator(ABC, Generic[P]):
    """Judges whole sets, since a floor or a share is pooled over the samples. Predictions are keyed by sample name.

    Attributes:
        kind: That of its summaries, by which `judge` finds the comparator of a stored run.
        sample_noun: What a sample is called.
        file_prefix: Begins the names of its stored files.
        packs_all: Whether `unpack` gives back all that `pack` was given. Only then are predictions cached, shared
            among ranks, and compared again by `judge`.
        limits: The fields of a tolerance that it goes by, among those that only some comparators do.
    """

    kind: str
    sample_noun = 'sample'
    file_prefix = ''
    packs_all = False
    limits: frozenset[str] = frozenset()

    def __init__(self, criteria: Criteria):
        self.criteria = criteria

    @abstractmethod
    def summarise(
        self, names: Sequence[str], reference: Mapping[str, P], converted: Mapping[str, P]
    ) -> tuple[Summary, Sequence[str]]:
        """Return the figures, and the names with the worst last."""

    @abstractmethod
    def decide(self, summary: Any, *, leans: bool = False) -> Judgement:
        """Judge some figures. With ``leans``, each is taken at its word, however few samples it rests on."""

    @abstractmethod
    def nothing(self) -> P:
        """Return what stands for the prediction of a model that gave none."""

    @abstractmethod
    def pack(self, predictions: Mapping[str, P]) -> Iterable[tuple[str, np.ndarray]]:
        """Yield the arrays that are stored."""

    def unpack(self, arrays: Mapping[str, np.ndarray]) -> dict[str, P]:
        raise NotImplementedError(f'Stored {self.kind} cannot be read back.')

    def signals(self, prediction: P) -> Sequence[np.ndarray]:
        """Return the numbers by which a prediction could tell one sample from another, other than by its size."""
        return []

    def unused_limits(self, overrides: Tolerance | None) -> list[str]:
        """Return the limits that a user has set, and that would have no say."""
        given = overrides.model_dump(exclude_unset=True, exclude_none=True) if overrides else {}
        return sorted(given.keys() & (_OWN_LIMITS - self.limits))

    def describe_unused(self, limits: Sequence[str]) -> str:
        return f'No {" or ".join(limits)} applies to {self.kind}, whose limits are {", ".join(sorted(self.limits))}.'

    def new_predictions(self) -> MutableMapping[str, P]:
        """Return an empty holder for every sample's prediction."""
        return {}

    def require_comparable(self, prediction: P) -> None:
        """Raise `InputError` for a prediction that is past a limit, now and not after the last sample."""

    def draw(self, shown: SampleResult, reference: P, converted: P) -> SampleResult | None:
        """Return one of the worst samples with both predictions on its picture, if they can be drawn."""
        return None

    def stage_fields(self) -> dict[str, Any]:
        """Return the fields of a stage's result that record the criteria."""
        return dict(tolerance=self.criteria.tolerance)

    def judge(self, names: Sequence[str], reference: Mapping[str, P], converted: Mapping[str, P]) -> Judgement:
        summary, ranked = self.summarise(names, reference, converted)
        if self.criteria.samples_differ and len(names) > 1:
            summary.control = self._control(names, reference, converted, summary)
        return replace(self.judge_figures(summary), ranked=ranked)

    def judge_figures(self, summary: Summary) -> Judgement:
        """Judge some figures, which cannot pass unless their negative control holds."""
        judgement = self.decide(summary, leans=self.criteria.leans)
        if judgement.lacks_only_samples and self.decide(summary, leans=True).fails:
            return replace(judgement, leans_to_fail=True)
        if summary.control is None or summary.control.holds or not (judgement.passes or judgement.lacks_only_samples):
            return judgement
        noun = self.sample_noun
        if summary.control.following is None:
            reason = (
                f'The reference gives one result on all {summary.control.samples} {noun}s, so a model that ignores its '
                f'input would pass too. Check the model and its decoding, or add {noun}s with other results.'
            )
        else:
            reason = (
                f"The results do not follow the reference's from {noun} to {noun}, and another {noun}'s would pass "
                f'too. Add {noun}s whose results differ more.'
            )
        return Judgement('inconclusive', reason, summary, judgement.gap)

    def following(self, names: Sequence[str], reference: Mapping[str, P], converted: Mapping[str, P]) -> float | None:
        """Return how much of the reference's change from sample to sample the converted model makes too."""
        some = spread_over(names, _CONTROL_SAMPLES)
        return max(
            slopes((self.signals(reference[name]), self.signals(converted[name])) for name in some), default=None
        )

    def _control(
        self, names: Sequence[str], reference: Mapping[str, P], converted: Mapping[str, P], summary: Summary
    ) -> Control:
        """Hold each sample's result against another's reference, unless the results plainly follow their own."""
        control = Control(samples=len(names), following=self.following(names, reference, converted))
        if (control.following or 0) >= FOLLOWS:
            return control
        if self.decide(summary, leans=True).fails:
            # Wrong results fail under this tolerance too, but `judge` may apply a wider one to these figures.
            control.holds = False
            return control
        swapped = self.new_predictions()
        for name, other in mismatched(names).items():
            swapped[name] = converted[other]
        control.holds = self.decide(self.summarise(names, reference, swapped)[0], leans=True).fails
        return control

    def judge_experiment(
        self, names: Sequence[str], reference: Mapping[str, P], converted: Mapping[str, P]
    ) -> Judgement:
        """Judge a run in the search for causes or repairs, which must come out one way or the other."""
        summary, ranked = self.summarise(names, reference, converted)
        judgement = replace(self.decide(summary, leans=True), ranked=ranked)
        if judgement.fails:
            return judgement
        is_narrow = judgement.gap > _NARROW and not self.decide(summary).passes
        return replace(judgement, verdict='pass', is_narrow=is_narrow)

    def is_close_call(self, summary: Any) -> bool:
        """Whether other samples of the same kind could well give the other verdict."""
        return False
