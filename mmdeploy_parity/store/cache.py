"""Predictions kept between runs, under a key that covers all that they depend on.

A key's folder holds ``.npz`` files in the comparator's own format. Each is written once, under a name of its own, so
any number of processes can share the cache without a lock.
"""

from __future__ import annotations

import os
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Generic, Protocol, TypeVar

import numpy as np

from mmdeploy_parity.errors import describe, log_error
from mmdeploy_parity.files import absolute, replacing
from mmdeploy_parity.store.arrays import load_arrays, save_arrays

P = TypeVar('P')

MAX_BYTES = 2 << 30
# What a killed process can lose.
_SAVE_SECONDS = 2.0
_KEY = re.compile('[0-9a-f]{64}')


def cache_dir() -> Path:
    """Return the user's cache folder for this package."""
    if os.environ.get('MMDEPLOY_PARITY_CACHE'):
        return absolute(os.environ['MMDEPLOY_PARITY_CACHE'])
    return (
        absolute(os.environ.get('XDG_CACHE_HOME') or os.environ.get('LOCALAPPDATA') or '~/.cache') / 'mmdeploy_parity'
    )


class Packing(Protocol[P]):
    """Turns predictions into arrays and back."""

    kind: str

    def pack(self, predictions: Mapping[str, P]) -> Iterable[tuple[str, np.ndarray]]: ...

    def unpack(self, arrays: Mapping[str, np.ndarray]) -> dict[str, P]: ...


class OutputCache(Generic[P]):
    """One model's predictions, by the digest of the image. Use it as a context manager, which saves what is left.

    Args:
        key: A SHA-256 in hex. With None, nothing is read or kept.
        warn: Told if the cache cannot be written, which never stops a run.
    """

    def __init__(self, key: str | None, packing: Packing[P], warn: Callable[[str], None]):
        self._folder = cache_dir() / packing.kind / key if key else None
        self._packing = packing
        self._warn = warn
        self._stored: dict[str, P] = {}
        self._unsaved: dict[str, P] = {}
        self._saved_at = time.monotonic()
        self._grown = False

    def __enter__(self) -> OutputCache[P]:
        if self._folder:
            with suppress(OSError):
                for file in sorted(self._folder.glob('[0-9a-f]*.npz')):
                    self._read(file)
                os.utime(self._folder)
        return self

    def __exit__(self, *_: object) -> None:
        self._save()
        self._stored = {}
        if self._folder and self._grown:
            with suppress(OSError):  # Another process may be pruning too.
                _prune(self._folder)

    def get(self, digest: str) -> P | None:
        return self._stored.get(digest)

    def put(self, digest: str, prediction: P) -> None:
        if self._folder:
            self._unsaved[digest] = prediction
            if time.monotonic() - self._saved_at > _SAVE_SECONDS:
                self._save()

    def discard(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _read(self, file: Path) -> None:
        try:
            self._stored.update(self._packing.unpack(load_arrays(file)))
        except Exception as error:  # The archive's checksums find any damage, which then shows in many ways.
            log_error(error)
            with suppress(OSError):
                file.unlink()

    def _save(self) -> None:
        if self._folder and self._unsaved:
            try:
                with replacing(self._folder / f'{uuid.uuid4().hex}.npz') as partial:
                    save_arrays(partial, self._packing.pack(self._unsaved))
                self._grown = True
            except OSError as error:
                self._warn(
                    f'Nothing is cached, since {cache_dir()} cannot be written ({error.strerror or describe(error)}). '
                    'Set MMDEPLOY_PARITY_CACHE to another folder, or pass --no-cache.'
                )
                self._folder = None
        self._unsaved, self._saved_at = {}, time.monotonic()


class Receipt:
    """The text of a check that has passed, so that it need not run again. With no key, nothing is read or kept."""

    def __init__(self, key: str | None):
        self._file = cache_dir() / 'receipts' / key / 'text.npz' if key else None

    def read(self) -> str | None:
        if self._file is None or not self._file.is_file():
            return None
        try:
            return str(load_arrays(self._file)['text'])
        except Exception as error:  # As for predictions, any damage is a miss.
            log_error(error)
            return None

    def write(self, text: str) -> None:
        if self._file:
            with suppress(OSError):  # The predictions' cache has warned of that.
                with replacing(self._file) as partial:
                    save_arrays(partial, [('text', np.array(text))])
                _prune(self._file.parent)


def _prune(current: Path) -> None:
    """Remove the models that were used longest ago, until the cache fits."""
    folders = [folder for folder in current.parent.iterdir() if _KEY.fullmatch(folder.name)]
    total = 0
    for folder in sorted(folders, key=lambda folder: -folder.stat().st_mtime):
        total += sum(entry.stat().st_size for entry in os.scandir(folder))
        if total > MAX_BYTES and folder != current:
            shutil.rmtree(folder, ignore_errors=True)
