"""Prove that a file gives no result for some images only because its input has one shape."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import cv2

from mmdeploy_parity.errors import RunnerError
from mmdeploy_parity.explain.case import DetectorCase, Outputs
from mmdeploy_parity.models.engine import Engine
from mmdeploy_parity.models.onnx import OnnxEngine
from mmdeploy_parity.samples.images import ImageSample, write_image

_MAX_RESIZED = 8


@dataclass(frozen=True)
class Refusal:
    """The samples that a file refuses, and what both models find in copies of them that it takes.

    Attributes:
        shape: The height and width that the file takes.
    """

    shape: tuple[int, int]
    samples: list[ImageSample]
    copies: list[ImageSample]
    reference: Outputs
    converted: Outputs


def find_refusal(case: DetectorCase, samples: Sequence[ImageSample], converted: Outputs) -> Refusal | None:
    """Return the samples whose input has another shape than the file's, if that is why it fails on them."""
    shape = _fixed_shape(case)
    if shape is None:
        return None
    empty = [sample for sample in samples if not len(converted[sample.name])]
    refused = [sample for sample in empty if case.detector.feed(sample).shape[2:] != shape and _fails(case, sample)]
    if not refused:
        return None
    copies = _resized_to_fit(case, refused[:_MAX_RESIZED], shape)
    if not copies or any(_fails(case, copy) for copy in copies):
        return None
    reference = case.run_reference(copies, case.accepted_imitations)
    return Refusal(shape, refused, copies, reference, case.run_deployed(copies, case.run_converted))


def declared_shape(engine: Engine | None) -> tuple[int, int] | None:
    """Return the height and the width of an ONNX file's input, if it fixes them."""
    shape = engine.inputs[0].shape if isinstance(engine, OnnxEngine) else []
    return (shape[2], shape[3]) if len(shape) == 4 and all(isinstance(edge, int) for edge in shape[2:]) else None


def _fixed_shape(case: DetectorCase) -> tuple[int, int] | None:
    if isinstance(case.engine, OnnxEngine):
        return declared_shape(case.engine)
    if case.engine is None or case.export_image is None or case.export.deployment.has_dynamic_shape:
        return None
    height, width = case.detector.feed(case.export_image).shape[2:]
    return height, width


def _fails(case: DetectorCase, sample: ImageSample) -> bool:
    try:
        case.run_converted([case.detector.feed(sample)])
    except RunnerError:
        return True
    return False


def _resized_to_fit(case: DetectorCase, samples: Sequence[ImageSample], shape: tuple[int, int]) -> list[ImageSample]:
    """Stretch the samples to the export image's size or, where that is unknown, to the input's."""
    height, width = case.export_image.read().shape[:2] if case.export_image else shape
    copies = []
    for number, sample in enumerate(samples):
        path = write_image(case.scratch / f'fitted_{number}.png', cv2.resize(sample.read(), (width, height))).path
        copies.append(ImageSample(path, f'{sample.name} (resized to {width}x{height})'))
    return [copy for copy in copies if case.detector.feed(copy).shape[2:] == shape]
