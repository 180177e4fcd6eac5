"""The ways in which mmdeploy's SDK departs from its Python wrapper, and the search among them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np

from mmdeploy_parity.detections import Detections, Mask
from mmdeploy_parity.explain.explanation import Explanation
from mmdeploy_parity.explain.trials import confirm
from mmdeploy_parity.models.deployment import Deployment
from mmdeploy_parity.models.preprocessing import deployed_steps, step_kind
from mmdeploy_parity.programs import wording
from mmdeploy_parity.programs.explain.application import ProgramDiagnosis
from mmdeploy_parity.programs.explain.case import Predictions, ProgramCase
from mmdeploy_parity.programs.explain.faults import ProgramFault
from mmdeploy_parity.programs.feed import AREA_OR_BILINEAR, Feed
from mmdeploy_parity.programs.instances import mask_from_box
from mmdeploy_parity.programs.program import Program
from mmdeploy_parity.results.explanation import Finding
from mmdeploy_parity.samples.images import ImageSample

_FIRST_SAMPLES = 4
_SAMPLES_FOR_A_PARTIAL_PROOF = 32


def sdk_faults(right: Program, deployment: Deployment, *, pastes_masks: bool) -> list[ProgramFault]:
    """Return those that can apply to a deployment."""
    feed, model = right.feed, deployment.model_cfg.model
    faults = [ProgramFault('sdk_clip', '', reading=dict(clip='last pixel', clips_inward=True))]
    if feed.colour and len(set(feed.colour)) > 1:
        evidence = f'It pads with {feed.colour[0]:g} in the place of {wording.numbers(feed.colour)}.'
        faults.append(ProgramFault('sdk_pad_channel', evidence, feed=dict(colour=feed.colour[:1] * 3)))
    if feed.pad_value:
        faults.append(ProgramFault('sdk_pad_value', f'The config has {feed.pad_value:g}.', feed=dict(pad_value=0.0)))
    if (model.get('data_preprocessor') or {}).get('rgb_to_bgr'):
        faults.append(ProgramFault('sdk_channel_order', '', feed=dict(rgb=False)))
    faults += _resize_faults(feed, deployment)
    if size := ((model.get('test_cfg') or {}).get('rpn') or {}).get('min_bbox_size'):
        evidence = f'It drops boxes under {size:g} px.'
        faults.append(ProgramFault('sdk_min_bbox_size', evidence, reading=dict(min_edge=size)))
    if pastes_masks:
        faults.append(ProgramFault('sdk_mask_paste', '', reading=dict(warps_masks=True)))
    return faults


def _resize_faults(feed: Feed, deployment: Deployment) -> Iterator[ProgramFault]:
    if ' ' in feed.interpolation:
        yield ProgramFault('sdk_resize_backend', '', feed=dict(interpolation=feed.interpolation.split()[1]))
    letterbox = next((step for step in deployed_steps(deployment) if step_kind(step) == 'LetterResize'), None)
    if letterbox and feed.interpolation in (AREA_OR_BILINEAR, 'bilinear'):
        fit = 'inside' if letterbox.get('allow_scale_up', True) else 'shrink inside'
        one_step = dict(fit=fit, size=feed.canvas, rounding='float32', interpolation='bilinear', refit='none')
        yield ProgramFault('sdk_letterbox', '', feed=one_step, reading=dict(factor='ratio'))
    elif feed.fit == 'edges':
        yield ProgramFault('sdk_resize_rounding', '', feed=dict(rounding='float32'))


def explain_sdk(
    case: ProgramCase,
    rights: Sequence[Program],
    faults: Sequence[ProgramFault],
    expected: Predictions,
    explanation: Explanation,
) -> ProgramDiagnosis | None:
    """Fill the explanation with the smallest set of faults that closes the gap, and return it if there is one."""
    samples = case.worst(expected, _FIRST_SAMPLES)
    subsets = [subset for size in range(len(faults) + 1) for subset in itertools.combinations(faults, size)]
    diagnoses = [ProgramDiagnosis(right, subset) for subset in subsets for right in rights]

    def propose() -> ProgramDiagnosis | None:
        with case.progress.step("Imitating the SDK's ways"):
            return next((one for one in diagnoses if case.closes(one.imitation, samples)), None)

    def refute(diagnosis: ProgramDiagnosis) -> list[ImageSample]:
        return list(filter(None, [case.counterexample(diagnosis.imitation)]))

    diagnosis = confirm(propose, refute, samples, append=True)
    if diagnosis:
        explanation.findings += case.findings(diagnosis.right, diagnosis.faults, samples)
        explanation.unexplained = any(finding.status == 'suspected' for finding in explanation.findings)
    else:
        explanation.findings += _partial_findings(case, diagnoses, expected)
    return diagnosis


def _partial_findings(case: ProgramCase, diagnoses: Sequence[ProgramDiagnosis], expected: Predictions) -> list[Finding]:
    """While a gap remains, a cause is proven only by the images that it brings into full agreement."""
    worst = case.worst(expected, _SAMPLES_FOR_A_PARTIAL_PROOF)
    differing = [one for one in worst if case.differences(expected[one.name], case.target[one.name])]
    closed = [[sample for sample in differing if case.closes(one.imitation, [sample])] for one in diagnoses]
    diagnosis, agreeing = max(zip(diagnoses, closed), key=lambda pair: len(pair[1]))
    return replace(case, accept=()).findings(diagnosis.right, diagnosis.faults, agreeing) if agreeing else []


@dataclass
class MaskCase(ProgramCase):
    """The case of a model whose third output holds a small mask for each box, which the host pastes into the image."""

    mask_threshold: float = 0.5

    def run(self, program: Program, sample: ImageSample) -> Detections:
        found, place = self.candidates(program, sample)
        if not len(found):
            return found
        dets, _, cells = (output[0] for output in self.outputs(program.feed, sample)[:3])
        small: Any = tuple(cells[dets[:, 4] > 0])
        found = program.reading.read(replace(found, masks=small), place)
        small = found.masks
        if program.reading.warps_masks:
            pasted = [_warped(mask, box, place.image) > self.mask_threshold for mask, box in zip(small, found.boxes)]
        else:
            pasted = [
                mask_from_box(mask, box, place.image, self.mask_threshold)[2] for mask, box in zip(small, found.boxes)
            ]
        return replace(found, masks=tuple(map(Mask.from_bitmap, pasted)))


def _warped(mask: np.ndarray, box: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Paste with OpenCV's affine warp, into the box and a pixel around it."""
    canvas = np.zeros(size[::-1], np.float32)
    first = np.maximum(np.floor(box[:2]) - 1, 0)
    (left, top), (right, bottom) = first.astype(int), np.minimum(np.ceil(box[2:]) + 1, size).astype(int)
    if right > left and bottom > top and (box[2:] > box[:2]).all():
        steps = np.array(mask.shape[::-1], np.float32) / (box[2:] - box[:2])
        matrix = np.column_stack([np.diag(steps), (first + 0.5 - box[:2]) * steps - 0.5])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        canvas[top:bottom, left:right] = cv2.warpAffine(
            mask, matrix, (int(right - left), int(bottom - top)), flags=flags
        )
    return canvas
