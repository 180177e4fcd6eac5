"""Receive the requests that the stand-in sends from a user's process."""

from __future__ import annotations

import json
import os
import queue
import secrets
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import AuthenticationError, connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from mmdeploy_parity.files import absolute
from mmdeploy_parity.programs.worker import kill_all
from mmdeploy_parity.upstream.site.parity_stand_in import link


class Line(NamedTuple):
    """A line of the user's code."""

    file: Path
    number: int

    def __str__(self) -> str:
        return f'{self.file.name}:{self.number}'


@dataclass(frozen=True)
class Request:
    """One call.

    Attributes:
        folder: The caller's current folder.
        lines: Where the user's own code makes the call, the innermost first.
    """

    call: str
    arguments: dict[str, Any]
    arrays: list[np.ndarray]
    folder: Path
    lines: list[Line]

    def path(self, name: object) -> Path:
        return absolute(self.folder / str(name))

    @property
    def place(self) -> str:
        return str(self.lines[0]) if self.lines else 'your program'


class Reply(NamedTuple):
    """What a call returns. The message is printed in the user's process, as the toolkit's own would be."""

    result: Any = None
    arrays: Sequence[np.ndarray] = ()
    message: str = ''


class Listener:
    """Listens on a local socket, or on Windows on a named pipe, for the processes that have its key.

    Attributes:
        waiting: Gets the connection of each request. Its reader calls `serve`, so all work stays in one thread.
    """

    def __init__(self, answer: Callable[[Request], Reply]):
        self._answer = answer
        self._key = secrets.token_hex()
        # A socket with no file leaves nothing behind, and needs no short path to a temporary folder.
        address = f'\0mmdeploy_parity_{secrets.token_hex(8)}' if sys.platform == 'linux' else None
        self._listener = connection.Listener(address, backlog=64, authkey=self._key.encode())
        self._address = json.dumps([os.fsdecode(self._listener.address), self._key])
        self._is_open = True
        self.waiting: queue.Queue[Any] = queue.Queue()
        threading.Thread(target=self._accept, daemon=True).start()

    def environment(self, *, watches: bool = False) -> dict[str, str]:
        """Return the environment in which every Python process has the stand-in."""
        path = os.pathsep.join(filter(None, [link.FOLDER, os.environ.get('PYTHONPATH')]))
        watching = {link.WATCHES: str(os.getpid()), 'MPLBACKEND': 'agg', 'PYTHONUNBUFFERED': '1'} if watches else {}
        return {**os.environ, **watching, 'PYTHONPATH': path, link.ADDRESS: self._address}

    def serve(self, caller: connection.Connection) -> None:
        """Answer one request. If that raises, the caller is cut off and ends."""
        with caller:
            try:
                values, arrays = link.receive(caller)
            except (OSError, EOFError):  # The caller has died, which its process reports.
                return
            lines = [Line(Path(file), number) for file, number in values['places']]
            reply = self._answer(Request(values['call'], values['arguments'], arrays, Path(values['folder']), lines))
            with suppress(OSError):
                link.send(caller, dict(result=reply.result, message=reply.message), reply.arrays)

    def close(self) -> None:
        """Stop listening, and end every process that has the stand-in, those that have left their parent too."""
        processes = psutil.process_iter(['environ'])
        kill_all([one for one in processes if (one.info['environ'] or {}).get(link.ADDRESS) == self._address])
        self._is_open = False
        with suppress(OSError):
            connection.Client(self._listener.address).close()  # It wakes the thread.
        self._listener.close()

    def _accept(self) -> None:
        while self._is_open:
            with suppress(OSError, EOFError, AuthenticationError):  # The caller has died, or is none of ours.
                caller = self._listener.accept()
                self.waiting.put(caller)
