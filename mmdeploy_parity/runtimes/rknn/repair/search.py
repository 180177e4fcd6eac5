"""Search the toolkit's int8 settings, and then mixed precision, for the cheapest build that passes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mmdeploy_parity.errors import InputError
from mmdeploy_parity.explain.progress import Progress
from mmdeploy_parity.repair.budget import Budget
from mmdeploy_parity.runtimes.rknn.repair.trials import Judge, Trial, Trials, Variant
from mmdeploy_parity.runtimes.rknn.toolkit.build import INT8_ONLY_PLATFORMS, RknnBuild

# The toolkit's default comes first. One scale for a whole layer's weights is never finer, so it is not tried.
_QUICK_OPTIONS = {'quantized_method': ('channel',), 'quantized_algorithm': ('normal', 'kl_divergence')}
# A change that lowers the loss of a failing build by less than this share is idle.
_WORTHWHILE = 0.05
_MIXED_PRECISION_STEPS = 5
# All layers, halves and quarters. Finer cuts fit the samples at hand, and the result then fails on others.
_GROUPS = (1, 2, 4)


@dataclass(frozen=True)
class SearchResult:
    """The best build that was found. It is the user's own if no change helped.

    Attributes:
        best: Its trial: the changes, whether it passed, and how many layers left int8.
        trials: All that were run, in order. The first is the user's build.
        cut_short: Whether the budget ended the search, in which case a change may also be idle.
    """

    build: RknnBuild
    best: Trial
    trials: list[Trial]
    cut_short: bool


def _better(trial: Trial, other: Trial) -> bool:
    """Among builds that pass none is better, since a change has a price."""
    return not other.passed and (trial.passed or trial.loss < (1 - _WORTHWHILE) * other.loss)


class _Search:
    def __init__(self, trials: Trials):
        self._trials = trials
        self.variant = Variant()

    @property
    def best(self) -> Trial:
        return self._trials.done[self.variant]

    def offer(self, variant: Variant) -> None:
        trial = None if self.best.passed else self._trials.run(variant)
        if trial and _better(trial, self.best):
            self.variant = variant

    def drop_idle(self) -> None:
        """Leave out ever smaller groups of layers, the least suspect first, and then each option."""
        found = self.best

        def settle_for(variant: Variant) -> None:
            trial = self._trials.run(variant)
            if trial and not (trial.error or _better(found, trial) or self.best.passed > trial.passed):
                self.variant = variant

        count = len(self.variant.layers)
        for groups in _GROUPS:
            size, layers = max(math.ceil(count / groups), 1), self.variant.layers
            for start in reversed(range(0, len(layers), size)):
                kept = tuple(layer for layer in self.variant.layers if layer not in layers[start : start + size])
                settle_for(self.variant._replace(layers=kept))
        for key, _ in self.variant.options:
            settle_for(self.variant.with_option(key, None))


def search_quantisation(
    build: RknnBuild,
    judge: Judge,
    budget: Budget,
    *,
    layers: Sequence[Sequence[str]] = (),
    python: Path | None = None,
    progress: Progress | None = None,
) -> SearchResult | None:
    """Look for a change of ``quantized_method``, ``quantized_algorithm`` or precision that makes a build pass.

    The result is fitted to the judge's samples. Build it again, and take the verdict from other samples.

    Args:
        build: An int8 build with its calibration.
        judge: Takes a `Simulator`, and returns whether it passes and a loss measured on detections or outputs.
        budget: Charged for every build, the first of which is ``build`` itself.
        layers: The layers that may leave int8, as `rank_layers` gives them: the most harmful first, each a list of
            ONNX tensors. With none, all stays in int8.
        python: The interpreter that has the toolkit. By default this one.

    Returns:
        None if the budget was spent before the search began.
    """
    if not build.quantises:
        raise InputError('An fp16 build has no quantisation to search. Set do_quantization=True.')
    suspects = tuple(dict.fromkeys(tuple(layer) for layer in layers if not set(layer) <= set(build.fp16_tensors)))
    if str(build.config.get('target_platform')).lower() in INT8_ONLY_PLATFORMS:
        suspects = ()
    with closing(Trials(build, judge, budget, python, progress or Progress())) as trials:
        if trials.run(Variant()) is None:
            return None
        search = _Search(trials)
        for key, choices in _QUICK_OPTIONS.items():
            for choice in choices:
                if choice != build.config.get(key, choices[0]):
                    search.offer(search.variant.with_option(key, choice))
        if suspects:
            for count in np.unique(np.geomspace(1, len(suspects), _MIXED_PRECISION_STEPS).round().astype(int)):
                search.offer(search.variant._replace(layers=suspects[:count]))
        # On a real model mmse takes as long as a hundred other builds, so it comes last.
        if build.config.get('quantized_algorithm') != 'mmse':
            search.offer(search.variant.with_option('quantized_algorithm', 'mmse'))
        search.drop_idle()
        return SearchResult(search.variant.apply(build), search.best, list(trials.done.values()), trials.cut_short)
