"""Find out what an interpreter can import, without importing any of it here: a broken package can crash."""

from __future__ import annotations

import json
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from mmdeploy_parity.errors import InputError
from mmdeploy_parity.report.text import shell_command

_PROBE = Path(__file__).with_name('probe.py')
_SECONDS = 600


@dataclass(frozen=True)
class Import:
    """How importing a module went. With no ``error``, it worked."""

    version: str | None = None
    error: str | None = None
    absent: bool = False


@dataclass
class Environment:
    """An interpreter, the versions of its packages by pip's names, and the imports that were tried in it."""

    python: str
    versions: dict[str, str] = field(default_factory=dict)
    imports: dict[str, Import] = field(default_factory=dict)

    def has(self, package: str, versions: str = '') -> bool:
        """Whether a package is installed, at one of ``versions``, such as ``'>=1.2,<2'``."""
        try:
            return Version(self.versions[package]).base_version in SpecifierSet(versions)
        except (KeyError, InvalidVersion):
            return False

    def fails(self, module: str, words: str = '') -> bool:
        """Whether a module is there but cannot be imported, with ``words`` in the error."""
        result = self.imports.get(module, Import())
        return result.error is not None and not result.absent and words in result.error

    def pip(self, arguments: str) -> str:
        """Return a pip command for this interpreter, to paste into a shell."""
        return f'{shell_command([self.python])} -m pip {arguments}'


def inspect(python: str, modules: Sequence[str] = ()) -> Environment:
    """Try the imports in a process of ``python``, and go on in a new one after each crash."""
    environment, waiting = Environment(python), list(modules)
    while True:
        environment.versions, *answers = _ask(python, waiting)
        for answer in answers:
            environment.imports[waiting.pop(0)] = Import(**answer)
        if waiting:
            environment.imports[waiting.pop(0)] = Import(error='the interpreter crashed or hung')
        if not waiting:
            return environment


def _ask(python: str, modules: Sequence[str]) -> list[dict]:
    command = [python, str(_PROBE), *modules]
    try:
        output = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS).stdout
    except subprocess.TimeoutExpired as error:
        output = error.stdout or b''
    except OSError as error:
        raise InputError(f'Cannot start {python}: {error.strerror}.') from None
    # An interpreter's start-up code may print too.
    answers = [json.loads(line) for line in output.splitlines() if line.startswith(b'{"')]
    if not answers:
        raise InputError(f'{python} is not a working interpreter of Python 3.8 or later.')
    return answers
