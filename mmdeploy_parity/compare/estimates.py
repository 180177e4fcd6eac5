"""Intervals from resampling whole samples, since errors cluster by sample."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy.special import betaincinv

from mmdeploy_parity.results.estimate import Estimate

RESAMPLES = 1000
_CELLS_AT_ONCE = 1 << 20


def resampled(rows: np.ndarray, statistic: Callable[[np.ndarray], np.ndarray]) -> Estimate:
    """Estimate a statistic of column sums. ``rows`` has a row for each sample, and ``statistic`` one for each draw."""
    rows = rows[np.lexsort(rows.T)].astype(np.float64)  # The samples' order must not move an interval.
    count, generator = len(rows), np.random.default_rng(0)
    at_once = max(1, _CELLS_AT_ONCE // count)
    draws = [
        statistic(generator.multinomial(count, np.full(count, 1 / count), min(at_once, RESAMPLES - start)) @ rows)
        for start in range(0, RESAMPLES, at_once)
    ]
    low, high = np.percentile(np.concatenate(draws), [2.5, 97.5])
    value = float(statistic(rows.sum(axis=0, keepdims=True))[0])
    return Estimate(value=value, low=min(low, value), high=max(high, value), samples=count)


def mean(totals: np.ndarray, counts: np.ndarray) -> Estimate | None:
    """Estimate a mean from each sample's total and count. None if nothing was counted."""
    rows = np.stack([totals, counts], axis=1)[counts > 0]
    return resampled(rows, lambda sums: sums[:, 0] / sums[:, 1]) if len(rows) else None


def magnitude(signed: Estimate) -> Estimate:
    """Return how far a figure is from zero."""
    ends = abs(signed.low), abs(signed.high)
    low = 0.0 if signed.low <= 0 <= signed.high else min(ends)
    return Estimate(value=abs(signed.value), low=low, high=max(ends), samples=signed.samples)


def share(events: np.ndarray, counts: np.ndarray) -> Estimate | None:
    """Estimate a share from each sample's events and count. One sample's negative events offset another's."""
    rows = np.stack([events, counts], axis=1)[(counts > 0) | (events != 0)]
    if not counts.any():
        return None
    found = resampled(rows, lambda sums: (sums[:, 0] / np.maximum(sums[:, 1], 1)).clip(0, 1))
    # Resampling alone is sure of itself where it has seen no event, or few samples.
    low, high = binomial_interval(found.value * counts.sum(), counts.sum())
    return found.model_copy(update=dict(low=min(found.low, low), high=max(found.high, high), count=int(counts.sum())))


def binomial_interval(events: float, trials: float) -> tuple[float, float]:
    """Return the exact 95% interval of a share of independent trials (Clopper and Pearson, 1934)."""
    low = betaincinv(events, trials - events + 1, 0.025) if events > 0 else 0
    high = betaincinv(events + 1, trials - events, 0.975) if events < trials else 1
    return float(low), float(high)
