"""Pair two sets of detections one to one, whatever their order."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.sparse import csr_matrix
from scipy.sparse.csgraph import connected_components, min_weight_full_bipartite_matching

from mmdeploy_parity.compare.boxes import SAME_PLACE_PX, box_iou, boxes_agree, corner_shift
from mmdeploy_parity.compare.nearby import BoxIndex, overlap_reach, row_blocks
from mmdeploy_parity.detections import Detections
from mmdeploy_parity.errors import InputError
from mmdeploy_parity.settings import Tolerance

MIN_PAIR_IOU = 0.5
SCORE_WEIGHT = 0.3
UNPAIRED = -1
# Boxes that all lie in one place must still be measured each against each.
MAX_BOXES = 20_000

# Past this, each box keeps only its best candidates: 200 of them at `MAX_BOXES`.
_MAX_PAIRS = 4_000_000
_COST_STEPS = 1e6
# Groups of boxes that compete for no partner are assigned apart, in batches of about this many boxes.
_BOXES_AT_ONCE = 256


def require_pairable(detections: Detections) -> None:
    if len(detections) > MAX_BOXES:
        raise InputError(f'An image has more than {MAX_BOXES:,} detections. Lower max_per_img and keep_top_k.')


def canonical(detections: Detections) -> Detections:
    """Drop non-finite rows and sort the rest, so that a model's output order cannot break a tie."""
    finite = np.isfinite(detections.scores) & np.isfinite(detections.boxes).all(axis=1)
    if detections.keypoints is not None:
        finite &= np.isfinite(detections.keypoints).all(axis=(1, 2))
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
    pairs = _overlapping_pairs(reference, converted)
    if pairs is None:
        return partners
    our_scores, their_scores = reference.scores[pairs.rows], converted.scores[pairs.columns]
    same_label = reference.labels[pairs.rows] == converted.labels[pairs.columns]
    strong = np.minimum(our_scores, their_scores) >= threshold - tolerance.max_score_delta
    judged = np.maximum(our_scores, their_scores) >= threshold
    in_place = boxes_agree(pairs.iou, pairs.shift, tolerance)
    taken = np.zeros(len(converted), bool)
    for wanted in (strong & same_label, strong & judged, in_place & judged & same_label, ~judged & same_label):
        allowed = wanted & (partners[pairs.rows] == UNPAIRED) & ~taken[pairs.columns]
        if allowed.any():
            rows, columns = _assign(pairs.rows[allowed], pairs.columns[allowed], pairs.gain[allowed])
            partners[rows], taken[columns] = columns, True
    return partners


class _Pairs(NamedTuple):
    """The pairs that overlap enough to be partners, as parallel arrays."""

    rows: np.ndarray
    columns: np.ndarray
    iou: np.ndarray
    shift: np.ndarray
    gain: np.ndarray


def _overlapping_pairs(reference: Detections, converted: Detections) -> _Pairs | None:
    has_boxes = reference.boxes.any()
    most = _MAX_PAIRS // len(reference)
    blocks = []
    for rows, columns, iou in _overlaps(reference, converted):
        shift = corner_shift(reference.boxes[rows], converted.boxes[columns])
        overlap = np.where(iou > MIN_PAIR_IOU, iou, MIN_PAIR_IOU * ((shift <= SAME_PLACE_PX) & has_boxes))
        gain = overlap - SCORE_WEIGHT * np.abs(reference.scores[rows] - converted.scores[columns])
        kept = overlap >= MIN_PAIR_IOU
        if kept.sum(axis=1).max() > most:
            same_label = reference.labels[rows] == converted.labels[columns]
            kept &= _best_in_row(np.where(kept, gain + same_label, 0), np.abs(rows - columns), most)
        blocks.append([table[kept] for table in np.broadcast_arrays(rows, columns, iou, shift, gain)])
    return _Pairs(*map(np.concatenate, zip(*blocks))) if blocks else None


def _overlaps(reference: Detections, converted: Detections) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield runs of reference boxes with their candidates, as `BoxIndex.candidates` does, and the IoU with each."""
    ours, theirs = reference.masks, converted.masks
    # SOLO and its kin predict masks alone, and fill their boxes with zeros.
    if ours and theirs and not reference.boxes.any():
        for rows in row_blocks(len(ours), len(theirs)):
            iou = np.array([[ours[row].iou(mask) for mask in theirs] for row in rows])
            yield rows[:, None], np.arange(len(theirs))[None], iou
        return
    reach = overlap_reach(reference.boxes, MIN_PAIR_IOU)
    for rows, columns in BoxIndex(converted.boxes).candidates(reference.boxes, reach):
        yield rows, columns, box_iou(reference.boxes[rows], converted.boxes[columns])


def _best_in_row(merit: np.ndarray, ranks_apart: np.ndarray, count: int) -> np.ndarray:
    """Mark each row's best columns. Among equals the nearest in rank wins, or all rows would want the same few."""
    merit = merit - 1e-12 * ranks_apart
    return merit >= np.partition(merit, -count, axis=1)[:, -count, None]


def _batches(rows: np.ndarray, columns: np.ndarray) -> list[np.ndarray]:
    """Split pairs into batches that share no row and no column. Return the positions of each batch's pairs."""
    height = rows.max() + 1
    nodes = height + columns.max() + 1
    if nodes <= _BOXES_AT_ONCE:
        return [np.arange(len(rows))]
    graph = csr_matrix((np.ones(len(rows), bool), (rows, height + columns)), shape=(nodes, nodes))
    components = connected_components(graph, directed=False)[1]
    sizes = np.bincount(components)
    batches = (np.cumsum(sizes * (sizes > 1)) // _BOXES_AT_ONCE)[components[rows]]
    order = np.argsort(batches, kind='stable')
    return np.split(order, np.flatnonzero(np.diff(batches[order])) + 1)


def _assign(rows: np.ndarray, columns: np.ndarray, gain: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the pairs, among those given, whose gains have the greatest sum with no row or column taken twice."""
    chosen = [_solve(rows[batch], columns[batch], gain[batch]) for batch in _batches(rows, columns)]
    rows, columns = map(np.concatenate, zip(*chosen))
    return rows, columns


def _solve(rows: np.ndarray, columns: np.ndarray, gain: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    row_ids, rows = np.unique(rows, return_inverse=True)
    column_ids, columns = np.unique(columns, return_inverse=True)
    height, width = len(row_ids), len(column_ids)
    if height * width <= _MAX_PAIRS:
        matrix = np.zeros((height, width))
        matrix[rows, columns] = gain
        rows, columns = linear_sum_assignment(matrix, maximize=True)
        real = matrix[rows, columns] != 0
    else:
        # Every row must be matched, so each gets a spare column that gains nothing. Whole costs keep the solver quick.
        costs = np.rint(np.concatenate([2 - gain, np.full(height, 2)]) * _COST_STEPS)
        places = np.concatenate([rows, np.arange(height)]), np.concatenate([columns, width + np.arange(height)])
        rows, columns = min_weight_full_bipartite_matching(csr_matrix((costs, places)))
        real = columns < width
    return row_ids[rows[real]], column_ids[columns[real]]
