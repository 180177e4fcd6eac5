"""Try what a user's few images would hide: other sizes, and a batch of two different images."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mmdeploy_parity.compare.detections import judge
from mmdeploy_parity.detections import Detections
from mmdeploy_parity.errors import RunnerError
from mmdeploy_parity.explain.case import DetectorCase, Outputs, contrast_of
from mmdeploy_parity.explain.causes.graph import BatchCrosstalk
from mmdeploy_parity.explain.status import tested_finding
from mmdeploy_parity.results.detections import DetectionSummary
from mmdeploy_parity.results.explanation import Finding, Probe
from mmdeploy_parity.samples.images import ImageSample, write_image
from mmdeploy_parity.samples.names import seeded_subset

# The share of the height and of the width that each crop keeps. Odd shares make odd sizes, which need padding.
_CROPS = {'wide': (0.71, 0.97), 'tall': (0.97, 0.57)}
_SAMPLES_EXAMINED = 16


@dataclass(frozen=True)
class SizeProbe:
    """Both models' results on crops of a sample."""

    probe: Probe
    crops: list[ImageSample]
    reference: Outputs
    converted: Outputs


def _busiest(case: DetectorCase, samples: Sequence[ImageSample], outputs: Outputs) -> ImageSample:
    """Return the sample with the most detections, which makes the strongest probe."""
    return max(samples, key=lambda sample: int((outputs[sample.name].scores >= case.criteria.score_threshold).sum()))


def have_one_shape(case: DetectorCase, samples: Sequence[ImageSample]) -> bool:
    """Whether the export image and a seeded part of the samples all give the model inputs of the same shape."""
    examined = [*filter(None, [case.export_image]), *seeded_subset(samples, 2 * _SAMPLES_EXAMINED)]
    shape = case.detector.feed(examined[0]).shape
    return all(case.detector.feed(sample).shape == shape for sample in examined[1:])


def probe_sizes(case: DetectorCase, samples: Sequence[ImageSample], reference: Outputs) -> SizeProbe:
    """Compare on other sizes and aspect ratios."""
    sample = _busiest(case, samples, reference)
    pixels = sample.read()
    crops = []
    for name, shares in _CROPS.items():
        height, width = (max(1, round(side * share)) for side, share in zip(pixels.shape, shares))
        path = write_image(case.scratch / f'{name}.png', pixels[:height, :width]).path
        crops.append(ImageSample(path, f'{sample.name} (cropped to {width}x{height})'))
    ours = case.run_reference(crops, case.accepted_imitations)
    theirs, errors = {}, []
    for crop in crops:
        try:
            theirs[crop.name] = case.detector.run(crop, case.run_converted)
        except RunnerError as error:
            theirs[crop.name] = Detections()
            errors.append(str(error))
    summary = case.gap(ours, theirs)
    probe = _probe(case, f'other sizes of {sample.name}', summary, errors[0] if errors else None)
    return SizeProbe(probe, crops, ours, theirs)


def probe_batch(
    case: DetectorCase, samples: Sequence[ImageSample], converted: Outputs
) -> tuple[Probe, Finding | None, bool]:
    """Compare images in a batch with each alone. Return the probe, any finding, and whether a batch crashed."""
    batches = _batches(case, samples, converted)

    def run_alone(row: _Row) -> Detections:
        return case.decode(row.sample, case.run_converted([row.tensor]))

    rows = [row for batch in batches for row in batch]
    alone = {row.name: converted[row.name] if row.name in converted else run_alone(row) for row in rows}
    together, error = dict.fromkeys(alone, Detections()), None
    try:
        for batch in batches:
            outputs = case.run_converted([np.concatenate([row.tensor for row in batch])])
            together.update({row.name: case.decode(row.sample, _row(outputs, n)) for n, row in enumerate(batch)})
    except RunnerError as caught:
        error = str(caught)
    summary = case.gap(alone, together)
    probe = _probe(case, 'a batch of two', summary, error)
    if probe.verdict != 'fail':
        return probe, None, False
    pairs = '; '.join(' with '.join(row.name for row in batch) for batch in batches)
    method = f'Ran in batches, and then each alone: {pairs}.'
    again = {row.name: run_alone(row) for row in rows}
    contrast = contrast_of(method, summary, case.gap(alone, again))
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


def _batches(case: DetectorCase, samples: Sequence[ImageSample], outputs: Outputs) -> list[list[_Row]]:
    """Pair the busiest image and one with a large object, which a pyramid finds on other levels."""

    def largest_object(sample: ImageSample) -> float:
        boxes = outputs[sample.name].boxes[outputs[sample.name].scores >= case.criteria.score_threshold]
        return float(np.prod(boxes[:, 2:] - boxes[:, :2], axis=1).max(initial=0))

    def row_of(sample: ImageSample) -> _Row:
        return _Row(sample.name, sample, case.detector.feed(sample))

    first = row_of(_busiest(case, samples, outputs))
    others = sorted((sample for sample in samples if sample != first.sample), key=largest_object, reverse=True)
    for other in map(row_of, others[: min(_SAMPLES_EXAMINED, 1 + len(others) // 3)]):
        if other.tensor.shape == first.tensor.shape and not np.array_equal(other.tensor, first.tensor):
            return [[other, first]]
    rows = [*map(row_of, others[:1]), first]
    # A plain mirror image has the same statistics, which would hide a layer that pools them over the batch.
    return [[_Row(f'{row.name} (mirrored, faded)', row.sample, 0.7 * row.tensor[..., ::-1]), row] for row in rows]


def _probe(case: DetectorCase, name: str, summary: DetectionSummary, error: str | None) -> Probe:
    verdict, reason = judge(summary, case.criteria)
    return Probe(name=name, verdict='fail' if error else verdict, reason=error or reason, summary=summary)


def _row(outputs: Sequence[np.ndarray], index: int) -> list[np.ndarray]:
    return [output[index : index + 1] for output in outputs]
