"""Work out a script's post-processing from the boxes that it has drawn: its own choices, and its faults."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from mmdeploy_parity.compare.boxes import box_iou, corner_shift
from mmdeploy_parity.detections import Detections
from mmdeploy_parity.programs.explain.faults import ProgramFault
from mmdeploy_parity.programs.explain.readings import NMS_IOUS, PLACING_FAULTS
from mmdeploy_parity.programs.feed import Placement
from mmdeploy_parity.programs.reading import Reading
from mmdeploy_parity.runtimes.script.selection import FREE_SCORES, UNDRAWN, Landing, Rule, Scene

_SCENES_SEARCHED, _BOXES_SEARCHED, _TELLING_BOXES = 8, 60, 15
_STRONGEST = 500
_READINGS_TRIED = 12
_MOST_LEFT_OPEN = 0.25
_LOWEST_USUAL_IOU = 0.1
_NO_NMS = 1.0
# Truncated corners can leave a box of a few pixels too little overlap with itself to be paired.
_PAIRABLE = 0.7
_NMS_FORMATS = {
    'from xywh': 'Its NMS takes the far corner for the width and the height.',
    'centre for corner': 'Its NMS takes the centre for the top left corner.',
}

T = TypeVar('T')


@dataclass(frozen=True)
class _Account:
    """Faults and a rule, and the number of boxes that they leave unexplained."""

    faults: Sequence[ProgramFault]
    rule: Rule
    mismatches: int

    @property
    def rank(self) -> tuple[int, int]:
        return self.mismatches, len(self.faults)


class DrawnBoxes:
    """A script's boxes beside the model's candidates.

    Args:
        usual_iou: That of the model's NMS. None if it needs none.

    Attributes:
        limit: The most pixels by which a corner may be off in the picture that allows the least.
        evidence: By the id of each cause, what the script does.
        is_understood: Whether ``rule`` and those causes account for most of its boxes.
        rivals: The other causes that would give the same boxes.
    """

    def __init__(self, scenes: Mapping[str, Scene], usual_iou: float | None):
        self._scenes, self._usual_iou = scenes, usual_iou
        self.limit = min(scene.limit for scene in scenes.values())
        self.rivals: list[str] = []
        account = self._best_account()
        self.is_understood = account.mismatches <= _MOST_LEFT_OPEN * sum(len(one.drawn) for one in scenes.values())
        if not self.is_understood:  # Then any rule can fit a little better by chance.
            account = replace(account, rule=Rule(account.rule.lowest, usual_iou or _NO_NMS))
        self._faults, self.rule = account.faults, account.rule
        self._landings = dict(zip(scenes, self._land(list(scenes.values()), self._faults)))
        self.evidence = {
            cause: ' '.join(fault.evidence for fault in self._faults if fault.id == cause)
            for cause in dict.fromkeys(fault.id for fault in self._faults)
        }
        if nms_fault := self._nms_fault(self.rule):
            self.evidence['app_nms'] = nms_fault

    def drawn(self, name: str, *, unrounded: bool = False) -> Detections:
        """Return the drawn boxes, each with the score and the label of the candidate that it stands for.

        With ``unrounded``, a box that equals its candidate takes that one's very corners. So does one that the
        comparison would reject only because it is tiny, or because its picture is larger than the others.
        """
        landing = self._landings[name]
        found, kept = landing.scene.candidates, landing.select(self.rule)
        pairs = [(index, box) for index, box in kept.items() if box != UNDRAWN]
        pairs += [(landing.best[box], box) for box in landing.surplus(kept)]
        indices, boxes = np.array(pairs, int).reshape(-1, 2).T
        corners = landing.drawn[boxes].astype(np.float32)
        for row in np.flatnonzero(indices != UNDRAWN):
            ours = landing.boxes[indices[row]]
            would_differ = box_iou(ours, corners[row]) < _PAIRABLE or corner_shift(ours, corners[row]) > self.limit
            if landing.is_exact[indices[row], boxes[row]] and (unrounded or would_differ):
                corners[row] = ours
        # A box that stands for no candidate takes the last entry.
        return Detections(corners, np.append(found.scores, np.float32(1))[indices], np.append(found.labels, 0)[indices])

    def imitated(self, name: str, kept: Collection[str]) -> Detections:
        """Return what a script with only the ``kept`` causes draws from the outputs that this one got."""
        landing = self._landings[name]
        return self._read(landing.scene, np.array(list(landing.select(self._rule_with(kept))), int), kept)

    def imitated_on(self, candidates: Detections, place: Placement, kept: Collection[str]) -> Detections:
        """Likewise from other outputs."""
        rule = self._rule_with(kept)
        candidates = candidates.take(np.flatnonzero(~np.isin(candidates.labels, list(rule.skipped))))
        choice = Reading(min_score=rule.lowest, nms_iou=rule.nms_iou, class_agnostic=rule.class_agnostic)
        return self._read(Scene(candidates, place, np.zeros((0, 4))), choice.select(candidates), kept)

    def usual_shift(self) -> np.ndarray | None:
        """Return how far the corners of the misplaced boxes lie from the right ones, in the median."""
        shifts = [
            landing.drawn[box] - landing.boxes[index]
            for landing in self._landings.values()
            for index, box in landing.select(self.rule).items()
            if box != UNDRAWN and not landing.is_exact[index, box]
        ]
        return np.median(shifts, axis=0) if shifts else None

    def _read(self, scene: Scene, indices: np.ndarray, kept: Collection[str]) -> Detections:
        reading = _reading([fault for fault in self._faults if fault.id in kept])
        return replace(scene.candidates.take(indices), boxes=scene.restored(reading, indices))

    def _rule_with(self, kept: Collection[str]) -> Rule:
        if 'app_nms' in kept or 'app_nms' not in self.evidence:
            return self.rule
        return replace(self.rule, nms_iou=self._usual_iou or _NO_NMS, nms_format='xyxy')

    def _nms_fault(self, rule: Rule) -> str | None:
        if rule.nms_format != 'xyxy':
            return (
                f'{_NMS_FORMATS[rule.nms_format]} cv2.dnn.NMSBoxes takes the left, the top, the width and the height.'
            )
        return 'It runs no NMS.' if rule.nms_iou == _NO_NMS and self._usual_iou else None

    def _land(self, scenes: Sequence[Scene], faults: Sequence[ProgramFault]) -> list[Landing]:
        return [Landing(scene, _reading(faults)) for scene in scenes]

    def _best_account(self) -> _Account:
        scenes = list(self._scenes.values())
        faultless = self._account(scenes, [])
        if not faultless.mismatches:
            return faultless
        telling = _telling(scenes, scenes)
        accounts = [self._account(telling, faults) for faults in self._likely_faults(telling)]
        if not accounts:
            return faultless
        best = min(accounts, key=lambda account: account.rank)
        confirmed = self._account(scenes, best.faults)
        if 2 * confirmed.mismatches > faultless.mismatches:
            return faultless
        equals = {fault.id for account in accounts if account.rank == best.rank for fault in account.faults}
        self.rivals = sorted(equals - {fault.id for fault in best.faults})
        return confirmed

    def _likely_faults(self, scenes: Sequence[Scene]) -> list[Sequence[ProgramFault]]:
        """Return the sets of faults with which the most drawn boxes equal a candidate, the smallest first."""
        strongest = [np.argsort(-scene.candidates.scores)[:_STRONGEST] for scene in scenes]

        def landed(faults: Sequence[ProgramFault]) -> int:
            count = 0
            for scene, indices in zip(scenes, strongest):
                ours, theirs = scene.restored(_reading(faults), indices), scene.drawn.clip(0, scene.place.image * 2)
                count += int((corner_shift(ours[:, None], theirs[None]) <= scene.limit).any(axis=0).sum())
            return count

        options = itertools.product(*([None, *group] for group in PLACING_FAULTS))
        counted = [(landed(faults), faults) for option in options if (faults := list(filter(None, option)))]
        most = max(count for count, _ in counted)
        likely = [faults for count, faults in counted if count >= max(0.9 * most, 1)]
        return sorted(likely, key=len)[:_READINGS_TRIED]  # type: ignore[return-value]

    def _account(self, scenes: Sequence[Scene], faults: Sequence[ProgramFault]) -> _Account:
        """Return the rule that suits the drawings best. A faulty NMS is taken only if no right one comes near."""
        landings = self._land(scenes, faults)
        right, faulty = self._rules(landings)
        best = _nearest(right, landings, faults)
        if best.mismatches and self._usual_iou:
            other = _nearest(faulty, landings, faults)
            best = other if 2 * other.mismatches < best.mismatches else best
        return best

    def _rules(self, landings: Sequence[Landing]) -> tuple[list[Rule], list[Rule]]:
        """Return the right rules that the drawings allow, and the faulty ones."""
        lowest, skipped = _what_is_drawn(landings)
        ious = dict.fromkeys([self._usual_iou or _NO_NMS, *(iou for iou in NMS_IOUS if iou >= _LOWEST_USUAL_IOU)])
        right = [Rule(lowest, iou, agnostic) for iou in ious for agnostic in (False, True)]
        right += [replace(rule, skipped=skipped) for rule in right if skipped]
        misreading = [replace(rule, nms_format=name) for name in _NMS_FORMATS for rule in right[:12]]
        return right, [Rule(lowest, _NO_NMS), *misreading]


def _what_is_drawn(landings: Sequence[Landing]) -> tuple[float, set[int]]:
    """Return the lowest score of a drawn box, and the classes that reach it and are never drawn."""
    drawn = [one.scene.candidates.take(one.best[one.best != UNDRAWN]) for one in landings]
    labels = {*np.concatenate([found.labels for found in drawn]).tolist()}
    if not labels:
        return FREE_SCORES, set()
    lowest = float(np.concatenate([found.scores for found in drawn]).min())
    strong = [one.scene.candidates.labels[one.scene.candidates.scores >= lowest] for one in landings]
    return lowest, {*np.concatenate(strong).tolist()} - labels


def _telling(items: Sequence[T], scenes: Sequence[Scene]) -> list[T]:
    """Return the items of a few scenes that have many boxes, but not the flood that a broken feed brings."""
    order = np.argsort([abs(len(scene.drawn) - _TELLING_BOXES) for scene in scenes], kind='stable')
    counts = np.cumsum([len(scenes[index].drawn) for index in order])
    return [items[index] for index in order[: min(_SCENES_SEARCHED, int(np.searchsorted(counts, _BOXES_SEARCHED)) + 1)]]


def _nearest(rules: Sequence[Rule], landings: Sequence[Landing], faults: Sequence[ProgramFault]) -> _Account:
    """Among equals the earlier rule is taken. A rule is tried on all scenes only if it does better on a few."""
    best, counts = rules[0], [landing.mismatches(rules[0]) for landing in landings]
    for rule in rules[1:]:
        failing = np.flatnonzero(counts).tolist()
        few = _telling(failing, [landings[index].scene for index in failing])
        if sum(landings[index].mismatches(rule) - counts[index] for index in few) < 0:
            tried = [landing.mismatches(rule) for landing in landings]
            best, counts = (rule, tried) if sum(tried) < sum(counts) else (best, counts)
    return _Account(faults, best, sum(counts))


def _reading(faults: Sequence[ProgramFault]) -> Reading:
    return Reading(**{name: value for fault in faults for name, value in fault.reading.items()})
