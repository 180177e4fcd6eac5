"""Start the toolkit's worker process, call it, and turn each way it can die into an error."""

from __future__ import annotations

import json
import math
import os
import queue
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from mmdeploy_parity.errors import InputError, ToolkitError
from mmdeploy_parity.files import absolute
from mmdeploy_parity.runtimes.rknn.toolkit.worker import REPLY_MARK

# Calibrating a large model with the slowest algorithm takes hours.
BUILD_SECONDS = 6 * 3600.0
CALL_SECONDS = 1800.0

_WORKER = Path(__file__).with_name('worker.py')
_OPSET_REFUSAL = re.compile(r'onnx opset \d+, need <= (\d+)')
_RULES_HINT = re.compile(r'disable_rules=\[([^\]]+)\]')
# A row of the table of compiled operators, which a verbose build prints. The cycles come before the kilobytes.
_OPERATOR_ROW = re.compile(r'\] \d+ +\w+ +\w+ +[CGN]PU .* \d+/\d+/\d+ +(?:\S*%\S* +)*(\d+) ')


class RuleError(ToolkitError):
    """The toolkit crashed in its graph optimiser, and its log names the rules to switch off."""

    def __init__(self, message: str, rules: list[str]):
        super().__init__(f'{message.rstrip(".")}. Its log names a way round: add disable_rules={rules} to its config.')
        self.rules = rules


class OpsetError(ToolkitError):
    """The toolkit refuses the model's opset, and names the highest that it takes."""

    def __init__(self, message: str, highest: int):
        super().__init__(message)
        self.highest = highest


class _Process:
    """The worker's process, its scratch folder, the lines that it has replied, and the rules that its log blames."""

    def __init__(self, python: str):
        self.python = python
        self.scratch = tempfile.TemporaryDirectory(prefix='mmdeploy_parity_rknn_')
        try:
            self.popen = subprocess.Popen(
                [python, '-u', str(_WORKER)],
                cwd=self.scratch.name,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors='replace',
            )
        except OSError as error:
            self.scratch.cleanup()
            raise InputError(f'Cannot start {python} for the RKNN toolkit: {error.strerror}.') from None
        self.replies: queue.Queue[str | None] = queue.Queue()
        self.blamed_rules: list[str] = []
        self.kilobytes: list[int] = []
        threading.Thread(target=self._read_output, daemon=True).start()

    def _read_output(self) -> None:
        with self.popen.stdout as stream:  # type: ignore[union-attr]
            for line in stream:
                logged, is_reply, reply = line.partition(REPLY_MARK)
                for hint in _RULES_HINT.findall(logged):
                    self.blamed_rules += re.findall(r'\w+', hint)
                self.kilobytes += map(int, _OPERATOR_ROW.findall(logged))
                with suppress(OSError):  # A full disk must not cost the reply.
                    os.write(2, logged.encode(errors='replace'))
                if is_reply:
                    self.replies.put(reply)
        self.replies.put(None)

    def failure(self, message: str) -> ToolkitError:
        if refusal := _OPSET_REFUSAL.search(message):
            return OpsetError(message, int(refusal[1]))
        rules = list(dict.fromkeys(self.blamed_rules))
        return RuleError(message, rules) if rules else ToolkitError(message)

    def end(self) -> None:
        self.popen.kill()
        self.popen.wait()
        with suppress(OSError):
            self.popen.stdin.close()  # type: ignore[union-attr]
        self.scratch.cleanup()


_spares: ContextVar[list[_Process] | None] = ContextVar('spare workers', default=None)


@contextmanager
def reusing_workers() -> Iterator[None]:
    """Let a closed worker's process serve the next worker, since importing the toolkit takes seconds."""
    if _spares.get() is not None:
        yield
        return
    spares: list[_Process] = []
    token = _spares.set(spares)
    try:
        yield
    finally:
        _spares.reset(token)
        for process in spares:
            process.end()


def _take_process(python: str) -> _Process:
    spares = _spares.get() or []
    for process in spares:
        if process.python == python and process.popen.poll() is None:
            spares.remove(process)
            return process
    return _Process(python)


class Worker:
    """A toolkit process with a scratch folder of its own. What it prints goes to this process's standard error.

    Args:
        python: The interpreter that has the toolkit. By default this one.

    Attributes:
        patience: The most seconds that any one call may take.
        deadline: The time, on the clock of `time.monotonic`, at which any call is given up.
    """

    def __init__(self, python: Path | None = None):
        self.patience = BUILD_SECONDS
        self.deadline = math.inf
        # The worker starts in another folder. A bare name is sought on PATH.
        self._process = _take_process(str(absolute(shutil.which(python) or python)) if python else sys.executable)
        self.folder = Path(self._process.scratch.name)
        self._sound, self._closed, self._is_used = True, False, False

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def call(self, name: str, *, seconds: float = CALL_SECONDS, **arguments: Any) -> Any:
        """Call a method of ``worker.Toolkit``, and wait at most ``seconds`` for it."""
        if self._closed:
            raise ToolkitError(f'The RKNN toolkit was closed before "{name}".')
        popen, replies = self._process.popen, self._process.replies
        seconds = max(min(seconds, self.patience, self.deadline - time.monotonic()), 0)
        was_sound, self._sound = self._sound, False
        self._process.blamed_rules.clear()
        self._process.kilobytes.clear()
        # A dead worker is reported below, with the way it died.
        with suppress(OSError, ValueError):
            print(json.dumps({'call': name, 'arguments': arguments}), file=popen.stdin, flush=True)
        try:
            line = replies.get(timeout=seconds)
        except queue.Empty:
            popen.kill()
            raise ToolkitError(f'The RKNN toolkit hung in "{name}" and was stopped after {seconds:g} s.') from None
        if line is None:
            replies.put(None)
            raise self._process.failure(f'The RKNN toolkit {_describe_exit(popen.wait())} in "{name}".')
        reply = json.loads(line)
        if reply.get('absent'):
            raise InputError(
                f'{self._process.python} cannot import the RKNN toolkit ({reply["error"]}). '
                'Run mmdeploy-parity install-rknn, or name an interpreter that has it with --rknn-python.'
            )
        if 'error' in reply:
            raise self._process.failure(f'The RKNN toolkit failed in "{name}": {reply["error"][:600]}')
        self._sound, self._is_used = was_sound, True
        return reply['result']

    @property
    def traffic_bytes(self) -> int | None:
        """The memory traffic of one inference, if the compiler printed its estimate in the latest call."""
        return 1024 * sum(self._process.kilobytes) if self._process.kilobytes else None

    def close(self) -> None:
        """End the process, or leave it for the next worker if every call has gone well."""
        if self._closed:
            return
        spares = _spares.get()
        if self._sound and self._is_used and spares is not None:
            self.deadline = math.inf
            with suppress(ToolkitError):  # The worker is then no longer sound, and is ended.
                self.call('release')
        self._closed = True
        if self._sound and spares is not None:
            spares.append(self._process)
        else:
            self._process.end()


class SpareWorker:
    """The worker of a series of experiments. It starts when it is needed, and again after it has died."""

    def __init__(self, python: Path | None):
        self._python = python
        self._worker: Worker | None = None

    def take(self, *, deadline: float = math.inf, patience: float = BUILD_SECONDS) -> Worker:
        """Return the worker for a new build, which ends the one that it holds."""
        self._worker = self._worker or Worker(self._python)
        self._worker.deadline, self._worker.patience = deadline, patience
        return self._worker

    def close(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = None


def _describe_exit(code: int) -> str:
    return f'crashed ({signal.strsignal(-code)})' if code < 0 else f'exited with code {code}'
