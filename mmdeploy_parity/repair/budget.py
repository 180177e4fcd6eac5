"""How much the searches of one run may spend."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from mmdeploy_parity.errors import InputError


@dataclass
class Budget:
    """Builds and seconds. Searches that are given the same object share them; time between searches is free."""

    builds: int = 20
    seconds: float = 1800.0
    builds_spent: int = field(default=0, init=False)
    seconds_spent: float = field(default=0.0, init=False)

    def __post_init__(self) -> None:
        if not (self.builds >= 0 and self.seconds >= 0):
            raise InputError(f'A budget of {self.builds} builds and {self.seconds} seconds: give 0 or more of each.')

    @property
    def seconds_left(self) -> float:
        return max(self.seconds - self.seconds_spent, 0.0)

    @property
    def exhausted(self) -> bool:
        return self.builds_spent >= self.builds or not self.seconds_left

    @contextmanager
    def spending(self, *, builds: int = 1) -> Iterator[None]:
        """Charge for the work inside, whether or not it succeeds."""
        self.builds_spent += builds
        start = time.monotonic()
        try:
            yield
        finally:
            self.seconds_spent += time.monotonic() - start
