"""Give every box of one image its outcome."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mmdeploy_parity.compare.boxes import box_iou, boxes_agree, corner_shift
from mmdeploy_parity.compare.comparator import Criteria
from mmdeploy_parity.compare.pairing import UNPAIRED, canonical, pair_detections
from mmdeploy_parity.compare.points import PairedPoints, pair_points
from mmdeploy_parity.compare.ties import Ties
from mmdeploy_parity.detections import Detections
from mmdeploy_parity.results.detections import Box, BoxResult, Outcome
from mmdeploy_parity.settings import Tolerance


class Match(NamedTuple):
    """A pair of boxes or a lone one. The indices point into the `ImageComparison` that holds it."""

    outcome: Outcome
    reference: int | None
    converted: int | None
    iou: float | None = None
    shift_px: float | None = None
    score_delta: float | None = None
    mask_iou: float | None = None
    point_shift_px: float | None = None
    point_score_delta: float | None = None
    point_count: int | None = None

    @property
    def disagrees(self) -> bool:
        return self.outcome not in ('matched', 'borderline')


@dataclass(frozen=True)
class ImageComparison:
    """The outcome of every box that reaches the score threshold on either side.

    Attributes:
        excused: How many of the borderline ones have no equal at any score.
    """

    reference: Detections
    converted: Detections
    matches: list[Match]
    differences_below_threshold: int
    finite: bool
    excused: int = 0

    @property
    def agrees(self) -> bool:
        return self.finite and not any(match.disagrees for match in self.matches)

    @property
    def has_points_on_one_side(self) -> bool:
        is_one_sided = (self.reference.keypoints is None) != (self.converted.keypoints is None)
        return is_one_sided and len(self.reference) > 0 and len(self.converted) > 0

    @property
    def severity(self) -> tuple[bool, int, float]:
        """A key by which the worst image sorts last."""
        pairs = [match for match in self.matches if match.shift_px is not None]
        shifts = [max(pair.shift_px or 0.0, pair.point_shift_px or 0.0) for pair in pairs]
        return not self.finite, sum(match.disagrees for match in self.matches), max(shifts, default=-1)

    def box_results(self) -> list[BoxResult]:
        return [
            BoxResult(
                outcome=match.outcome,
                reference=_box(self.reference, match.reference),
                converted=_box(self.converted, match.converted),
                iou=match.iou,
                shift_px=match.shift_px,
                mask_iou=match.mask_iou,
                point_shift_px=match.point_shift_px,
                point_score_delta=match.point_score_delta,
                points=self._places(match),
            )
            for match in self.matches
        ]

    def _places(self, match: Match) -> list[tuple[float, float, float, float]]:
        if not match.point_count:
            return []
        points = pair_points(self.reference, self.converted, np.array([match.reference]), np.array([match.converted]))
        return points.places(0) if points else []


def _box(detections: Detections, index: int | None) -> Box | None:
    if index is None:
        return None
    return Box(
        corners=detections.boxes[index].tolist(),
        score=float(detections.scores[index]),
        label=int(detections.labels[index]),
    )


def compare_image(reference: Detections, converted: Detections, criteria: Criteria) -> ImageComparison:
    """Compare what two models found in one image."""
    count = len(reference) + len(converted)
    reference, converted = canonical(reference), canonical(converted)
    finite = reference.finite and converted.finite and len(reference) + len(converted) == count
    threshold, tolerance = criteria.score_threshold, criteria.tolerance
    partners = pair_detections(reference, converted, threshold, tolerance)

    found = _measure_pairs(reference, converted, partners, tolerance)
    found += [Match('missing', int(index), None) for index in np.flatnonzero(partners == UNPAIRED)]
    found += [Match('extra', None, index) for index in sorted({*range(len(converted))} - {*partners.tolist()})]

    ties = Ties(reference, converted, tolerance, criteria.rules)
    ours_judged, theirs_judged = (reference.scores >= threshold).tolist(), (converted.scores >= threshold).tolist()
    matches, differences_below, excused = [], 0, 0
    for match in found:
        ours = match.reference is not None and ours_judged[match.reference]
        theirs = match.converted is not None and theirs_judged[match.converted]
        if not ours and not theirs:
            differences_below += match.disagrees
        elif (ours != theirs and match.outcome == 'matched') or (match.disagrees and _is_tie(match, ties)):
            matches.append(match._replace(outcome='borderline'))
            excused += match.disagrees
        else:
            matches.append(match)
    return ImageComparison(reference, converted, matches, differences_below, finite, excused)


def _is_tie(match: Match, ties: Ties) -> bool:
    if match.reference is not None and match.converted is not None:
        return ties.explain_swap(match.reference, match.converted)
    if match.reference is not None:
        return ties.explain_loss(match.reference)
    return match.converted is not None and ties.explain_gain(match.converted)


def _measure_pairs(
    reference: Detections, converted: Detections, partners: np.ndarray, tolerance: Tolerance
) -> list[Match]:
    rows = np.flatnonzero(partners != UNPAIRED)
    columns = partners[rows]
    iou = box_iou(reference.boxes[rows], converted.boxes[columns])
    shift = corner_shift(reference.boxes[rows], converted.boxes[columns])
    delta = np.abs(reference.scores[rows].astype(np.float64) - converted.scores[columns])
    outcomes = np.where(delta > tolerance.max_score_delta, 'rescored', 'matched').astype(object)
    outcomes[~boxes_agree(iou, shift, tolerance)] = 'shifted'
    outcomes[reference.labels[rows] != converted.labels[columns]] = 'relabelled'
    pairs = list(map(Match, *(column.tolist() for column in (outcomes, rows, columns, iou, shift, delta))))
    if points := pair_points(reference, converted, rows, columns):
        pairs = _with_points(pairs, points, tolerance)
    if reference.masks is None or converted.masks is None:
        return pairs
    for position, (row, column) in enumerate(zip(rows, columns)):
        ours, theirs = reference.masks[row], converted.masks[column]
        outcome, mask_iou = pairs[position].outcome, ours.iou(theirs)
        if outcome == 'matched' and mask_iou < tolerance.min_mask_iou:
            # One pixel at the mask's threshold is over 1% of a small mask.
            outcome = 'borderline' if ours.difference(theirs) == 1 else 'shifted'
        pairs[position] = pairs[position]._replace(outcome=outcome, mask_iou=mask_iou)
    return pairs


def _with_points(pairs: list[Match], points: PairedPoints, tolerance: Tolerance) -> list[Match]:
    """Add the keypoints' figures to each pair, and hold its points to the limits of its box and score."""
    outcomes = np.array([pair.outcome for pair in pairs], object)
    outcomes[(outcomes == 'matched') & (points.largest_score_errors > tolerance.max_score_delta)] = 'rescored'
    outcomes[(outcomes != 'relabelled') & points.are_shifted(tolerance)] = 'shifted'
    figures = (outcomes, points.largest_shifts, points.largest_score_errors, points.counted.sum(axis=1))
    return [
        pair._replace(outcome=outcome, point_shift_px=shift, point_score_delta=delta, point_count=count)
        for pair, outcome, shift, delta, count in zip(pairs, *(figure.tolist() for figure in figures))
    ]
