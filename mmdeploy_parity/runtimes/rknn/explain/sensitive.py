"""The few layers that carry most of an int8 build's error."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mmdeploy_parity.errors import log_error
from mmdeploy_parity.explain.causes.general import QuantSensitiveLayer
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.report.text import plural
from mmdeploy_parity.results.explanation import LayerError
from mmdeploy_parity.runtimes.rknn.explain.case import BuildChange
from mmdeploy_parity.runtimes.rknn.explain.experiments import BuildExperiments
from mmdeploy_parity.runtimes.rknn.explain.trace import output_effects, trace_layers, worst_sample
from mmdeploy_parity.runtimes.rknn.int8.analysis import analyse, rounding_errors, spread_over
from mmdeploy_parity.runtimes.rknn.int8.errors import EmulationError
from mmdeploy_parity.runtimes.rknn.int8.layers import Layers
from mmdeploy_parity.runtimes.rknn.toolkit.build import RknnBuild
from mmdeploy_parity.store.spool import Spool

_FEW_LAYERS = 8
# The first experiment takes the layers that carry this share of what the few do.
_MOST = 0.8
# The worst layers stand out on few samples.
_SAMPLES_TO_RANK = 8
_NAMED = 3


def ranked_changes(experiments: BuildExperiments, layers: Layers, base: Sequence[BuildChange]) -> list[BuildChange]:
    """Return changes from the emulation's ranking of the body, if it can run the graph."""
    build = experiments.build(base)
    samples = _calibration(experiments, build)
    try:
        with experiments.progress.step('Ranking the tensors by their int8 error'):
            ranking = analyse(layers, samples, experiments.case.task, experiments.progress).ranking
    except EmulationError as error:
        log_error(error)
        return []
    errors = ranking.tensors
    for key, error_of_weights in ranking.weights.items():
        last = layers.tensors_of(layers.layer(key))[-1]
        errors[last] = errors.get(last, 0) + error_of_weights
    in_fp16 = set(build.fp16_tensors)
    in_int8 = {
        name: size for name, size in errors.items() if not set(layers.tensors_of(layers.around(name))) <= in_fp16
    }
    return list(_changes(experiments, layers, in_int8))


def _calibration(experiments: BuildExperiments, build: RknnBuild) -> Sequence[Arrays]:
    rows = spread_over(build.calibration, _SAMPLES_TO_RANK)
    return Spool(experiments.seen_calibration(build.model_copy(update={'calibration': rows})))


def emulated_layer_errors(
    experiments: BuildExperiments, base: Sequence[BuildChange], faulty: Collection[str]
) -> list[LayerError]:
    """Return the report's error by layer, or nothing if the emulation cannot run. A trace would take minutes."""
    build, graph, names = experiments.build(base), experiments.graph, experiments.names
    if build.precision != 'int8' or build.is_hybrid:
        return []
    try:
        errors = rounding_errors(Layers(graph), _calibration(experiments, build), worst_sample(experiments, base))
    except EmulationError:
        return []
    experiments.note('The error by layer is that of an emulation of int8, not of the simulator.')
    rows = []
    for name in graph.producer:
        if name in errors or name in faulty:
            accumulated, own = errors.get(name, (None, None))
            place: dict[str, Any] = dict(module=names.module(name), node=names.node(name))
            rows.append(LayerError(**place, accumulated=accumulated, own=own, departs=name in faulty))
    return rows


def traced_changes(experiments: BuildExperiments, layers: Layers, base: Sequence[BuildChange]) -> list[BuildChange]:
    """Return changes from a trace in the simulator, which takes a build and serves any graph."""
    effects = output_effects(experiments.graph, trace_layers(experiments, base))
    return list(_changes(experiments, layers, {name: min(effect, 1e6) ** 2 for name, effect in effects.items()}))


def _changes(experiments: BuildExperiments, layers: Layers, errors: Mapping[str, float]) -> Iterator[BuildChange]:
    """Yield a change for the worst layers, and one for as many as are still a few. ``errors`` are squared."""
    few = sorted(errors, key=lambda name: -errors[name])[: min(_FEW_LAYERS, max(2, len(errors) // 3))]
    sums = np.cumsum([errors[name] for name in few])
    if not sums.any():
        return
    order, place = [*layers.graph.inputs, *layers.graph.producer], experiments.names.place
    for count in dict.fromkeys([int(np.searchsorted(sums, _MOST * sums[-1])) + 1, len(few)]):
        chosen, share = few[:count], sums[count - 1] / sum(errors.values())
        first = min((name for name in chosen if errors[name] >= errors[few[0]] / 9), key=order.index)
        places = ', '.join(map(place, chosen[:_NAMED])) + (f' and {count - _NAMED} more' if count > _NAMED else '')
        evidence = f'Of the squared error that single layers cause in the outputs, {share:.0%} comes from {places}.'
        kept = layers.tensors_of(set().union(*map(layers.around, chosen)))
        method = f'Kept {plural(len(kept), "tensor")} in fp16, and the rest in int8.'
        key = layers.graph.producer.get(first)
        start = layers.tensors_of(layers.layer(key))[:1] if key else []
        where = ' to '.join(map(place, dict.fromkeys([*start, first])))
        yield BuildChange(QuantSensitiveLayer(), where, evidence, method, fp16_tensors=kept, tensor=first)
