"""The errors this package raises. Their messages are written for the user and say what to do."""

from __future__ import annotations

import difflib
import errno
import re
import sys
import traceback
from collections.abc import Iterable

_COLOUR_CODE = re.compile(r'\x1b\[[0-9;]*m')


class ParityError(Exception):
    """Base class of every error raised on purpose."""


class InputError(ParityError):
    """A file, argument or setting cannot be used. The command line exits with 2."""


class UnusableSampleError(InputError):
    """One sample cannot be read or prepared. A run goes on without it, and names it."""

    def __init__(self, message: str, reason: str):
        super().__init__(message)
        self.reason = reason


class ConversionError(ParityError):
    """The exporter or a backend's converter failed."""


class RunnerError(ParityError):
    """A model could not be loaded or run."""


class MalformedOutputError(RunnerError):
    """The converted model ran, but its outputs do not have the form that its post-processing reads."""


class MissingOperatorError(RunnerError):
    """ONNX Runtime lacks an operator of the model, and no library that mmdeploy has for it would help."""

    def __init__(self, message: str, operator: str):
        super().__init__(message)
        self.operator = operator


class PlaceholderError(RunnerError):
    """One of mmdeploy's rewriters gives random numbers in PyTorch, so the rewritten model is no evidence."""


class ToolkitError(RunnerError):
    """The RKNN toolkit refused a call, crashed or hung."""


def log_error(error: BaseException) -> None:
    """Print a traceback to standard error, which a run sends to its log."""
    traceback.print_exception(type(error), error, error.__traceback__, file=sys.stderr)


class UnwritableError(ParityError):
    """A deployment has a step that the NumPy program lacks. The message names it."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence naming the choices nearest to ``word``, or all of them if none is near."""
    choices = sorted(choices)
    nearest = difflib.get_close_matches(word, choices, n=3, cutoff=0.6)
    if nearest:
        return f'Did you mean {" or ".join(map(repr, nearest))}?'
    return f'The choices are: {", ".join(choices)}.'


def describe(error: BaseException) -> str:
    """Return one short line about any exception. The traceback belongs in the log."""
    text = ' '.join(_COLOUR_CODE.sub('', str(error)).split())
    if isinstance(error, ParityError):
        return text
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        where = f' (writing {error.filename})' if error.filename else ''
        return f'The disk is full{where}. Free some space and run again.'
    if len(text) > 400:
        text = f'{text[:400]}...'
    return f'{type(error).__name__}: {text}' if text else type(error).__name__
