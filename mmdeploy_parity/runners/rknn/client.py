"""Start the toolkit's worker process, call it, and turn each way it can die into an error."""

from __future__ import annotations

import json
import queue
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from mmdeploy_parity.errors import InputError, ToolkitError
from mmdeploy_parity.files import absolute

# Calibrating a large model with the slowest algorithm takes hours.
BUILD_SECONDS = 6 * 3600.0
CALL_SECONDS = 1800.0

_WORKER = Path(__file__).with_name('worker.py')


class Worker:
    """A toolkit process with a scratch folder of its own. What it prints goes to this process's standard error.

    Args:
        python: The interpreter that has the toolkit. By default this one.
        patience: The most seconds that any one call may take.
    """

    def __init__(self, python: Path | None = None, *, patience: float = BUILD_SECONDS):
        self.patience = patience
        # The worker starts in another folder. A bare name is sought on PATH.
        self._python = str(absolute(shutil.which(python) or python)) if python else sys.executable
        self._scratch = tempfile.TemporaryDirectory(prefix='mmdeploy_parity_rknn_')
        self.folder = Path(self._scratch.name)
        try:
            self._process = subprocess.Popen(
                [self._python, str(_WORKER)], cwd=self.folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
            )
        except OSError as error:
            self._scratch.cleanup()
            raise InputError(f'Cannot start {self._python} for the RKNN toolkit: {error.strerror}.') from None
        self._replies: queue.Queue[str | None] = queue.Queue()
        threading.Thread(target=_forward_lines, args=(self._process.stdout, self._replies), daemon=True).start()

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def call(self, name: str, *, seconds: float = CALL_SECONDS, **arguments: Any) -> Any:
        """Call a method of ``worker.Toolkit``, and wait at most ``seconds`` for it."""
        seconds = min(seconds, self.patience)
        # A dead worker is reported below, with the way it died.
        with suppress(OSError, ValueError):
            print(json.dumps({'call': name, 'arguments': arguments}), file=self._process.stdin, flush=True)
        try:
            line = self._replies.get(timeout=seconds)
        except queue.Empty:
            self._process.kill()
            raise ToolkitError(f'The RKNN toolkit hung in "{name}" and was stopped after {seconds:g} s.') from None
        if line is None:
            self._replies.put(None)
            raise ToolkitError(f'The RKNN toolkit {_describe_exit(self._process.wait())} in "{name}".')
        reply = json.loads(line)
        if reply.get('absent'):
            raise InputError(
                f'{self._python} cannot import the RKNN toolkit ({reply["error"]}). Install rknn-toolkit2, or name '
                'an interpreter that has it with --rknn-python.'
            )
        if 'error' in reply:
            raise ToolkitError(f'The RKNN toolkit failed in "{name}": {reply["error"][:600]}')
        return reply['result']

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        with suppress(OSError):
            self._process.stdin.close()  # type: ignore[union-attr]
        self._scratch.cleanup()


def _forward_lines(stream: IO[str], lines: queue.Queue[str | None]) -> None:
    with stream:
        for line in stream:
            if line.startswith('{'):  # An interpreter's start-up code may print too.
                lines.put(line)
    lines.put(None)


def _describe_exit(code: int) -> str:
    return f'crashed ({signal.strsignal(-code)})' if code < 0 else f'exited with code {code}'
