"""Call a program's function in a process of its own, where it can crash or hang at no cost to the run."""

from __future__ import annotations

import json
import queue
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Generic, NamedTuple, TypeVar

import numpy as np
import psutil

from mmdeploy_parity.detections import Detections, Mask
from mmdeploy_parity.errors import InputError, ParityError, RunnerError
from mmdeploy_parity.files import absolute, read_text, require_file
from mmdeploy_parity.programs.worker import kill_all
from mmdeploy_parity.upstream import onnxruntime_watch

_WORKER = Path(__file__).with_name('worker.py')
_MAX_CRASHES = 3

T = TypeVar('T')


class ProgramStoppedError(ParityError):
    """A program cannot be loaded, hangs or keeps crashing, so there is no point in giving it another image."""


@dataclass(frozen=True)
class Entry:
    """A function in a file."""

    file: Path
    function: str

    @classmethod
    def parse(cls, text: str) -> Entry:
        """Read ``FILE.py:FUNCTION``, and refuse what can be seen to be wrong without running it."""
        name, _, function = text.rpartition(':')
        if not name or not function.isidentifier():
            raise InputError(f'--app takes FILE.py:FUNCTION, such as my_app.py:detect, not {text}')
        file = require_file(name, 'application')
        source = read_text(file)
        if not re.search(rf'\b{function}\b|import\s+\*', source):
            defined = ', '.join(re.findall(r'^def (\w+)', source, re.M)) or 'none'
            raise InputError(f'{name} has no function {function}. Its functions are: {defined}.')
        return cls(file, function)

    def __str__(self) -> str:
        return f'{self.file.name}:{self.function}'


class SessionCall(NamedTuple):
    """A program's call of ONNX Runtime. The tensors are by name, and there only if they were asked for."""

    model: Path | None
    line: int | None
    inputs: dict[str, np.ndarray]
    outputs: dict[str, np.ndarray]


class ProgramAnswer(NamedTuple):
    detections: Detections
    calls: list[SessionCall]


class ProgramProcess:
    """Starts at the first call, and again after a crash. What the program prints goes to standard error.

    Args:
        title: What messages call the program.
        seconds: The most that loading it, or one call, may take.
    """

    def __init__(self, entry: Entry, title: str, seconds: float, *, watches: bool = True):
        self.entry = entry
        self._title = title
        self._seconds = seconds
        self._watcher = onnxruntime_watch.__file__ if watches else None
        self._scratch = tempfile.TemporaryDirectory(prefix='mmdeploy_parity_')
        self._popen: subprocess.Popen | None = None
        self._replies: queue.Queue[str] = queue.Queue()
        self._crashes = 0

    def __enter__(self) -> ProgramProcess:
        return self

    def __exit__(self, *_: object) -> None:
        self._end()
        self._scratch.cleanup()

    def call(self, image: Path, *more: str, masks: bool = False, tensors: bool = False) -> ProgramAnswer:
        if self._popen is None:
            self._start()
        file = Path(self._scratch.name, 'arrays.npz')
        request = dict(do='call', arguments=[str(image), *more], arrays_file=str(file), masks=masks, tensors=tensors)
        reply = self._ask(request, f'On {image.name}')
        with np.load(file) as stored:
            arrays = dict(stored)
        found = Detections(
            arrays['boxes'].astype(np.float32),
            arrays['scores'].astype(np.float32),
            arrays['labels'].astype(np.int64),
            tuple(map(Mask.from_bitmap, arrays['masks'])) if 'masks' in arrays else None,
        )
        inputs, outputs = _named(arrays, 'input '), _named(arrays, 'output ')
        models = [absolute(call['model']) if call['model'] else None for call in reply['calls']]
        calls = [SessionCall(model, call['line'], inputs, outputs) for model, call in zip(models, reply['calls'])]
        return ProgramAnswer(found, calls)

    def call_for_arrays(self, image: Path, *more: Any) -> tuple[dict[str, np.ndarray], list[Path | None]]:
        """Return a result that is no detections, and the model of each of the program's calls of ONNX Runtime."""
        if self._popen is None:
            self._start()
        file = Path(self._scratch.name, 'arrays.npz')
        request = dict(do='call_for_arrays', arguments=[str(image), *more], arrays_file=str(file))
        calls = self._ask(request, f'On {image.name}')['calls']
        with np.load(file) as stored:
            return dict(stored), [absolute(call['model']) if call['model'] else None for call in calls]

    def _start(self) -> None:
        command = [sys.executable, '-B', str(_WORKER)]
        self._popen = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self._replies = queue.Queue()
        threading.Thread(target=_forward, args=(self._popen.stdout, self._replies), daemon=True).start()
        file, function = self.entry.file, self.entry.function
        request = dict(do='load', file=str(file), source=read_text(file), function=function, watcher=self._watcher)
        try:
            self._ask(request, 'While it was loaded')
        except RunnerError as error:
            self._end()
            raise ProgramStoppedError(str(error)) from None

    def _ask(self, request: dict[str, Any], when: str) -> dict[str, Any]:
        popen: Any = self._popen
        with suppress(OSError):  # A dead process is reported below.
            print(json.dumps(request), file=popen.stdin, flush=True)
        try:
            line = self._replies.get(timeout=self._seconds)
        except queue.Empty:
            self._end()
            raise ProgramStoppedError(
                f'{when}, {self._title} gave no answer in {self._seconds:g} s, and was stopped. If it is only slow, '
                'raise app_seconds in parity_config.'
            ) from None
        if not line:
            code = popen.wait()
            self._end()
            self._crashes += 1
            ending = f'crashed ({signal.strsignal(-code)})' if code < 0 else f'ended its process with code {code}'
            kind = RunnerError if self._crashes < _MAX_CRASHES else ProgramStoppedError
            raise kind(f'{when}, {self._title} {ending}.')
        reply = json.loads(line)
        if 'error' in reply:
            raise RunnerError(f'{when}, {self._title} {reply["error"].rstrip(".")}.')
        return reply

    def _end(self) -> None:
        popen: Any = self._popen
        self._popen = None
        if popen:
            started = psutil.Process(popen.pid).children(recursive=True) if popen.poll() is None else []
            popen.kill()
            kill_all(started)
            popen.wait()
            with suppress(OSError):
                popen.stdin.close()


class EarlyCall(Generic[T]):
    """Calls a program on the first sample at once, and hands that very outcome out when the sample's turn comes.

    A program can go wrong on its first call alone, which for a command-line program is every call.

    Attributes:
        answer: That of the first call, unless it failed.
    """

    def __init__(self, call: Callable[[Any], T], first: Any):
        self._call = call
        self._waiting = first
        self._error: RunnerError | None = None
        self.answer: T | None = None
        try:
            self.answer = call(first)
        except RunnerError as error:
            self._error = error

    def __call__(self, sample: Any) -> T:
        if sample != self._waiting:
            return self._call(sample)
        self._waiting = None
        if self.answer is None:
            raise self._error or RunnerError('The program gave no answer.')
        return self.answer


def _named(arrays: dict[str, np.ndarray], prefix: str) -> dict[str, np.ndarray]:
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


def _forward(stream: IO[str], lines: queue.Queue[str]) -> None:
    with stream:
        for line in stream:
            if line.startswith('{'):  # An interpreter's start-up code may print too.
                lines.put(line)
    lines.put('')
