"""Pair two sets of detections one to one, whatever their order."""

from __future__ import annotations

import numpy as np
from scipy.optimize import linear_sum_assignment

from mmdeploy_parity.compare.boxes import SAME_PLACE_PX, box_iou, boxes_agree, corner_shift
from mmdeploy_parity.detections import Detections
from mmdeploy_parity.errors import InputError
from mmdeploy_parity.settings import Tolerance

MIN_PAIR_IOU = 0.5
SCORE_WEIGHT = 0.3
UNPAIRED = -1
# Pairing holds matrices of every box against every other.
MAX_BOXES = 20_000


def require_pairable(detections: Detections) -> None:
    if len(detections) > MAX_BOXES:
        raise InputError(f'An image has more than {MAX_BOXES:,} detections. Lower max_per_img and keep_top_k.')


def canonical(detections: Detections) -> Detections:
    """Drop non-finite rows and sort the rest, so that a model's output order cannot break a tie."""
    finite = np.isfinite(detections.scores) & np.isfinite(detections.boxes).all(axis=1)
    order = np.lexsort((*detections.boxes.T, detections.labels, -detections.scores))
    return detections.take(order[finite[order]])


def pair_detections(reference: Detections, converted: Detections, threshold: float, tolerance: Tolerance) -> np.ndarray:
    """Return, for each reference box, the index of its partner or `UNPAIRED`.

    Boxes whose scores reach the threshold, less its tolerance, choose first, so that a weak duplicate never takes
    the place of a real partner. What is left of them pairs across labels, and then with a weak box in the very same
    place: that is one box whose score has changed. Last, the weak boxes pair among themselves.
    """
    require_pairable(reference)
    require_pairable(converted)
    partners = np.full(len(reference), UNPAIRED)
    if not len(reference) or not len(converted):
        return partners
    iou, shift = _iou(reference, converted), corner_shift(reference.boxes[:, None], converted.boxes)
    overlap = np.where(iou > MIN_PAIR_IOU, iou, MIN_PAIR_IOU * ((shift <= SAME_PLACE_PX) & reference.boxes.any()))
    gain = overlap - SCORE_WEIGHT * np.abs(reference.scores[:, None] - converted.scores)
    same_label = reference.labels[:, None] == converted.labels
    slack = tolerance.max_score_delta
    strong = (reference.scores[:, None] >= threshold - slack) & (converted.scores >= threshold - slack)
    judged = (reference.scores[:, None] >= threshold) | (converted.scores >= threshold)
    in_place = boxes_agree(iou, shift, tolerance)

    free = overlap >= MIN_PAIR_IOU
    for wanted in (strong & same_label, strong & judged, in_place & judged & same_label, ~judged & same_label):
        allowed = wanted & free
        if not allowed.any():
            continue
        rows, columns = np.flatnonzero(allowed.any(axis=1)), np.flatnonzero(allowed.any(axis=0))
        block = np.ix_(rows, columns)
        chosen = linear_sum_assignment(np.where(allowed[block], gain[block], 0), maximize=True)
        rows, columns = rows[chosen[0]], columns[chosen[1]]
        real = allowed[rows, columns]
        partners[rows[real]] = columns[real]
        free[rows[real], :] = free[:, columns[real]] = False
    return partners


def _iou(reference: Detections, converted: Detections) -> np.ndarray:
    if reference.masks and converted.masks and not reference.boxes.any():
        # SOLO and its kin predict masks alone, and fill their boxes with zeros.
        return np.array([[ours.iou(theirs) for theirs in converted.masks] for ours in reference.masks])
    return box_iou(reference.boxes[:, None], converted.boxes)
