"""The report folder: where it goes, what it holds, and who may write to it."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from PIL import Image

from mmdeploy_parity.errors import InputError
from mmdeploy_parity.files import absolute, replacing
from mmdeploy_parity.results.report import SCHEMA_VERSION, Report

THUMBNAIL_SIDE = 960
WORST_SAMPLES = 8
_MARKER = '.mmdeploy_parity'
# The verdict's files come first, so that a kill part-way through never leaves an earlier pass in place.
_ENTRIES = ('report.json', 'junit.xml', 'report.html', 'summary.md', 'parity.log', 'run')


def default_report_dir(work_dir: Path) -> Path:
    """Return ``<work dir>_parity``, or ``<work dir>/parity`` where nothing can be written beside the work dir."""
    work_dir = absolute(work_dir)
    beside = work_dir.parent / f'{work_dir.name}_parity'
    return beside if work_dir.name and can_write(beside) else work_dir / 'parity'


def configured_report_dir(deploy_cfg: Mapping[str, Any]) -> Path | None:
    """Return ``parity_config.report_dir``. It is read before the other settings, whose errors go into the report."""
    settings = deploy_cfg.get('parity_config')
    folder = settings.get('report_dir') if isinstance(settings, Mapping) else None
    return absolute(folder) if folder and isinstance(folder, (str, Path)) else None


def thumbnail_key(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()[:16]


def can_write(folder: Path) -> bool:
    """Try it, since permission bits say nothing of read-only mounts or of root."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError:
        return False
    return True


@contextmanager
def exclusive(lock_file: Path, folder: Path) -> Iterator[None]:
    """Keep other runs out of ``folder``. The system releases the lock if this process dies."""
    if not can_write(lock_file.parent):
        raise InputError(f'Cannot write to {folder}. Choose another folder.')
    lock_file.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(lock_file)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise InputError(f'Another run is using {folder}. Wait for it, or choose another folder.') from None
    try:
        yield
    finally:
        lock.release()


@dataclass(frozen=True)
class ReportFolder:
    """A report and the stored run that it derives from."""

    path: Path

    @property
    def log(self) -> Path:
        return self.path / 'parity.log'

    @property
    def page(self) -> Path:
        return self.path / 'report.html'

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Take the folder for one run, unless that would replace files that this package did not write."""
        marker = self.path / _MARKER
        if not marker.is_dir() and not self._holds_our_report():
            for name in (*_ENTRIES, 'previous'):
                if os.path.lexists(self.path / name):
                    raise InputError(f'{self.path / name} is not from this tool. Choose another --report-dir.')
        with exclusive(marker / 'lock', self.path):
            yield

    def _holds_our_report(self) -> bool:
        try:
            self.load_report()
        except InputError:
            return False
        return True

    def retire(self) -> None:
        """Move an earlier run to ``previous/``, so that it is not lost and cannot be taken for this one."""
        present = [name for name in _ENTRIES if (self.path / name).exists()]
        if not present:
            return
        previous = self.path / 'previous'
        if self._is_empty_run():
            # A run that got nowhere, after a typo say, must not push out the last real one.
            _remove(self.path)
            return
        previous.mkdir(exist_ok=True)
        _remove(previous)
        for name in present:
            os.replace(self.path / name, previous / name)

    def _is_empty_run(self) -> bool:
        return not (self._holds_our_report() and self.load_report().stages)

    def load_report(self) -> Report:
        file = self.path / 'report.json'
        try:
            content = json.loads(file.read_bytes())
            if content['generator'] and content['schema_version'] > SCHEMA_VERSION:
                raise InputError(f'{file} was written by a later mmdeploy_parity. Upgrade to read it.')
            return Report.model_validate(content)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f'{file} is not a report of this tool.') from error

    def save_thumbnail(self, key: str, bgr: np.ndarray) -> str:
        """Store a small copy of an image, and return its path relative to the folder."""
        relative = f'run/thumbnails/{key}.jpg'
        image = Image.fromarray(bgr[..., ::-1])
        image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
        with replacing(self.path / relative) as partial:
            image.save(partial, quality=85)
        return relative


def _remove(folder: Path) -> None:
    for name in _ENTRIES:
        if (folder / name).is_dir():
            shutil.rmtree(folder / name)
        else:
            (folder / name).unlink(missing_ok=True)
