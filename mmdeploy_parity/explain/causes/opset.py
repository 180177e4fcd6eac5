"""The crash of an export whose opset lacks one of the model's operators."""

from __future__ import annotations

import re

from mmdeploy_parity.explain.causes.base import Cause

# torch words it in one way for an operator that it lacks, and in another for one that it has only in part.
_WANTED = re.compile(r'was added in version (\d+)|[Pp]lease (?:try|use) opset(?: version)? (\d+)')


class OpsetTooLow(Cause):
    id = 'opset_too_low'
    summary = "The export's opset lacks an operator"
    description = "torch cannot export one of the model's operators at this opset, and names a higher one that has it."
    source = "the deploy config's opset_version"
    advice = 'Run with --fix, which raises the opset, or raise opset_version yourself.'


def wanted_opset(message: str) -> int | None:
    """Return the opset that the message of a crashed export asks for, if it names one."""
    found = _WANTED.search(message)
    return int(found[1] or found[2]) if found else None
