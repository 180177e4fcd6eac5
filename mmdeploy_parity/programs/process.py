"""Call a program's function in a process of its own, where it can crash or hang at no cost to the run."""

from __future__ import annotations

import ast
import json
import queue
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from abc import ABC, abstractmethod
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
from mmdeploy_parity.programs.listener import Listener, Reply, Request
from mmdeploy_parity.programs.worker import kill_all
from mmdeploy_parity.settings import Precision
from mmdeploy_parity.upstream.site.parity_stand_in import onnxruntime_watch

_WORKER = Path(__file__).with_name('worker.py')
_MAX_CRASHES = 3
_ENTRY = re.compile(r'(?P<file>.+?):(?P<function>(?P<first>[^\W\d]\w*)(?P<arguments>\(.*\))?(\.[^\W\d]\w*)*)')

T = TypeVar('T')


class ProgramStoppedError(ParityError):
    """A program cannot be loaded, hangs or keeps crashing, so there is no point in giving it another image."""


@dataclass(frozen=True)
class Entry:
    """A function, a class or a method in a file."""

    file: Path
    function: str

    @classmethod
    def parse(cls, text: str) -> Entry:
        """Read ``FILE.py:FUNCTION``, and refuse what can be seen to be wrong without running it."""
        form = _ENTRY.fullmatch(text)
        if not form or not _are_literals(form['arguments'] or '()'):
            raise InputError(
                '--app takes FILE.py:FUNCTION, FILE.py:CLASS or FILE.py:CLASS.METHOD, such as my_app.py:detect or '
                f'"my_app.py:Detector(\'model.rknn\').detect", not {text}'
            )
        name, function, first = form['file'], form['function'], form['first']
        file = require_file(name, 'application')
        source = read_text(file)
        if not re.search(rf'\b{first}\b|import\s+\*', source):
            defined = ', '.join(re.findall(r'^(?:def|class) (\w+)', source, re.M)) or 'none'
            raise InputError(f'{name} has no function {first}. Its functions and classes are: {defined}.')
        return cls(file, function)

    def __str__(self) -> str:
        return f'{self.file.name}:{self.function}'


def _are_literals(arguments: str) -> bool:
    try:
        call: Any = ast.parse(f'f{arguments}', mode='eval').body
        for value in (*call.args, *(keyword.value for keyword in call.keywords)):
            ast.literal_eval(value)
    except (SyntaxError, ValueError, AttributeError):
        return False
    return isinstance(call.func, ast.Name)


class SessionCall(NamedTuple):
    """A program's call of a model. The tensors are by name, and there only if they were asked for.

    Attributes:
        precision: That of an RKNN model.
    """

    model: Path | None
    line: int | None
    inputs: dict[str, np.ndarray]
    outputs: dict[str, np.ndarray]
    precision: Precision | None = None


class StandIn(ABC):
    """Answers a program's calls of a runtime that this machine cannot run.

    Attributes:
        calls: The runs of a model that it has served. Their reader empties the list.
    """

    calls: list[SessionCall]

    @abstractmethod
    def answer(self, request: Request) -> Reply: ...

    @abstractmethod
    def close(self) -> None: ...


class ProgramAnswer(NamedTuple):
    detections: Detections
    calls: list[SessionCall]


class ProgramProcess:
    """Starts at the first call, and again after a crash. What the program prints goes to standard error.

    Args:
        title: What messages call the program.
        seconds: The most that loading it, or one call, may take. The stand-in's time does not count.
        stand_in: Takes the place of Rockchip's packages, and is closed with the process.
    """

    def __init__(
        self, entry: Entry, title: str, seconds: float, *, watches: bool = True, stand_in: StandIn | None = None
    ):
        self.entry = entry
        self._stand_in = stand_in
        self._listener = stand_in and Listener(stand_in.answer)
        self._title = title
        self._seconds = seconds
        self._watcher = onnxruntime_watch.__file__ if watches else None
        self._scratch = tempfile.TemporaryDirectory(prefix='mmdeploy_parity_')
        self._popen: subprocess.Popen | None = None
        self._replies: queue.Queue[Any] = queue.Queue()
        self._crashes = 0

    def __enter__(self) -> ProgramProcess:
        return self

    def __exit__(self, *_: object) -> None:
        self._end()
        if self._stand_in and self._listener:
            self._listener.close()
            self._stand_in.close()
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
        return ProgramAnswer(found, self._served(tensors=tensors) or calls)

    def call_for_arrays(self, image: Path, *more: Any) -> tuple[dict[str, np.ndarray], list[Path | None]]:
        """Return a result that is no detections, and the model of each of the program's calls of one."""
        if self._popen is None:
            self._start()
        file = Path(self._scratch.name, 'arrays.npz')
        request = dict(do='call_for_arrays', arguments=[str(image), *more], arrays_file=str(file))
        calls = self._ask(request, f'On {image.name}')['calls']
        models = [absolute(call['model']) if call['model'] else None for call in calls]
        with np.load(file) as stored:
            return dict(stored), [call.model for call in self._served(tensors=False)] or models

    def _served(self, *, tensors: bool) -> list[SessionCall]:
        calls = self._stand_in.calls if self._stand_in else []
        return [call if tensors else call._replace(inputs={}, outputs={}) for call in calls]

    def _start(self) -> None:
        command = [sys.executable, '-B', str(_WORKER)]
        self._replies, environment = queue.Queue(), None
        if self._listener:
            self._listener.waiting, environment = self._replies, self._listener.environment()
        self._popen = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
        )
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
        if self._stand_in:
            self._stand_in.calls.clear()
        with suppress(OSError):  # A dead process is reported below.
            print(json.dumps(request), file=popen.stdin, flush=True)
        try:
            line = self._next_line()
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

    def _next_line(self) -> str:
        """Wait for the program's reply, and serve its calls of the stand-in meanwhile."""
        left = self._seconds
        while True:
            start = time.monotonic()
            item = self._replies.get(timeout=max(left, 0))
            if isinstance(item, str):
                return item
            left -= time.monotonic() - start
            assert self._listener
            self._listener.serve(item)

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
