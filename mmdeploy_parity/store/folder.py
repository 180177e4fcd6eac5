"""The report folder: where it goes, what it holds, and who may write to it."""

from __future__ import annotations

import hashlib
import json
import os
import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from PIL import Image

from mmdeploy_parity.errors import InputError
from mmdeploy_parity.files import absolute
from mmdeploy_parity.results.report import SCHEMA_VERSION, Report
from mmdeploy_parity.store.owner import InputFiles, OwnedFolder

THUMBNAIL_SIDE = 960
WORST_SAMPLES = 8
LOG = 'parity.log'

_PRIVATE = '.mmdeploy_parity'
# The verdict's files come first, so that a kill part-way through never leaves an earlier pass in place.
_FORMS = ('report.json', 'junit.xml', 'report.html', 'summary.md', LOG)
_STORED_NAMES = re.compile(
    r'run/('
    r'(repaired_)?(tensors_)?(reference|pytorch|torch2onnx|onnx2rknn|to_backend)(_accepted(_reference)?)?\.npz'
    r'|(repaired_)?samples\.json|(first|second)_\d+\.npz|thumbnails/[0-9a-f]{16}\.jpg'
    r'|rknn/(calibration/[0-9a-f]{16}\.npy|(repaired_)?reproducer(\.zip|/[a-z]+\.(onnx|npz|json|py)))'
    r')'
)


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


def can_write(folder: Path) -> bool:
    """Try it, since permission bits say nothing of read-only mounts or of root."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    # On Windows, tempfile takes a denial for a name that is taken, and retries almost for ever.
    probe = nearest / f'.{uuid.uuid4().hex}'
    try:
        probe.touch(exist_ok=False)
        probe.unlink()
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
        return self.path / LOG

    @property
    def page(self) -> Path:
        return self.path / 'report.html'

    @contextmanager
    def claim(self, inputs: InputFiles) -> Iterator[OwnedFolder]:
        """Take the folder for one run, unless that would replace files that this package did not write."""
        if not (self.path / _PRIVATE).is_dir():
            self._files(inputs).require_free(_FORMS)  # Before the lock, which would litter a stranger's folder.
        with exclusive(self.path / _PRIVATE / 'lock', self.path):
            files = self._files(inputs)
            files.require_free(_FORMS)
            yield files

    def retire(self, files: OwnedFolder) -> None:
        """Move an earlier run to ``previous/``, so that it is not lost and cannot be taken for this one."""
        earlier = _readable_report(self.path)
        if earlier is None or not earlier.stages:
            # A run that got nowhere, after a typo say, must not push out the last real one.
            files.clear()
            return
        files.inputs.protect(self.path / name for name in files.own_files())
        ledger = files.ledger.with_name('written_before')
        previous = OwnedFolder(self.path / 'previous', ledger, files.inputs, _unrecorded_files)
        previous.clear(last='report.json')
        files.move_to(previous, first=_FORMS)

    def load_report(self) -> Report:
        file = self.path / 'report.json'
        try:
            content = json.loads(file.read_bytes())
            if content['generator'] and content['schema_version'] > SCHEMA_VERSION:
                raise InputError(f'{file} was written by a later mmdeploy_parity. Upgrade to read it.')
            return Report.model_validate(content)
        except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
            raise InputError(f'{file} is not a report of this tool.') from error

    def _files(self, inputs: InputFiles) -> OwnedFolder:
        return OwnedFolder(self.path, self.path / _PRIVATE / 'written', inputs, _unrecorded_files)


def save_thumbnail(files: OwnedFolder, sample_name: str, bgr: np.ndarray) -> str:
    """Store a small copy of an image, and return its path relative to the report."""
    name = f'run/thumbnails/{hashlib.sha256(sample_name.encode()).hexdigest()[:16]}.jpg'
    image = Image.fromarray(bgr[..., ::-1])
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    with files.writing(name) as partial:
        image.save(partial, quality=85)
    return name


def _readable_report(folder: Path) -> Report | None:
    try:
        return ReportFolder(folder).load_report()
    except InputError:
        return None


def _unrecorded_files(folder: Path) -> list[str]:
    """Name the files of a report that has no ledger, because it was copied or is from the first release."""
    report = _readable_report(folder)
    if report is None:
        return []
    stored = (file.relative_to(folder).as_posix() for file in folder.glob('run/**/*'))
    models = {Path(file).as_posix() for stage in report.stages for file in stage.model_files}
    named = [name for name in ('run/model.onnx', 'run/model.rknn') if any(file.endswith(name) for file in models)]
    return [*_FORMS, *named, *filter(_STORED_NAMES.fullmatch, stored)]
