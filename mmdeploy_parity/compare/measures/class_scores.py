"""What a classifier's numbers are: labels, or scores on some scale. All of the reference's results decide together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from mmdeploy_parity.compare.measures.base import are_probabilities, is_whole

# What probabilities add up to in percent and in a byte, and by what share rounding can miss that.
_TOTALS, _TOTAL_SLACK = (100, 255), 0.03
# Fills a list of the best labels that is not full.
_NO_LABEL = -1


class Form(NamedTuple):
    """How to read a result. A probability is ``(value - zero) / one``."""

    holds: Literal['labels', 'probabilities', 'logits', 'labels or scores']
    zero: float = 0.0
    one: float = 1.0

    def scores(self, result: np.ndarray) -> np.ndarray:
        return (result.astype(np.float64) - self.zero) / self.one


def find_form(results: Sequence[np.ndarray]) -> Form:
    """Each result is ``(batch, values)``."""
    if all(result.shape[1] == 1 and is_whole(result) for result in results):
        return Form('labels')
    for total in _TOTALS:
        if all(_adds_up_to(result, total) for result in results):
            return Form('probabilities', one=total)
    if any(result.dtype.kind == 'f' for result in results):
        return _form_of_floats(results)
    return _form_of_integers(results)


def could_be_ranking(result: np.ndarray) -> bool:
    """Whether each row could be the best labels in order, which are whole numbers that do not repeat."""
    if result.dtype.kind not in 'fiu' or not is_whole(result) or result.min() < _NO_LABEL:
        return False
    labels = np.sort(result, axis=1)
    repeats = (labels[:, 1:] == labels[:, :-1]) & (labels[:, 1:] != _NO_LABEL)
    return not repeats.any()


def _form_of_floats(results: Sequence[np.ndarray]) -> Form:
    if all(map(are_probabilities, results)):
        return Form('probabilities')
    return Form('labels or scores' if all(map(could_be_ranking, results)) else 'logits')


def _form_of_integers(results: Sequence[np.ndarray]) -> Form:
    """Quantised scores come in 8 or 16 bits, and labels in 32 or 64. Values that speak against that are ambiguous."""
    dtype = results[0].dtype
    is_narrow, is_ranking = dtype.itemsize <= 2, all(map(could_be_ranking, results))
    low = min(float(result.min()) for result in results)
    high = max(float(result.max()) for result in results)
    if is_ranking and not is_narrow:
        return Form('labels')
    if low >= 0 and high <= 1:
        return Form('probabilities')
    if is_ranking or not (is_narrow or low < _NO_LABEL):
        return Form('labels or scores')
    return Form('probabilities', low, max(high - low, 1))


def _adds_up_to(result: np.ndarray, total: int) -> bool:
    if result.shape[1] == 1 or result.min() < 0:
        return False
    if (np.sort(result, axis=1) == np.arange(result.shape[1])).all():  # Every label, in the order of their scores.
        return False
    return bool(np.allclose(result.sum(axis=1, dtype=np.float64), total, rtol=_TOTAL_SLACK))
