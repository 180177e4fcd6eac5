"""Verdicts, exit codes, and the base of every part of a report."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal

from pydantic import BaseModel, ConfigDict

Verdict = Literal['pass', 'fail', 'inconclusive']

EXIT_CODES: dict[Verdict, int] = {'pass': 0, 'fail': 1, 'inconclusive': 3}
EXIT_BAD_INPUT = 2


def worst_verdict(verdicts: Iterable[Verdict]) -> Verdict:
    """Fail outranks inconclusive, which outranks pass. Nothing checked is no pass."""
    found = set(verdicts)
    if 'fail' in found:
        return 'fail'
    return 'pass' if found == {'pass'} else 'inconclusive'


class Result(BaseModel):
    """A part of the report."""

    model_config = ConfigDict(protected_namespaces=())
