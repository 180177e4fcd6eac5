"""What a search is doing, and how long it may go on."""

from __future__ import annotations

import io
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from mmdeploy_parity.report.terminal import Terminal

T = TypeVar('T')


class OutOfTime(BaseException):
    """Ends a search from within an experiment, which would take an `Exception` for its result and go on."""


class Progress:
    """Shows each step of a search, and ends the search at the first step after its deadline.

    Args:
        terminal: By default nothing is shown.

    Attributes:
        deadline: On the clock of `time.monotonic`.
        ahead: The work that is planned and not yet done, in words.
    """

    def __init__(self, terminal: Terminal | None = None, seconds: float = math.inf):
        self._terminal = terminal or Terminal(io.StringIO(), io.StringIO())
        self.deadline = time.monotonic() + seconds
        self.ahead: list[str] = []

    def plan(self, *work: str) -> None:
        """Say what remains to be done, so that the user can be told what there was no time for."""
        self.ahead = list(work)

    def check_time(self) -> None:
        if time.monotonic() >= self.deadline:
            raise OutOfTime

    def timed(self, items: Sequence[T]) -> Iterator[T]:
        for item in items:
            self.check_time()
            yield item

    def track(self, items: Sequence[T], description: str) -> Iterator[T]:
        self.check_time()
        for item in self._terminal.track(items, description):
            self.check_time()
            yield item

    @contextmanager
    def step(self, description: str) -> Iterator[None]:
        self.check_time()
        with self._terminal.step(description, self.deadline):
            yield
