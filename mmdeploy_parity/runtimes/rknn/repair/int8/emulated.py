"""The search on the emulation. It fits the edits, the ranges and the order of the layers to the calibration data."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from functools import partial

from mmdeploy_parity.explain.progress import Progress
from mmdeploy_parity.report.text import plural
from mmdeploy_parity.runtimes.rknn.int8.analysis import Analysis, analyse
from mmdeploy_parity.runtimes.rknn.repair.int8.clipping import CLIPPED_TENSORS, changed_ranges, offer_ranges
from mmdeploy_parity.runtimes.rknn.repair.int8.draft import Draft
from mmdeploy_parity.runtimes.rknn.repair.int8.equalise import equalise
from mmdeploy_parity.runtimes.rknn.repair.int8.mixed import growing_sets
from mmdeploy_parity.runtimes.rknn.repair.int8.trials import BuildTrials, Candidate

_MOST_MIXED_BUILDS = 3
_ARITHMETIC = ('Add', 'Conv', 'Div', 'Exp', 'MatMul', 'Mul', 'Pow', 'Sub')


def tune(draft: Draft, task: str, progress: Progress) -> tuple[Draft, Analysis]:
    """Do all that int8 allows by itself: equalise channels, and then narrow ranges. May raise `EmulationError`."""
    with progress.step('Ranking the tensors by their int8 error'):
        first = analyse(draft.layers, draft.calibration, task, progress)
    with progress.step('Equalising channels and narrowing ranges'):
        found = equalise(draft.model, first)
        edited = draft.with_graph(found.model, _described(found.tensors, len(found.gated)))
        worst = list(first.ranking.tensors)[:CLIPPED_TENSORS]
        gated = {} if edited is draft else found.gated
        offer = partial(offer_ranges, edited.layers, worst, gated, draft.edited.build.tensor_ranges)
        analysis = analyse(edited.layers, draft.calibration, task, progress, offer)
    if edited.edited.build.config.get('quantized_algorithm', 'normal') != 'normal':
        edited = edited.with_option('quantized_algorithm', 'normal')  # The ranges are chosen from those of this one.
    ranges = changed_ranges(analysis)
    changes = [f'Set the int8 range of {plural(len(ranges), "tensor")}.'] if ranges else []
    return edited.with_settings(*changes, tensor_ranges=ranges), analysis


def _described(tensors: list[str], gates: int) -> list[str]:
    if not tensors:
        return []
    added = f' That adds two int8 operators to {plural(gates, "activation")}.' if gates else ''
    more = f' and {len(tensors) - 3} more' if tensors[3:] else ''
    return [f'Gave a like range to the channels of {", ".join(tensors[:3])}{more}.{added}']


def mixed_candidates(
    draft: Draft, analysis: Analysis, tried: Collection[str], trials: BuildTrials
) -> Iterator[Candidate]:
    """Yield ever more costly builds, of those that pass in the emulation. If none does, the first that may.

    Args:
        tried: The nodes that were in fp16 in the build that has not passed.
    """
    layers = draft.layers
    # The emulation does not round the tail. That is close enough only if the tail computes no boxes.
    decodes = any(layers.kind(key) in _ARITHMETIC for key in layers.tail)
    sets = [set(layers.tail)] if layers.tail and not tried else []
    sets += growing_sets(analysis, tried or (layers.tail if decodes else ()))
    built, doubtful = 0, []
    for nodes in sets:
        if built == _MOST_MIXED_BUILDS or trials.budget.exhausted:
            return
        candidate = draft.mixed(nodes)
        with trials.budget.spending(builds=0), trials.progress.step(f'Emulating {candidate.name}'):
            judgement = trials.exam.run(analysis.emulation.engine(analysis.ranking.ranges, nodes), 'int8')
        if judgement.passes:
            built += 1
            yield candidate
        elif not (judgement.fails or judgement.leans_to_fail):
            doubtful.append(candidate)
    if not built:
        yield from doubtful[:1]
