"""Prove that a file is right only at the size at which it was traced.

That it agrees on a resized image is no proof: any fault that shows on only some images can do that by chance. So
either the departing layer must stop departing at that size, or exporting again must reproduce the fault and cure it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2

from mmdeploy_parity.detections import Detections
from mmdeploy_parity.errors import RunnerError
from mmdeploy_parity.explain.case import DetectorCase, contrast_of, differs
from mmdeploy_parity.explain.detector_ladder import DetectorLadder
from mmdeploy_parity.explain.file_faults import trace
from mmdeploy_parity.explain.status import Contrast
from mmdeploy_parity.explain.trace.layers import Layer
from mmdeploy_parity.models.engine import Engine
from mmdeploy_parity.samples.images import ImageSample, write_image

_MAX_SIZES_TRIED = 8
_MAX_SAMPLES_READ = 32


def prove_size_dependence(
    case: DetectorCase,
    ladder: DetectorLadder,
    onnx_file: Path,
    departures: Sequence[Layer],
    others: Sequence[ImageSample],
) -> Contrast | None:
    """Return the experiment that proves it, if any. ``others`` suggest sizes when the traced one is unknown."""
    expected = ladder.rewritten_outputs
    sample = next(
        one for one in ladder.samples if not case.compare(expected[one.name], ladder.converted[one.name]).agrees
    )
    resized = list(_resized(case, sample, [case.export_image] if case.export_image else others[:_MAX_SAMPLES_READ]))
    has_layer = any(not layer.stretch.selects for layer in departures)
    wanted = ladder.run_rewritten(resized) if resized else {}
    for image in resized:
        gap = case.gap(wanted, {image.name: _run(case, image, case.run_converted)}, [image])
        if differs(gap) or not gap.matched:
            continue
        if has_layer:
            confirmed = not trace(case, ladder, onnx_file, [image]).departures()
        else:
            confirmed = _follows_the_trace(case, ladder, sample, image)
        if confirmed:
            own, other = (list(case.detector.feed(one).shape) for one in (sample, image))
            method = f'{sample.name} was run at the input shape {own}, then at {other}.'
            return contrast_of(method, case.gap(expected, ladder.converted, [sample]), gap)
        if not has_layer:
            break  # Each try costs an export.
    return None


def _resized(case: DetectorCase, sample: ImageSample, models: Sequence[ImageSample]) -> Iterator[ImageSample]:
    """Yield the sample at the size of each of ``models`` that gives the network a new input shape."""
    shapes, pixels = {case.detector.feed(sample).shape}, sample.read()
    for model in models:
        shape = case.detector.feed(model).shape
        if shape not in shapes and len(shapes) <= _MAX_SIZES_TRIED:
            shapes.add(shape)
            yield write_image(case.scratch / f'size_{len(shapes)}.png', cv2.resize(pixels, model.read().shape[1::-1]))


def _follows_the_trace(case: DetectorCase, ladder: DetectorLadder, sample: ImageSample, resized: ImageSample) -> bool:
    """Whether an export traced at the sample's size is right on it, and one traced at the other is the file."""

    def traced_with(image: ImageSample) -> Detections:
        return _run(case, sample, ladder.traced_with(image, case.scratch))

    with case.progress.step('Exporting at two sizes'):
        return (
            case.compare(ladder.rewritten_outputs[sample.name], traced_with(sample)).agrees
            and case.compare(ladder.converted[sample.name], traced_with(resized)).agrees
        )


def _run(case: DetectorCase, sample: ImageSample, engine: Engine) -> Detections:
    try:
        return case.detector.run(sample, engine)
    except RunnerError:
        return Detections()
