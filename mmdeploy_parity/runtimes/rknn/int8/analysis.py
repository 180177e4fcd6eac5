"""The way into the emulation. It needs PyTorch, which is imported only here and only when it is called."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING, TypeVar

from mmdeploy_parity.compare.tensors import relative_l2
from mmdeploy_parity.explain.progress import Progress
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.runtimes.rknn.int8.errors import EmulationError, as_emulation_error
from mmdeploy_parity.runtimes.rknn.int8.layers import Layers
from mmdeploy_parity.runtimes.rknn.toolkit.build import Range

if TYPE_CHECKING:
    from mmdeploy_parity.runtimes.rknn.int8.emulation import Emulation
    from mmdeploy_parity.runtimes.rknn.int8.extremes import Extremes
    from mmdeploy_parity.runtimes.rknn.int8.ranking import Ranking

T = TypeVar('T')

# Further calibration samples change the ranking little, and each costs a backward pass.
MAX_SAMPLES = 32

# Takes the toolkit's ranges and a detector's maps of score logits, and returns ranges to choose among for any tensors.
Offer = Callable[[Mapping[str, Range], Sequence[str]], Mapping[str, Sequence[Range]]]


@dataclass(frozen=True)
class Analysis:
    """What int8 does to a graph on its calibration data.

    Attributes:
        defaults: The ranges that the toolkit would choose.
        scores: The heads that hold a detector's score logits.
    """

    layers: Layers
    emulation: Emulation
    extremes: dict[str, Extremes]
    defaults: dict[str, Range]
    ranking: Ranking
    scores: list[str]


def spread_over(rows: Sequence[T], count: int) -> Sequence[T]:
    """Return at most ``count`` rows, from all parts of a list that may be sorted by class."""
    return rows if len(rows) <= count else [rows[number * len(rows) // count] for number in range(count)]


def analyse(
    layers: Layers, samples: Sequence[Arrays], task: str, progress: Progress, offer: Offer | None = None
) -> Analysis:
    """Rank a graph's tensors, or raise `EmulationError`.

    Args:
        samples: The calibration data, as the graph sees it.
        task: The kind of the comparator that judges the model.
    """
    emulation = _emulate(layers, samples[0])
    from mmdeploy_parity.runtimes.rknn.int8.extremes import measure_extremes, toolkit_ranges
    from mmdeploy_parity.runtimes.rknn.int8.objective import holds_scores
    from mmdeploy_parity.runtimes.rknn.int8.ranking import rank

    with as_emulation_error():
        extremes = measure_extremes(emulation, progress.timed(samples))
        defaults = toolkit_ranges(layers, extremes)
        offers: dict[str, Sequence[Range]] = {name: [span] for name, span in defaults.items()}
        values = emulation.run(samples[0])
        scores = [name for name in layers.heads if holds_scores(values[name], task)]
        offers.update(offer(defaults, scores) if offer else {})
        return Analysis(layers, emulation, extremes, defaults, rank(emulation, samples, task, offers, progress), scores)


def rounding_errors(layers: Layers, samples: Sequence[Arrays], shown: Arrays) -> dict[str, tuple[float, float]]:
    """Return each rounded tensor's relative L2 error on the sample ``shown``: from the input on, and by itself."""
    emulation = _emulate(layers, samples[0])
    from mmdeploy_parity.runtimes.rknn.int8.emulation import rounded
    from mmdeploy_parity.runtimes.rknn.int8.extremes import flat_beyond, measure_extremes, toolkit_ranges

    with as_emulation_error():
        ranges = toolkit_ranges(layers, measure_extremes(emulation, samples))
        exact, in_int8 = emulation.run(shown), emulation.run(shown, ranges, emulation.int8_weights)
    errors = {}
    for name, span in ranges.items():
        # What the toolkit cuts off where the next operator is flat is no error.
        expected = exact[name].clamp(*flat_beyond(layers, name))
        accumulated, own = (
            relative_l2(expected.numpy(), found.numpy()) for found in (in_int8[name], rounded(expected, span))
        )
        if math.isfinite(accumulated + own):
            errors[name] = accumulated, own
    return errors


def _emulate(layers: Layers, sample: Arrays) -> Emulation:
    if find_spec('torch') is None:
        raise EmulationError('this interpreter lacks PyTorch')
    from mmdeploy_parity.runtimes.rknn.int8.emulation import Emulation

    return Emulation(layers, sample)
