"""The error that sends a search from the emulation to the toolkit's builds."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from mmdeploy_parity.errors import describe, log_error


class EmulationError(Exception):
    """The emulation cannot run a graph. The message completes "since ..."."""


@contextmanager
def as_emulation_error() -> Iterator[None]:
    """PyTorch refuses an operator's unusual form, or runs out of memory, with these errors."""
    try:
        yield
    except (RuntimeError, TypeError, ValueError, IndexError, KeyError) as error:
        log_error(error)
        raise EmulationError(f'PyTorch cannot run it ({describe(error)[:200]})') from error
