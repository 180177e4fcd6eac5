"""Keep samples away from a repair that is fitted to data, so that they can judge it."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar('T')


def hold_out(samples: Sequence[T], fails: Callable[[T], bool] | None = None) -> tuple[list[T], list[T]]:
    """Return the samples to fit to, and a seeded third to judge on. A single sample is fitted to, and leaves none.

    Args:
        fails: Whether a sample shows the fault. A repair needs one that does.
    """
    order = random.Random(0).sample(range(len(samples)), len(samples))
    count = max(1, len(samples) // 3) if len(samples) > 1 else 0
    if fails and not any(fails(samples[index]) for index in order[count:]):
        order.sort(key=lambda index: fails(samples[index]))
    fitted, judging = sorted(order[count:]), sorted(order[:count])
    return [samples[index] for index in fitted], [samples[index] for index in judging]
