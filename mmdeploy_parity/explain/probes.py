"""Try what a user's few images would hide: other sizes, and a batch of two different images. It serves every task."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mmdeploy_parity.compare.comparator import Comparator
from mmdeploy_parity.errors import MalformedOutputError, RunnerError
from mmdeploy_parity.explain.causes.graph import BatchCrosstalk
from mmdeploy_parity.explain.status import Contrast, tested_finding
from mmdeploy_parity.models.engine import Arrays, Engine
from mmdeploy_parity.results.explanation import Finding, Probe
from mmdeploy_parity.samples.images import ImageSample, write_image
from mmdeploy_parity.samples.names import seeded_subset

Predictions = Mapping[str, Any]
Rating = Callable[[ImageSample], float]

# The share of the height and of the width that each crop keeps. Odd shares make odd sizes, which need padding.
_CROPS = {'wide': (0.71, 0.97), 'tall': (0.97, 0.57)}
_SAMPLES_EXAMINED = 16
_ROUNDING = 1e-5


@dataclass(frozen=True)
class ProbeCase:
    """A converted model that takes any tensors, and the way from an image to its prediction.

    Attributes:
        converted: Its predictions for ``samples``.
        exact: Judges the experiment that proves a cause.
        busyness: How strong a probe an image makes.
        contrast: How well an image goes with the busiest in a batch.
        picks_peaks: Whether rounding in the raw outputs can move a result far.
    """

    samples: Sequence[ImageSample]
    converted: Predictions
    feed: Callable[[ImageSample], Arrays]
    engine: Engine
    decode: Callable[[ImageSample, Arrays], Any]
    comparator: Comparator
    exact: Comparator
    accept: Collection[str]
    busyness: Rating
    contrast: Rating
    picks_peaks: bool = False

    @property
    def busiest(self) -> ImageSample:
        return max(self.samples, key=self.busyness)

    def read(self, sample: ImageSample, outputs: Arrays) -> Any:
        try:
            return self.decode(sample, outputs)
        except MalformedOutputError:
            return self.comparator.nothing()

    def judge(self, name: str, ours: Predictions, theirs: Predictions, error: str | None) -> Probe:
        """Judge a few images, which are taken at their word where only their number leaves a pass open."""
        summary = self.comparator.summarise(list(ours), ours, theirs)[0]
        judgement = self.comparator.decide(summary)
        if judgement.lacks_only_samples and (leaning := self.comparator.decide(summary, leans=True)).passes:
            judgement = leaning
        verdict = 'fail' if error else judgement.verdict
        return Probe(name=name, verdict=verdict, reason=error or judgement.reason, summary=summary)


def have_one_shape(
    feed: Callable[[ImageSample], Arrays], samples: Sequence[ImageSample], export_image: ImageSample | None
) -> bool:
    """Whether the export image and a seeded part of the samples all give the model inputs of the same shape."""
    examined = [*filter(None, [export_image]), *seeded_subset(samples, 2 * _SAMPLES_EXAMINED)]
    shape = feed(examined[0])[0].shape
    return all(feed(sample)[0].shape == shape for sample in examined[1:])


def crops_of(sample: ImageSample, scratch: Path) -> list[ImageSample]:
    """Return an image at other sizes and aspect ratios."""
    pixels, crops = sample.read(), []
    for name, shares in _CROPS.items():
        height, width = (max(1, round(side * share)) for side, share in zip(pixels.shape, shares))
        path = write_image(scratch / f'{name}.png', pixels[:height, :width]).path
        crops.append(ImageSample(path, f'{sample.name} (cropped to {width}x{height})'))
    return crops


def run_each(case: ProbeCase, samples: Sequence[ImageSample]) -> tuple[Predictions, str | None]:
    """Return the converted model's predictions, and the first error among them."""
    predictions, errors = {}, []
    for sample in samples:
        try:
            predictions[sample.name] = case.decode(sample, case.engine(case.feed(sample)))
        except RunnerError as error:
            predictions[sample.name] = case.comparator.nothing()
            errors.append(str(error))
    return predictions, next(iter(errors), None)


def probe_batch(case: ProbeCase) -> tuple[Probe, Finding | None, bool]:
    """Compare images in a batch with each alone. Return the probe, any finding, and whether a batch crashed."""
    batches = _batches(case)

    def run_alone(row: _Row) -> Any:
        return case.read(row.sample, case.engine([row.tensor]))

    rows = [row for batch in batches for row in batch]
    alone = {row.name: case.converted[row.name] if row.name in case.converted else run_alone(row) for row in rows}
    together, error = dict.fromkeys(alone, case.comparator.nothing()), None
    try:
        for batch in batches:
            together.update(_run_together(case, batch, alone))
    except RunnerError as caught:
        error = str(caught)
    probe = case.judge('a batch of two', alone, together, error)
    if probe.verdict != 'fail':
        return probe, None, False
    pairs = '; '.join(' with '.join(row.name for row in batch) for batch in batches)
    sides = together, {row.name: run_alone(row) for row in rows}
    gaps = (case.exact.judge_experiment(list(alone), alone, side) for side in sides)
    contrast = Contrast(f'Ran in batches, and then each alone: {pairs}.', next(gaps), next(gaps))
    rivals = [] if contrast.without_cause.passes else ['a model that is random, whatever the batch']
    finding = tested_finding(BatchCrosstalk(), 'batch axis', contrast, rivals=rivals, accept=case.accept)
    if error:
        finding.description = BatchCrosstalk.description_of_crash
    return probe, finding, bool(error)


class _Row(NamedTuple):
    """An image in a batch. ``sample`` gives its metadata, and ``name`` differs from that sample's if it was altered."""

    name: str
    sample: ImageSample
    tensor: np.ndarray


def _run_together(case: ProbeCase, batch: Sequence[_Row], alone: Predictions) -> Predictions:
    outputs, predictions = case.engine([np.concatenate([row.tensor for row in batch])]), {}
    for index, row in enumerate(batch):
        own = [output[index : index + 1] for output in outputs]
        is_tie = case.picks_peaks and all(map(_differ_by_rounding, case.engine([row.tensor]), own))
        predictions[row.name] = alone[row.name] if is_tie else case.read(row.sample, own)
    return predictions


def _differ_by_rounding(first: np.ndarray, second: np.ndarray) -> bool:
    return first.shape == second.shape and np.allclose(first, second, 0, _ROUNDING * np.abs(first).max(initial=0))


def _batches(case: ProbeCase) -> list[list[_Row]]:
    """Pair the busiest image with another of its shape."""

    def row_of(sample: ImageSample) -> _Row:
        return _Row(sample.name, sample, case.feed(sample)[0])

    first = row_of(case.busiest)
    others = sorted((sample for sample in case.samples if sample != first.sample), key=case.contrast, reverse=True)
    for other in map(row_of, others[: min(_SAMPLES_EXAMINED, 1 + len(others) // 3)]):
        if other.tensor.shape == first.tensor.shape and not np.array_equal(other.tensor, first.tensor):
            return [[other, first]]
    rows = [*map(row_of, others[:1]), first]
    # A plain mirror image has the same statistics, which would hide a layer that pools them over the batch.
    return [[_Row(f'{row.name} (mirrored, faded)', row.sample, 0.7 * row.tensor[..., ::-1]), row] for row in rows]
