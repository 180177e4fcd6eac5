"""Show that a run is alive: a live line on a terminal, and elsewhere a plain line now and then."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from mmdeploy_parity.report.text import printable

# Where there is no live line, no more time than this passes in silence.
SILENCE_SECONDS = 30.0


@dataclass
class Work:
    """One piece of work that is under way.

    Attributes:
        total: How many items it has, if it has any.
        deadline: When it will be stopped, on the clock of `time.monotonic`.
    """

    description: str
    total: int = 0
    deadline: float = math.inf
    done: int = 0
    started: float = field(default_factory=lambda: time.monotonic())

    def describe(self) -> str:
        now = time.monotonic()
        count = f', {self.done} of {self.total}' if self.total else ''
        if self.done:
            timing = f'{_duration((now - self.started) / self.done * (self.total - self.done))} left'
        elif self.deadline < math.inf:
            timing = f'at most {_duration(self.deadline - now)} left'
        else:
            timing = f'{_duration(now - self.started)} so far'
        return f'{printable(self.description)}{count} ({timing})'


class Activity:
    """Shows the innermost piece of work, from `start` until `stop`."""

    def __init__(self, console: Console):
        self._console = console
        self._stack = [Work('Checking')]
        self._spinner = Spinner('line')
        self._live: Live | None = None
        self._stopped = threading.Event()
        self._last_printed = time.monotonic()
        self._heartbeat: threading.Thread | None = None

    @property
    def is_live(self) -> bool:
        return self._live is not None

    def start(self) -> None:
        if self._console.is_terminal and not self._console.is_dumb_terminal:
            self._live = Live(
                console=self._console,
                get_renderable=self._line,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._live.start()
        else:
            self._heartbeat = threading.Thread(target=self._beat, daemon=True)
            self._heartbeat.start()

    def stop(self) -> None:
        self._stopped.set()
        if self._heartbeat:
            self._heartbeat.join()
        if self._live:
            self._live.stop()
        self._live = None

    @contextmanager
    def doing(self, work: Work) -> Iterator[None]:
        self._stack = [*self._stack, work]
        try:
            yield
        finally:
            self._stack = [other for other in self._stack if other is not work]

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Take the live line away while something is printed in its place."""
        if self._live:
            self._live.stop()
        try:
            yield
        finally:
            self._last_printed = time.monotonic()
            if self._live:
                self._live.start()

    def _line(self) -> Spinner:
        self._spinner.update(text=Text(self._stack[-1].describe(), no_wrap=True, overflow='ellipsis'))
        return self._spinner

    def _beat(self) -> None:
        while not self._stopped.wait(max(self._last_printed + SILENCE_SECONDS - time.monotonic(), 0)):
            if time.monotonic() >= self._last_printed + SILENCE_SECONDS:
                with self.paused():
                    self._console.print(f'{self._stack[-1].describe()}...', soft_wrap=True)


def _duration(seconds: float) -> str:
    minutes, rest = divmod(max(round(seconds), 0), 60)
    return f'{minutes}:{rest:02}'
