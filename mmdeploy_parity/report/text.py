"""Small helpers for text that people read."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence

# Control characters, lone surrogates, and the marks that reverse the text around them.
_UNPRINTABLE = re.compile('[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff\u202a-\u202e\u2066-\u2069]')


def printable(text: str) -> str:
    """Spell out the characters with which a file's name could drive a terminal or break XML."""
    return _UNPRINTABLE.sub(lambda match: match.group().encode('unicode_escape').decode(), text)


def shell_command(words: Sequence[str]) -> str:
    """Return a command to paste into this system's shell. On Windows that is cmd or PowerShell."""
    if os.name != 'nt':
        return shlex.join(words)
    # subprocess.list2cmdline quotes for the program alone, and leaves & and ( to the shell.
    return ' '.join(word if re.fullmatch(r'[\w./:\\=+-]+', word) else _in_double_quotes(word) for word in words)


def _in_double_quotes(word: str) -> str:
    return '"{}"'.format(re.sub(r'(\\*)("|$)', r'\1\1\2\2', word))


def percent(share: float) -> str:
    """Return a share in whole percent, or to one decimal under a tenth. Only none at all is 0%."""
    if 0 < share < 0.0005:
        return '<0.1%'
    return f'{100 * share:.1f}%' if 0 < share < 0.0995 else f'{share:.0%}'


def plural(count: int, noun: str) -> str:
    return f'{count} {noun}{"" if count == 1 else "s"}'
