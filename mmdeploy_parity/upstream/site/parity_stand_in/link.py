"""Send a request from the user's process to the check. Each has a connection of its own, so threads and forks work."""

from __future__ import annotations

import io
import json
import os
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any

# Holds the address of the check and its key, in JSON.
ADDRESS = 'MMDEPLOY_PARITY_ADDRESS'
# Holds the id of the check's process, if images, drawings and ONNX Runtime are to be watched too.
WATCHES = 'MMDEPLOY_PARITY_WATCHES'
FOLDER = os.path.dirname(os.path.dirname(__file__))

_LIBRARIES = (FOLDER, os.path.dirname(os.__file__), '<')
_address = os.environ.get(ADDRESS, '')


def send(connection: Any, values: dict, arrays: Sequence[Any]) -> None:
    import numpy as np

    archive = io.BytesIO()
    np.savez(archive, *arrays)
    connection.send_bytes(json.dumps(values, default=_plain).encode())
    connection.send_bytes(archive.getvalue())


def receive(connection: Any) -> tuple[dict, list]:
    import numpy as np

    values = json.loads(connection.recv_bytes())
    with np.load(io.BytesIO(connection.recv_bytes()), allow_pickle=False) as archive:
        return values, [archive[f'arr_{index}'] for index in range(len(archive.files))]


def ask(call: str, arrays: Sequence[Any] = (), /, **arguments: Any) -> tuple[Any, list]:
    """Return the check's answer to a call, and the arrays that come with it."""
    from multiprocessing.connection import Client

    request = dict(call=call, arguments=arguments, folder=os.getcwd(), places=_users_lines(sys._getframe()))
    address, key = json.loads(_address)
    try:
        with Client(address, authkey=key.encode()) as connection:
            send(connection, request, arrays)
            reply, returned = receive(connection)
    except (OSError, EOFError):  # The check is over, and nothing may outlive it.
        os._exit(1)
    if reply.get('message'):
        print(reply['message'], file=sys.stderr)
    return reply.get('result'), returned


def _users_lines(frame: FrameType | None) -> list[tuple[str, int]]:
    """Return the file and the line of each call in the user's own code, the innermost first."""
    lines = []
    while frame:
        file = frame.f_code.co_filename
        if not file.startswith(_LIBRARIES) and '-packages' + os.sep not in file:
            lines.append((os.path.abspath(file), frame.f_lineno))
        frame = frame.f_back
    return lines


def _plain(value: Any) -> Any:
    if hasattr(value, 'tolist'):
        return value.tolist()
    return os.fsdecode(value) if isinstance(value, (bytes, os.PathLike)) else repr(value)
