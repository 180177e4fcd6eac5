"""Find the cheapest build that passes, and the few others that are worth having beside it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from mmdeploy_parity.runtimes.rknn.explain.quantisation import unlike_tensors
from mmdeploy_parity.runtimes.rknn.int8.analysis import MAX_SAMPLES, Analysis, spread_over
from mmdeploy_parity.runtimes.rknn.int8.errors import EmulationError
from mmdeploy_parity.runtimes.rknn.repair.edits import EditedBuild
from mmdeploy_parity.runtimes.rknn.repair.int8.by_builds import built_candidates
from mmdeploy_parity.runtimes.rknn.repair.int8.choice import Choice, choose
from mmdeploy_parity.runtimes.rknn.repair.int8.draft import Draft
from mmdeploy_parity.runtimes.rknn.repair.int8.emulated import mixed_candidates, tune
from mmdeploy_parity.runtimes.rknn.repair.int8.focus import fold_focus
from mmdeploy_parity.runtimes.rknn.repair.int8.trials import BuildTrials, Candidate
from mmdeploy_parity.runtimes.rknn.toolkit.model import RknnModel
from mmdeploy_parity.runtimes.rknn.toolkit.pools import chain_pools
from mmdeploy_parity.samples.arrays import resampled
from mmdeploy_parity.store.spool import Spool


def search_int8(start: EditedBuild, trials: BuildTrials, *, may_cut: bool) -> Choice | None:
    """Return None if no build could be tried.

    Args:
        start: An int8 build that does not pass.
        may_cut: Whether the caller can take other outputs than before.
    """
    with trials.budget.spending(builds=0):
        draft = _first_draft(start, trials)
    allows_fp16 = start.build.allows_fp16
    if allows_fp16:
        trials.run(draft.in_fp16())
    else:
        trials.notes.append(f'{start.build.config["target_platform"]} cannot run fp16.')
    if draft.edited.build.config.get('quantized_method') == 'layer':
        draft = draft.with_option('quantized_method', 'channel')
    with trials.budget.spending(builds=0):
        draft, analysis = _tuned(draft, trials)
        unlike = _nodes_of_unlike_values(draft)
    passes = False
    for candidate in _candidates(draft, analysis, unlike, trials):
        trial = trials.run(candidate)
        passes = bool(trial and trial.judgement.passes)
        if passes or trials.budget.exhausted:
            break
    if may_cut and (unlike or not (passes or allows_fp16)) and (cut := draft.cut()):
        trials.run(cut)
    if trials.budget.exhausted and not passes:
        trials.notes.append('The budget ended the search: raise --fix-builds or --fix-seconds.')
    return choose(trials.done, trials.notes) if trials.done else None


def _first_draft(start: EditedBuild, trials: BuildTrials) -> Draft:
    """Return the build with the graph edits that help at any precision."""
    if start.build.host_tail:  # An earlier search has cut it. This one starts from the whole model.
        start = replace(start, build=start.build.uncut())
    model = RknnModel(start.build)
    shapes = [array.shape for array in trials.exam.inputs[0]]
    rows = map(model.seen_in_calibration, spread_over(start.build.calibration, MAX_SAMPLES))
    calibration = Spool(list(map(resampled, row, shapes)) for row in rows)
    draft = Draft.of(start, model.onnx, calibration, trials.scratch)
    if start.build.config.get('dynamic_input'):  # An edited graph has one of these shapes alone.
        return draft
    draft = draft.with_graph(*chain_pools(draft.model))
    return draft.with_graph(*fold_focus(draft.model, draft.layers.graph))


def _tuned(draft: Draft, trials: BuildTrials) -> tuple[Draft, Analysis | None]:
    build = draft.edited.build
    try:
        if build.config.get('dynamic_input'):
            raise EmulationError('it has several input shapes')
        if build.config.get('quantized_dtype', 'w8a8') not in ('w8a8', 'asymmetric_quantized-8'):
            raise EmulationError('its quantized_dtype is not w8a8')
        return (draft, None) if trials.budget.exhausted else tune(draft, trials.exam.task, trials.progress)
    except EmulationError as error:
        trials.notes.append(f'The model could not be emulated, since {error}. So only builds were tried.')
        return draft, None


def _nodes_of_unlike_values(draft: Draft) -> set[str]:
    """Return the nodes that no int8 range serves, as where boxes and scores end in one output."""
    layers = draft.layers
    unlike = unlike_tensors(layers.graph, draft.calibration)
    heads = [name for name in layers.heads if name in unlike]
    if not heads and unlike.keys().isdisjoint(layers.tensors_of(layers.tail)):
        return set()
    return set(layers.tail).union(*map(layers.around, heads))


def _candidates(draft: Draft, analysis: Analysis | None, unlike: set[str], trials: BuildTrials) -> Iterator[Candidate]:
    """Yield the builds that keep the outputs, the cheapest first."""
    allows_fp16, has_unlike_tail = draft.edited.build.allows_fp16, bool(unlike and draft.layers.tail)
    if not (has_unlike_tail and allows_fp16):
        yield draft.candidate()
    if unlike and allows_fp16:
        yield draft.mixed(unlike)
    if analysis is None:
        yield from built_candidates(draft, unlike, trials)
    elif allows_fp16:
        yield from mixed_candidates(draft, analysis, unlike, trials)
