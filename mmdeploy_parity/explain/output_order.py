"""Outputs that are right, but come in another order. Any runtime can have this fault, and finding it needs no model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
from scipy.optimize import linear_sum_assignment

from mmdeploy_parity.compare.comparator import Judgement
from mmdeploy_parity.compare.tensors import relative_l2
from mmdeploy_parity.explain.causes.general import OutputOrder
from mmdeploy_parity.explain.explanation import Search
from mmdeploy_parity.explain.status import Contrast, tested_finding
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.store.spool import Mapped

METHOD = 'Read the outputs in that order.'

_SAMPLES_TO_FIT = 8


@dataclass(frozen=True)
class Reordering:
    """For each output, its position among those that the converted model returns."""

    positions: list[int]
    where: str
    evidence: str

    def apply(self, outputs: Arrays) -> Arrays:
        return [outputs[position] for position in self.positions]

    def imitate(self, reference: Arrays) -> Arrays:
        return [reference[position] for position in np.argsort(self.positions)]


def find_reordering(reference: Sequence[Arrays], outputs: Sequence[Arrays], names: Sequence[str]) -> Reordering | None:
    """Return the order in which the outputs match the reference's far better than in their own, if there is one."""
    count = len(reference[0])
    if count < 2 or len(outputs[0]) != count:
        return None
    names = names if len(names) == count else [f'output {index}' for index in range(count)]
    order, errors = closest_order(reference, outputs)
    moved = [index for index, position in enumerate(order) if index != position]
    if not moved or any(errors[index, order[index]] >= min(0.5, errors[index, index] / 2) for index in moved):
        return None
    evidence = ' '.join(f'{names[index]} is at position {order[index]}, not {index}.' for index in moved)
    return Reordering(order, ', '.join(names[index] for index in moved), evidence)


def closest_order(reference: Sequence[Arrays], outputs: Sequence[Arrays]) -> tuple[list[int], np.ndarray]:
    """Return where the outputs come nearest to each of the reference's, and the error of every pairing."""
    pairs = islice(zip(reference, outputs), _SAMPLES_TO_FIT)
    errors = np.mean([[[_error(one, other) for other in theirs] for one in ours] for ours, theirs in pairs], axis=0)
    return linear_sum_assignment(errors)[1].tolist(), errors


def _error(expected: np.ndarray, found: np.ndarray) -> float:
    if expected.size == found.size:
        return min(relative_l2(expected, found), 10)
    # The number of detections may differ, and then the rank and the type break the tie.
    return 10 if (expected.ndim, expected.dtype.kind) == (found.ndim, found.dtype.kind) else 10.001


def prove_reordering(
    reordering: Reordering, outputs: Sequence[Arrays], judge: Callable[[Sequence[Arrays]], Judgement], search: Search
) -> bool:
    """Add the finding to the search's explanation, and tell whether the user has accepted it."""
    contrast = Contrast(METHOD, judge(outputs), judge(Mapped(reordering.apply, outputs)))
    finding = tested_finding(
        OutputOrder(), reordering.where, contrast, evidence=reordering.evidence, accept=search.accept
    )
    search.explanation.findings.append(finding)
    search.explanation.unexplained = not contrast.without_cause.passes
    return finding.status == 'accepted'
