"""Run a script in a process of its own, serve it until it ends, and leave no process behind."""

from __future__ import annotations

import queue
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from mmdeploy_parity.errors import InputError
from mmdeploy_parity.files import absolute, require_file
from mmdeploy_parity.programs.listener import Listener
from mmdeploy_parity.runtimes.script.watcher import EndlessLoopError, Watcher
from mmdeploy_parity.upstream.site.parity_stand_in.link import FOLDER

_PYTHON = re.compile(r'python[\d.]*(\.exe)?')
# With -E, -I or -S Python would not load the stand-in, and the real toolkit could reach a device.
_HARMLESS_FLAGS = re.compile(r'-[uBOq]+')
_POLL_SECONDS = 0.05
_LINES_SHOWN = 16
_STACK_START = re.compile(r'^(Traceback \(most|Current thread 0x|Stack \(most)', re.M)
# A frame of a traceback has its place, and then its source in lines that are indented further.
_OWN_FRAME = re.compile(rf'^  File "{re.escape(FOLDER)}.*\n(    .*\n)*', re.M)


@dataclass(frozen=True)
class Command:
    """A script with its interpreter and its arguments."""

    words: Sequence[str]
    script: Path

    @classmethod
    def parse(cls, words: Sequence[str]) -> Command:
        """Read ``SCRIPT.py ARG ...``, with or without ``python`` before it."""
        python, rest, flags = sys.executable, list(words), []
        if rest and _PYTHON.fullmatch(Path(rest[0]).name):
            python = shutil.which(rest.pop(0)) or ''
            if not python:
                raise InputError(f'There is no interpreter {words[0]}. Leave it out to use this one.')
        while rest and _HARMLESS_FLAGS.fullmatch(rest[0]):
            flags.append(rest.pop(0))
        if not rest or rest[0].startswith('-'):
            raise InputError('Give a Python script and its arguments, as in: mmdeploy-parity run -- convert.py a.onnx')
        return cls([str(absolute(python)), *flags, *rest], require_file(rest[0], 'script'))


@dataclass(frozen=True)
class Ending:
    """How a script has ended.

    Attributes:
        failure: What went wrong, as the rest of a sentence about the script. It is empty if nothing did.
        loop: Why a script that would have run for ever was stopped.
        last_words: Its traceback, or else the last lines that it printed.
    """

    failure: str = ''
    loop: str = ''
    last_words: str = ''


def run_script(command: Command, watcher: Watcher, output: Path, seconds: float) -> Ending:
    """Raises `InputError` for a call that cannot be served.

    Args:
        output: Gets all that the script prints.
        seconds: How long it may go without building, reading or feeding anything new.
    """
    with closing(Listener(watcher.answer)) as listener, open(output, 'wb') as stream:
        environment = listener.environment(watches=True)
        popen = subprocess.Popen(command.words, stdin=subprocess.DEVNULL, stdout=stream, stderr=stream, env=environment)
        try:
            hangs = _serve(popen, listener, watcher, seconds)
        except EndlessLoopError as error:
            return Ending(loop=str(error))
        finally:
            popen.kill()
            popen.wait()
    if hangs:
        failure = (
            f'built, read and fed nothing new for {seconds:g} s, and was stopped. If it is only slow, raise '
            '--script-seconds'
        )
    elif popen.returncode < 0:
        failure = f'crashed ({signal.strsignal(-popen.returncode)})'
    else:
        failure = f'exited with code {popen.returncode}' if popen.returncode else ''
    return Ending(failure, last_words=_last_words(output.read_text(encoding='utf-8', errors='replace')))


def _serve(popen: subprocess.Popen, listener: Listener, watcher: Watcher, seconds: float) -> bool:
    """Return whether the script hangs."""
    progress, since = watcher.progress, time.monotonic()
    while popen.poll() is None:
        if time.monotonic() - since > seconds:
            _ask_for_stack(popen)
            return True
        try:
            listener.serve(listener.waiting.get(timeout=_POLL_SECONDS))
        except queue.Empty:
            continue
        if watcher.progress != progress:
            progress, since = watcher.progress, time.monotonic()
    return False


def _ask_for_stack(popen: subprocess.Popen) -> None:
    if sys.platform != 'win32':
        popen.send_signal(signal.SIGABRT)
        with suppress(subprocess.TimeoutExpired):
            popen.wait(timeout=2)


def _last_words(printed: str) -> str:
    starts = [found.start() for found in _STACK_START.finditer(printed)]
    if starts:
        printed = _OWN_FRAME.sub('', printed[starts[-1] :]).partition('\nExtension modules:')[0]
    return '\n'.join(line[:300] for line in printed.strip().splitlines()[-_LINES_SHOWN:])
