"""The search for a graph that the emulation cannot run. Each guess is a build of the toolkit."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import closing

import numpy as np

from mmdeploy_parity.runtimes.rknn.explain.case import BuildCase
from mmdeploy_parity.runtimes.rknn.explain.experiments import NOT_RUN, BuildExperiments
from mmdeploy_parity.runtimes.rknn.explain.trace import output_effects, trace_layers
from mmdeploy_parity.runtimes.rknn.repair.int8.draft import Draft
from mmdeploy_parity.runtimes.rknn.repair.int8.trials import BuildTrials, Candidate
from mmdeploy_parity.runtimes.rknn.toolkit.model import RknnModel
from mmdeploy_parity.store.spool import Mapped

_MIXED_PRECISION_STEPS = 5
_SAMPLES_TO_TRACE = 4


def built_candidates(draft: Draft, start: Collection[str], trials: BuildTrials) -> Iterator[Candidate]:
    """Yield the toolkit's other algorithms, and ever more of the layers that a trace blames in fp16."""
    build = draft.edited.build

    def with_algorithm(name: str) -> Iterator[Candidate]:
        if build.config.get('quantized_algorithm') != name:
            changed = draft.with_option('quantized_algorithm', name)
            yield changed.candidate(f'int8, {name}')

    if not start:
        yield from with_algorithm('kl_divergence')
    if build.allows_fp16 and (ranked := _rank_layers(draft, trials)):
        counts = np.geomspace(1, len(ranked), _MIXED_PRECISION_STEPS).round().astype(int)
        yield from map(draft.mixed, dict.fromkeys(frozenset(start).union(*ranked[:count]) for count in counts))
    # On a real model mmse takes as long as dozens of other builds, so it is tried only where nothing else has passed.
    if not (start or any(trial.judgement.passes for trial in trials.done)):
        yield from with_algorithm('mmse')


def _rank_layers(draft: Draft, trials: BuildTrials) -> list[set[str]]:
    """Return the nodes around each traced tensor, the most harmful first. It takes two builds."""
    if trials.budget.exhausted:
        return []
    trials.close()
    inputs = draft.calibration[:_SAMPLES_TO_TRACE]
    model = RknnModel(draft.edited.build).at(inputs[0])
    case = BuildCase(model, None, inputs, Mapped(model.right_feed, inputs), lambda _: NOT_RUN)
    ranked = []
    with (
        closing(BuildExperiments(case, trials.scratch, trials.python, trials.progress)) as experiments,
        trials.budget.spending(),
        experiments.attempt('The ranking of layers'),
    ):
        ranked = list(output_effects(experiments.graph, trace_layers(experiments, [])))
    trials.notes += experiments.notes
    return list(map(draft.layers.around, ranked))
