"""A task's NumPy half: how two sets of predictions are compared, judged and stored."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

import numpy as np

from mmdeploy_parity.results.base import Verdict
from mmdeploy_parity.results.detections import SampleResult, SelectionRules
from mmdeploy_parity.results.explanation import Summary
from mmdeploy_parity.settings import Tolerance

# What a model makes of one sample: detections, a label map, raw tensors.
P = TypeVar('P')

# As a share of the limit.
_NARROW = 0.7


@dataclass(frozen=True)
class Criteria:
    """All that decides a comparison."""

    tolerance: Tolerance = field(default_factory=Tolerance)
    score_threshold: float = 0.3
    rules: SelectionRules = field(default_factory=SelectionRules)
    class_names: Sequence[str] = ()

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
    """

    verdict: Verdict
    reason: str
    summary: Summary
    gap: float
    ranked: Sequence[str] = ()
    lacks_only_samples: bool = False
    leans_to_fail: bool = False
    is_narrow: bool = False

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
    """

    kind: str
    sample_noun = 'sample'
    file_prefix = ''
    packs_all = False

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
        judgement = self.decide(summary)
        leans_to_fail = judgement.lacks_only_samples and self.decide(summary, leans=True).fails
        return replace(judgement, ranked=ranked, leans_to_fail=leans_to_fail)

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
