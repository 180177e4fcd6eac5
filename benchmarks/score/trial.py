"""One run with a known answer, and how the product and the two plain checks do on it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mmdeploy_parity.detections import Detections
from mmdeploy_parity.store.detections import load_detections
from tests.zoo import Outcome

UNKNOWN_CAUSE = 'no catalogued cause'
_ALLCLOSE = dict(rtol=1e-3, atol=1e-3)
_MIN_COSINE = 0.99
_MAX_CHANNELS = 16


@dataclass(frozen=True)
class Trial:
    """A conversion that is healthy, or has faults whose causes and places are known.

    Attributes:
        planted: For each cause, a part of the name of its place.
        also_true: Causes that the same change really brings out, and that are thus no wrong proof.
        matters: Whether the fault is past the tolerance, for one that the stored outputs cannot show.
    """

    kind: str
    run: Callable[[Path], Outcome]
    planted: Mapping[str, str] = field(default_factory=dict)
    also_true: Collection[str] = ()
    matters: Callable[[], bool] | None = None


@dataclass(frozen=True)
class Score:
    kind: str
    precision: str
    faulty: bool
    past_tolerance: bool
    alarm: bool
    inconclusive: bool
    placed: bool
    named: bool
    wrong_proofs: list[str]
    allclose_alarm: bool
    cosine_alarm: bool


def score(trial: Trial, folder: Path) -> Score:
    outcome = trial.run(folder)
    stage = outcome.stage
    if stage['error']:
        raise RuntimeError(f'This trial cannot be converted, and so says nothing: {stage["error"]}')
    findings = [finding for finding in stage['causes'] if finding['status'] != 'accepted']
    places = [finding['where'] for finding in findings] + [
        place for step in stage['ladder'] for place in step['places']
    ]
    named = outcome.causes() | ({UNKNOWN_CAUSE} if stage['unexplained'] else set())
    pairs = list(_output_pairs(outcome))
    return Score(
        kind=trial.kind,
        precision=stage['precision'],
        faulty=bool(trial.planted),
        past_tolerance=trial.matters() if trial.matters else _past_tolerance(pairs, stage),
        alarm=stage['verdict'] == 'fail',
        inconclusive=stage['verdict'] == 'inconclusive',
        placed=all(any(wanted in place for place in places) for wanted in trial.planted.values()),
        named=named >= trial.planted.keys(),
        wrong_proofs=sorted(outcome.causes() - {*trial.planted, *trial.also_true}),
        allclose_alarm=not all(a.shape == b.shape and np.allclose(b, a, **_ALLCLOSE) for a, b in pairs),
        cosine_alarm=not all(_cosine(a, b) >= _MIN_COSINE for a, b in pairs),
    )


def _output_pairs(outcome: Outcome) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield both sides' outputs. Detections are rows of (box, score, label) by falling score, from 0.3 up."""
    files = [outcome.report_dir / outcome.stage['outputs'][side] for side in ('reference', 'converted')]
    if outcome.stage['summary']['kind'] == 'detections':
        ours, theirs = map(load_detections, files)
        yield from ((_rows(ours[name]), _rows(theirs[name])) for name in theirs)
        return
    with np.load(files[0]) as first, np.load(files[1]) as second:
        if outcome.stage['summary']['kind'] == 'segmentation':
            yield from ((_labels(first, number), _labels(second, number)) for number in range(len(second['names'])))
        else:
            yield from ((first[key], second[key]) for key in second.files if second[key].dtype.kind == 'f')


def _labels(stored: Mapping[str, np.ndarray], number: int) -> np.ndarray:
    """Return one image's map of labels, which is stored as runs."""
    return np.repeat(stored[f'{number}_0'], stored[f'{number}_1'])


def _rows(found: Detections) -> np.ndarray:
    rows = np.column_stack([found.boxes, found.scores, found.labels])
    return rows[np.argsort(-found.scores)][: (found.scores >= 0.3).sum()]


def _cosine(first: np.ndarray, second: np.ndarray) -> float:
    size = max(first.size, second.size)
    a, b = (np.pad(array.ravel().astype(float), (0, size - array.size)) for array in (first, second))
    with np.errstate(all='ignore'):
        return float(a @ b / np.linalg.norm(a) / np.linalg.norm(b)) if size else 1.0


def _past_tolerance(pairs: list[tuple[np.ndarray, np.ndarray]], stage: dict) -> bool:
    """Decide without the product's matcher. A planted fault can be too weak to matter, and is then no miss."""
    limits = stage['tolerance']
    if stage['summary']['kind'] == 'segmentation':
        return any(a.shape != b.shape or np.mean(a != b) > 1 - limits['min_mask_iou'] for a, b in pairs)
    if stage['summary']['kind'] == 'keypoints':
        return any(a.shape != b.shape or np.abs(a - b).max() > limits['max_shift_px'] for a, b in pairs)
    if stage['summary']['kind'] != 'detections':
        return any(not _tensor_within(a, b, limits['max_relative_l2']) for a, b in pairs)
    if limits['max_shift_px'] is None:
        return False  # Only healthy detectors are run in fp16 and int8.
    return boxes_differ(pairs, limits['max_shift_px'], limits['max_score_delta'])


def boxes_differ(pairs: Iterable[tuple[np.ndarray, np.ndarray]], shift: float = 0.5, delta: float = 0.001) -> bool:
    """Tell whether any row of (box, score, label) that is clearly above 0.3 has no equal on the other side."""
    allowed = [shift] * 4 + [delta, 0]
    return any(
        row[4] > 0.3 + delta and not (np.abs(others - row) <= allowed).all(axis=1).any()
        for first, second in pairs
        for rows, others in ((first, second), (second, first))
        for row in rows
    )


def _tensor_within(ours: np.ndarray, theirs: np.ndarray, limit: float) -> bool:
    if ours.shape != theirs.shape or not np.isfinite(theirs).all():
        return False
    parts = [(ours, theirs)]
    if ours.ndim == 3 and ours.shape[2] <= _MAX_CHANNELS:  # A fused head, whose scores hide beside its boxes.
        parts += zip(ours.T, theirs.T)
    return all(np.linalg.norm(a - b) <= limit * np.linalg.norm(a) for a, b in parts)
