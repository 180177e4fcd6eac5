"""Count the share of a model's results that a build changes, with no tie excused and none of the product's rules."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from benchmarks.int8 import counts, decoders

# A build that changes this share of the results, or more, is harmed.
HARMFUL_LOSS = 0.1


def _detection(expected: Sequence[dict], found: Sequence[dict]) -> tuple[float, int]:
    """The worse of the objects that are lost and of those that are invented."""
    lost, invented = counts.detections(expected, found), counts.detections(found, expected)
    loss = max((side['total'] - side['kept']) / max(side['total'], 1) for side in (lost, invented))
    return loss, lost['total']


def _classification(expected: np.ndarray, found: np.ndarray) -> float:
    return float(np.mean(expected.argmax(1) != found.argmax(1)))


def _segmentation(expected: np.ndarray, found: np.ndarray) -> float:
    ours, theirs = expected > 0.5, found > 0.5
    return float(np.sum(ours != theirs) / np.sum(ours | theirs))


def _text(expected: np.ndarray, found: np.ndarray) -> float:
    texts = [[decoders.ppocr([row[None]], (0, 0)) for row in side] for side in (expected, found)]
    return float(np.mean([ours != theirs for ours, theirs in zip(*texts)]))


def _embedding(expected: np.ndarray, found: np.ndarray) -> float:
    """The share of samples that get another nearest neighbour."""
    units = [side / np.linalg.norm(side, axis=1, keepdims=True) for side in (expected, found)]
    ours, theirs = ((side @ side.T - 2 * np.eye(len(side))).argmax(1) for side in units)
    return float(np.mean(ours != theirs))


def plain_loss(task: str, expected: Sequence, found: Sequence) -> tuple[float, int]:
    """Return the loss and the number of results, from each sample's detections or else from its first output."""
    if task == 'detection':
        return _detection(expected, found)
    count = dict(classification=_classification, segmentation=_segmentation, text=_text, embedding=_embedding)[task]
    return count(np.concatenate(expected), np.concatenate(found)), len(expected)
