"""Seek a program's feed from its detections alone. No way of mapping boxes back changes a score, so scores tell."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mmdeploy_parity.detections import Detections
from mmdeploy_parity.programs.explain.case import ProgramCase, Samples
from mmdeploy_parity.programs.feed import ROUNDINGS, Feed
from mmdeploy_parity.programs.program import Program

Change = dict[str, Any]

_IMAGENET_MEAN, _IMAGENET_STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
_USUAL_EDGES = (224, 256, 300, 320, 416, 512, 608, 640)
_FILTERS = ('nearest', 'area', 'bicubic', 'lanczos', 'pillow bilinear', 'pillow bicubic')
_SCORES_COMPARED = 12
_PAIRS_EXTENDED = 5
_TRIED_WHEN_LOOSE = 4


def best_scores(found: Detections) -> np.ndarray:
    return np.sort(found.scores)[::-1][:_SCORES_COMPARED]


def score_error(case: ProgramCase, program: Program, samples: Samples) -> float:
    """Return how far the target's best scores lie from the nearest that a program has, over the tolerance."""
    errors = []
    for sample in samples:
        found, target = case.candidates(program, sample)[0], case.target[sample.name]
        if not found.finite:
            return np.inf
        theirs = best_scores(target)
        ours = np.append(found.scores, 0)
        errors += np.abs(theirs[:, None] - ours).min(axis=1).tolist()
        # NMS never removes the best box, and a threshold only does so along with all others.
        errors += [abs(theirs[0] - ours.max())] if len(theirs) else []
    summary = np.max if case.is_exact else np.mean
    return float(summary(errors or [0])) / max(case.comparator.criteria.tolerance.max_score_delta, 1e-6)


def likely_feeds(case: ProgramCase, right: Program, samples: Samples) -> Iterator[Feed]:
    """Yield the feeds that give the target's scores: the right one, those with one fault, then two, then three."""
    witnesses = sorted(samples, key=lambda sample: -len(case.target[sample.name]))
    errors: dict[Feed, float] = {}

    def feed_of(changes: Sequence[Change]) -> Feed:
        return replace(right.feed, **{key: value for change in changes for key, value in change.items()})

    def error(changes: Sequence[Change]) -> float:
        feed = feed_of(changes)
        if feed not in errors:
            errors[feed] = score_error(case, replace(right, feed=feed), witnesses[: 1 if case.is_exact else 4])
        return errors[feed]

    def fitting(stacks: Sequence[Sequence[Change]]) -> Iterator[Feed]:
        for stack in stacks if case.is_exact else sorted(stacks, key=error)[:_TRIED_WHEN_LOOSE]:
            if error(stack) <= 1 and score_error(case, replace(right, feed=feed_of(stack)), witnesses) <= 1:
                yield feed_of(stack)

    yield from fitting([[]])
    changes = _changes(right.feed, fine=case.is_exact)
    yield from fitting([[change] for change in changes])
    changes.sort(key=lambda change: error([change]))
    pairs = _compatible(itertools.combinations(changes, 2))
    yield from fitting(pairs)
    for first, second in sorted(pairs, key=error)[:_PAIRS_EXTENDED] if case.is_exact else ():
        yield from fitting(_compatible((first, second, third) for third in changes))


def _compatible(stacks: Iterable[Sequence[Change]]) -> list[Sequence[Change]]:
    """Keep the sets of changes of which no two concern the same field."""
    return [stack for stack in stacks if len(set().union(*stack)) == sum(map(len, stack))]


def _changes(right: Feed, *, fine: bool) -> list[Change]:
    """Return the usual faults. The ``fine`` ones drown in the noise of a lower precision."""
    changes = [*_colour_changes(right), *_size_changes(right), dict(reshapes=True)]
    pads = right.canvas is not None or right.divisor > 1
    changes += [dict(anchor=anchor) for anchor in ('centre', 'top left', 'bottom right')]
    if fine:
        changes += [dict(colour=(level,) * 3, pad_value=None) for level in (0.0, 114.0, 128.0, 127.0, 255.0)]
        changes += [dict(colour=None, pad_value=0.0), dict(resizes_floats=True)]
        changes += [dict(rounding=name) for name in ROUNDINGS]
        changes += [dict(interpolation=name) for name in ('bilinear', *_FILTERS)]
        changes += [dict(canvas='square'), dict(canvas=None, divisor=32), dict(canvas=None, divisor=1)] * pads
    distinct = {replace(right, **change): change for change in reversed(changes)}
    return [change for feed, change in reversed(distinct.items()) if feed != right]


def _colour_changes(right: Feed) -> list[Change]:
    mean, std = np.array(right.mean), np.array(right.std)
    normalisations = [(0, 1), (0, 255), (mean * 255, std * 255), (mean, std * 255), (mean + mean * std, std * std)]
    normalisations += [(mean / 255, std / 255), (mean, 1), (0, std), (mean[::-1], std[::-1]), (127.5, 127.5)]
    normalisations += [(128, 128), (_IMAGENET_MEAN, _IMAGENET_STD), (_IMAGENET_MEAN[::-1], _IMAGENET_STD[::-1])]
    changes: list[Change] = [
        dict(rgb=not right.rgb),
        dict(rgb=not right.rgb, mean=right.mean[::-1], std=right.std[::-1]),
    ]
    for pair in normalisations:
        shift, scale = (tuple(np.broadcast_to(values, 3).astype(float).tolist()) for values in pair)
        changes.append(dict(mean=shift, std=scale))
    return changes


def _size_changes(right: Feed) -> list[Change]:
    if right.fit == 'none':
        return []
    longest = max(right.size)
    changes: list[Change] = [dict(fit='stretch'), dict(fit='stretch', size=(longest, longest)), dict(fit='none')]
    changes.append(dict(fit='stretch', size=right.size[::-1]))
    if right.fit == 'stretch':
        changes.append(dict(fit='inside', canvas=right.size))
    else:
        changes += [dict(fit='inside'), dict(fit='shrink inside')]
    near = range(longest - 96, longest + 97, 32)
    for edge in sorted({*near, *_USUAL_EDGES}, key=lambda edge: abs(edge - longest)):
        if longest / 2 <= edge <= 2 * longest:
            canvas = dict(canvas=(edge, edge)) if isinstance(right.canvas, tuple) else {}
            changes.append(dict(size=(edge, edge), **canvas))
    return changes
