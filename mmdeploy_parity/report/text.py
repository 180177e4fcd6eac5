"""Small helpers for text that people read."""

from __future__ import annotations

import re

# Control characters, lone surrogates, and the marks that reverse the text around them.
_UNPRINTABLE = re.compile('[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff\u202a-\u202e\u2066-\u2069]')


def printable(text: str) -> str:
    """Spell out the characters with which a file's name could drive a terminal or break XML."""
    return _UNPRINTABLE.sub(lambda match: match.group().encode('unicode_escape').decode(), text)


def plural(count: int, noun: str) -> str:
    return f'{count} {noun}{"" if count == 1 else "s"}'
