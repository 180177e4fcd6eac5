"""A figure that other samples of the same kind would move."""

from __future__ import annotations

from mmdeploy_parity.results.base import Result


class Estimate(Result):
    """A figure with its 95% interval.

    Attributes:
        samples: How many samples it rests on.
        count: For a share of counted things, how many there are. Its interval holds however few that is.
    """

    value: float
    low: float
    high: float
    samples: int
    count: int = 0
