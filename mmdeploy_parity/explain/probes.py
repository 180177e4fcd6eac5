"""Try what a user's few images would hide: other sizes, and a batch of two different images."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mmdeploy_parity.compare.verdict import judge
from mmdeploy_parity.detections import Detections
from mmdeploy_parity.errors import RunnerError
from mmdeploy_parity.explain.case import Case, Outputs
from mmdeploy_parity.explain.causes.graph import BatchCrosstalk
from mmdeploy_parity.results.detections import DetectionSummary
from mmdeploy_parity.results.explanation import Experiment, Finding, Probe
from mmdeploy_parity.samples.images import ImageSample, write_image

# The share of the height and of the width that each crop keeps. Odd shares make odd sizes, which need padding.
_CROPS = {'wide': (0.71, 0.97), 'tall': (0.97, 0.57)}
_SAMPLES_EXAMINED = 16


@dataclass(frozen=True)
class SizeProbe:
    """Both models' results on crops of a sample."""

    probe: Probe
    reference: Outputs
    converted: Outputs


def busiest(case: Case, outputs: Outputs) -> ImageSample:
    """Return the sample with the most detections, which makes the strongest probe."""
    return max(outputs, key=lambda sample: int((outputs[sample].scores >= case.criteria.score_threshold).sum()))


def probe_sizes(case: Case, reference: Outputs) -> SizeProbe | None:
    """Compare on other sizes and aspect ratios, unless the samples already give inputs of several shapes."""
    known = [*filter(None, [case.export_image]), *list(reference)[:: max(1, len(reference) // _SAMPLES_EXAMINED)]]
    shape = case.detector.feed(known[0]).shape
    if any(case.detector.feed(sample).shape != shape for sample in known[1:]):
        return None
    sample = busiest(case, reference)
    pixels = sample.read()
    crops = []
    for name, shares in _CROPS.items():
        height, width = (max(1, round(side * share)) for side, share in zip(pixels.shape, shares))
        path = write_image(case.scratch / f'{name}.png', pixels[:height, :width]).path
        crops.append(ImageSample(path, f'{sample.name} (cropped to {width}x{height})'))
    ours = {crop: case.reference.run(crop, case.accepted_imitations) for crop in crops}
    theirs, errors = {}, []
    for crop in crops:
        try:
            theirs[crop] = case.detector.run(crop, case.engine)
        except RunnerError as error:
            theirs[crop] = Detections()
            errors.append(str(error))
    summary = case.gap(ours, theirs)
    probe = _probe(case, f'other sizes of {sample.name}', summary, errors[0] if errors else None)
    return SizeProbe(probe, ours, theirs)


def probe_batch(case: Case, converted: Outputs) -> tuple[Probe, Finding | None]:
    """Run an image and its mirror image together, and compare each with what it gets alone."""
    sample = busiest(case, converted)
    image = case.detector.feed(sample)
    mirrored = np.ascontiguousarray(image[..., ::-1])
    # The two share one sample's metadata, so they need keys of their own.
    rows = [ImageSample(sample.path, 'mirrored'), sample]
    alone = {rows[0]: case.decode(sample, case.engine([mirrored])), sample: converted[sample]}
    error = None
    try:
        outputs = case.engine([np.concatenate([mirrored, image])])
        together = {row: case.decode(sample, _row(outputs, index)) for index, row in enumerate(rows)}
    except RunnerError as caught:
        together, error = dict.fromkeys(rows, Detections()), str(caught)
    summary = case.gap(alone, together)
    probe = _probe(case, 'a batch of two', summary, error)
    if probe.verdict != 'fail':
        return probe, None
    method = f'{sample.name} and its mirror image were run as one batch, then each alone.'
    again = {rows[0]: case.decode(sample, case.engine([mirrored])), sample: case.decode(sample, case.engine([image]))}
    experiment = Experiment(method=method, gap_with=summary, gap_without=case.gap(alone, again))
    # A model that differs from itself on the same input is random, whatever the batch.
    repeatable = not case.gap(alone, again).disagreeing
    return probe, BatchCrosstalk().finding('proven' if repeatable else 'suspected', 'batch axis', experiment=experiment)


def _probe(case: Case, name: str, summary: DetectionSummary, error: str | None) -> Probe:
    verdict, reason = judge(summary, case.criteria)
    return Probe(name=name, verdict='fail' if error else verdict, reason=error or reason, summary=summary)


def _row(outputs: Sequence[np.ndarray], index: int) -> list[np.ndarray]:
    return [output[index : index + 1] for output in outputs]
