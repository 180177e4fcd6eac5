"""Reading users' files and writing ours, safely."""

from __future__ import annotations

import difflib
import hashlib
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from charset_normalizer import from_bytes

from mmdeploy_parity.errors import InputError

_ENCODINGS = ['utf_8', 'utf_16', 'gb18030']


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that takes the place of ``path`` once the block has finished."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f'.partial-{path.name}')
    try:
        yield partial
        os.replace(partial, path)
    except OSError as error:
        if error.errno and not error.filename:  # "No space left on device" does not say where.
            error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """Yield an empty folder whose files move into ``folder`` once the block has finished."""
    partial = folder / '.partial-files'
    shutil.rmtree(partial, ignore_errors=True)  # What a killed run left.
    partial.mkdir(parents=True)
    try:
        yield partial
        for file in list(partial.iterdir()):
            os.replace(file, folder / file.name)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 so that a reader sees the old file or the new one, never a part."""
    with replacing(path) as partial:
        partial.write_bytes(text.encode('utf-8', 'replace'))


def decode_text(data: bytes) -> str | None:
    """Return bytes in UTF-8, UTF-16 or GBK as text, or None if they are in none of these."""
    readings = from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    # The library's own ranking takes UTF-8 that mixes scripts for GBK.
    best = min(readings, key=lambda reading: _ENCODINGS.index(reading.encoding), default=None)
    return None if best is None else str(best)


def read_text(path: Path) -> str:
    """Read text as editors save it."""
    try:
        text = decode_text(path.read_bytes())
    except OSError as error:
        raise InputError(f'Cannot read {path}: {error.strerror}.') from None
    if text is None:
        raise InputError(f'{path} is not text in UTF-8, UTF-16 or GBK. Save it as UTF-8.')
    return text


def require_file(path: str | Path, role: str) -> Path:
    """Return the absolute path of a file that exists and has content."""
    file = absolute(path)
    if file.is_dir():
        raise InputError(f'The {role} must be a file, but {path} is a folder.')
    if not file.exists():
        raise InputError(f'The {role} does not exist: {path}{similar_name(file)}')
    if not os.access(file, os.R_OK):
        raise InputError(f'You have no permission to read the {role} {path}')
    if file.stat().st_size == 0:
        raise InputError(f'The {role} is empty: {path}')
    return file


def similar_name(missing: Path) -> str:
    """Return words that name the neighbour of a missing file that was probably meant, if there is one."""
    with suppress(OSError):
        for name in difflib.get_close_matches(missing.name, set(os.listdir(missing.parent)) - {missing.name}, 1, 0.85):
            return f' (did you mean {name}?)'
    return ''


def absolute(path: str | Path) -> Path:
    """Make a path absolute without following links, so that it still reads as the user wrote it.

    Backslashes, as in a config from Windows, count as separators where only that names something that exists.
    """
    written, forward = (os.path.abspath(os.path.expanduser(text)) for text in (str(path), str(path).replace('\\', '/')))
    return Path(forward if forward != written and os.path.exists(forward) and not os.path.lexists(written) else written)


def readable_name(name: str) -> str:
    """Return a file's name as text that can be saved. An archive from a Chinese Windows unpacks to names in GBK."""
    if name.isprintable():
        return name
    data = os.fsencode(name)
    return decode_text(data) or data.decode('utf-8', 'backslashreplace')


def file_digest(path: Path) -> str:
    """Return the SHA-256 of a file."""
    digest = hashlib.sha256()
    with open(path, 'rb') as stream:
        while block := stream.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
