"""Hold a detector's ``infer.py`` against the detections of the ONNX model that was checked."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from mmdeploy_parity.check.interfaces import Evidence
from mmdeploy_parity.compare.comparator import Criteria
from mmdeploy_parity.compare.detections import summarise
from mmdeploy_parity.compare.matching import compare_image
from mmdeploy_parity.detections import Detections, Mask
from mmdeploy_parity.models.onnx import OnnxEngine
from mmdeploy_parity.programs.handout.script import Script
from mmdeploy_parity.programs.handout.writer import IMAGES_CHECKED, Call, WithheldError
from mmdeploy_parity.programs.reading import clipped
from mmdeploy_parity.report.text import plural
from mmdeploy_parity.samples.names import seeded_subset
from mmdeploy_parity.settings import Tolerance

# OpenCV and PyTorch place a mask's edge a fraction of a pixel apart.
_MASK_IOU = 0.9
# Scores a little below the threshold are asked for too, so that a box on it has its partner.
_MARGIN = 0.01


def onnx_predictions(script: Script, evidence: Evidence, samples: list) -> dict:
    """Return what the ONNX file that the script is checked with gives in the task's own pipeline."""
    known = evidence.source if script.interface.is_rknn else evidence.converted
    if known:
        return {sample.name: known.predictions[sample.name] for sample in samples}
    engine = OnnxEngine(script.onnx_file, evidence.task.output_names)
    return {sample.name: evidence.task.predict(sample, engine) for sample in samples}


def check_detections(script: Script, evidence: Evidence[Detections], other: str, call: Call) -> str:
    """Return the sentence on a script that agrees with ``other``, which names what made the task's predictions."""
    threshold = evidence.comparator.criteria.score_threshold
    busy = [sample for sample in evidence.samples if (evidence.reference[sample.name].scores >= threshold).any()]
    samples = seeded_subset(busy, IMAGES_CHECKED)
    expected = onnx_predictions(script, evidence, samples)
    criteria = Criteria(Tolerance(min_mask_iou=_MASK_IOU), threshold, evidence.comparator.criteria.rules)
    comparisons = []
    for sample in samples:
        image, found = sample.read(), _as_detections(call(sample, [], [threshold - _MARGIN]))
        comparisons.append(compare_image(clipped(expected[sample.name], image), clipped(found, image), criteria))
    gap = summarise(comparisons, criteria)
    if gap.disagreeing or gap.non_finite_samples:
        raise WithheldError(f'it does not give the boxes of {other}, so it lacks a step of this pipeline.')
    if not gap.matched:
        raise WithheldError('it cannot be checked on images without detections.')
    basis = f'{plural(gap.matched, "detection")} in {plural(len(samples), "image")}'
    return f'Checked as an application: it agrees with {other} on {basis}.'


def _as_detections(result: Mapping[str, np.ndarray]) -> Detections:
    boxes, labels = result['boxes'].astype(np.float32), result['labels'].astype(np.int64)
    found = Detections(boxes, result['scores'], labels, keypoints=result.get('keypoints'))
    return replace(found, masks=tuple(map(Mask.from_bitmap, result['masks']))) if 'masks' in result else found
