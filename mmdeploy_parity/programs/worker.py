"""The process in which a program's function runs. It is started by its path, and imports nothing of this package.

Each line of standard input is a request in JSON, and is answered by one. Arrays go through a file.
"""

from __future__ import annotations

import inspect
import json
import os
import queue
import runpy
import sys
import threading
import traceback
import types
from collections.abc import Mapping
from contextlib import suppress
from typing import IO, Any

import numpy as np
import psutil

FORM = 'dict(boxes=, scores=, labels=), with boxes as rows of x1, y1, x2, y2'

_SAVEZ_ARGUMENTS = ('file', 'allow_pickle')


class WrongResultError(Exception):
    pass


class Host:
    """Loads the function, and calls it while it watches ONNX Runtime."""

    def __init__(self) -> None:
        self._file = ''
        self._function: Any = None
        self._calls: list[tuple[dict, dict]] = []

    def load(self, file: str, source: str, function: str, watcher: str | None) -> dict:
        self._file = file
        sys.argv = [file]
        sys.path.insert(0, os.path.dirname(file))
        if watcher:
            runpy.run_path(watcher)['watch_sessions'](self._record)
        module = types.ModuleType(os.path.splitext(os.path.basename(file))[0])
        module.__file__ = file
        sys.modules.setdefault(module.__name__, module)
        exec(compile(source, file, 'exec'), vars(module))
        self._function = find_callable(module, function)
        return {}

    def call(self, arguments: list[str], arrays_file: str, masks: bool, tensors: bool) -> dict:
        self._calls.clear()
        arrays = read_result(self._function(*arguments), masks)
        if tensors and len(self._calls) == 1:
            arrays.update(self._calls[0][1])
        np.savez(arrays_file, **arrays)
        return {'calls': [facts for facts, _ in self._calls]}

    def call_for_arrays(self, arguments: list, arrays_file: str) -> dict:
        self._calls.clear()
        np.savez(arrays_file, **read_arrays(self._function(*arguments)))
        return {'calls': [facts for facts, _ in self._calls]}

    def describe(self, error: BaseException) -> str:
        if isinstance(error, WrongResultError):
            return f'{error}. It must return {FORM}'
        if isinstance(error, SystemExit) and 'argparse' in sys.modules and self._function is None:
            return 'read its command line and exited. To check a whole script, use: mmdeploy-parity run -- SCRIPT.py'
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == self._file]
        place = f' in line {lines[-1]}' if lines else ''
        return f'raised {type(error).__name__}{place}: {" ".join(str(error).split())[:400]}'

    def _record(self, session: Any, feed: dict, outputs: dict, stack: list) -> None:
        lines = [frame.lineno for frame in stack if frame.filename == self._file]
        facts = dict(model=getattr(session, '_model_path', None), line=lines[0] if lines else None)
        # Copies, since the program may go on to work in place.
        arrays = {f'input {name}': np.array(value) for name, value in feed.items()}
        arrays.update({f'output {name}': np.array(value) for name, value in outputs.items()})
        self._calls.append((facts, {name: array for name, array in arrays.items() if array.dtype != object}))


def find_callable(module: types.ModuleType, path: str) -> Any:
    """Follow a path such as ``Detector('model.rknn').detect``. A class on the way is made with no arguments."""
    head, closing, tail = path.rpartition(')')
    found: Any = eval(head + closing, vars(module)) if closing else module  # The arguments are known to be literals.
    for name in filter(None, tail.split('.')):
        needs_instance = inspect.isclass(found) and inspect.isfunction(inspect.getattr_static(found, name, None))
        found = getattr(instance_of(found) if needs_instance else found, name)
    found = instance_of(found) if inspect.isclass(found) else found
    if not callable(found):
        methods = [name for name, _ in inspect.getmembers(found, inspect.ismethod) if not name.startswith('_')]
        raise TypeError(f'{path} cannot be called. Name one of its methods after a dot: {", ".join(methods)}')
    return found


def instance_of(kind: type) -> Any:
    try:
        inspect.signature(kind).bind()
    except TypeError as error:
        raise TypeError(f'{kind.__name__} is {error}. Write the arguments after its name, in brackets') from None
    return kind()


def read_result(result: Any, masks: bool) -> dict[str, Any]:
    if not isinstance(result, Mapping):
        raise WrongResultError('returned None' if result is None else f'returned a {type(result).__name__}')
    boxes, scores, labels = (read_numbers(result, key) for key in ('boxes', 'scores', 'labels'))
    if boxes.size and (boxes.shape[-1:] != (4,) or boxes.size != 4 * scores.size):
        raise WrongResultError(f'returned boxes of the shape {list(boxes.shape)} with {scores.size} scores')
    if not boxes.size / 4 == scores.size == labels.size:
        raise WrongResultError(f'returned {boxes.size // 4} boxes, {scores.size} scores and {labels.size} labels')
    if not np.isfinite(labels).all() or (labels != np.rint(labels)).any():
        raise WrongResultError('returned labels that are not whole numbers')
    arrays = dict(boxes=boxes.reshape(-1, 4), scores=scores.ravel(), labels=labels.ravel())
    return {**arrays, 'masks': result['masks']} if masks and result['masks'] is not None else arrays


def read_arrays(result: Any) -> dict[str, Any]:
    """Return the numbers that a program gave, whatever they mean. The task says what is wrong with them."""
    arrays = {}
    for key, value in result.items() if isinstance(result, Mapping) else [('result', result)]:
        try:
            array = np.asarray(value.detach().cpu() if hasattr(value, 'detach') else value)
        except (TypeError, ValueError):
            continue
        if array.dtype.kind in 'fiub' and str(key).isidentifier() and key not in _SAVEZ_ARGUMENTS:
            arrays[key] = array
    return arrays


def read_numbers(result: Mapping, key: str) -> np.ndarray:
    if result.get(key) is None:
        raise WrongResultError(f'returned no {key!r}, but the keys {list(result)}')
    value = result[key]
    try:
        return np.array(value.tolist() if hasattr(value, 'tolist') else value, np.float64)
    except (TypeError, ValueError):
        raise WrongResultError(f'returned {key} that are not an array of numbers') from None


def listen(requests: IO[str], waiting: queue.Queue) -> None:
    for line in requests:
        waiting.put(json.loads(line))
    # The parent is gone, and the program may hang.
    kill_all(psutil.Process().children(recursive=True))
    os._exit(0)


def kill_all(processes: list[psutil.Process]) -> None:
    """End what a program has started, which would otherwise outlive the check."""
    for process in processes:
        with suppress(psutil.Error):  # It has just ended, or runs as another user.
            process.kill()


def main() -> None:
    # The program's own input() and print() must not reach the two pipes.
    requests, replies = open(os.dup(0), encoding='utf-8'), open(os.dup(1), 'w', encoding='utf-8')  # noqa: SIM115
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    if sys.path[0] == os.path.dirname(os.path.realpath(__file__)):  # Its neighbours would hide the program's modules.
        del sys.path[0]
    host = Host()
    waiting: queue.Queue = queue.Queue()
    threading.Thread(target=listen, args=(requests, waiting), daemon=True).start()
    while True:
        request = waiting.get()
        try:
            reply = getattr(host, request.pop('do'))(**request)
        except BaseException as error:
            traceback.print_exc()
            reply = {'error': host.describe(error)}
        sys.stdout.flush()
        print(json.dumps(reply, default=str), file=replies, flush=True)


if __name__ == '__main__':
    main()
