"""A finished run, read back from its report folder. Nothing here writes to that folder."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from mmdeploy_parity.errors import InputError, describe
from mmdeploy_parity.results.report import Report
from mmdeploy_parity.store.arrays import load_arrays
from mmdeploy_parity.store.cache import Packing
from mmdeploy_parity.store.folder import ReportFolder
from mmdeploy_parity.store.owner import OwnedFolder
from mmdeploy_parity.store.samples import StoredSample, load_samples

T = TypeVar('T')


@dataclass(frozen=True)
class StoredRun:
    folder: Path
    report: Report

    @classmethod
    def open(cls, path: Path) -> StoredRun:
        """Read a report folder, or the one that holds a ``report.json``."""
        folder = path.parent if path.name == 'report.json' else path
        if not (folder / 'report.json').is_file():
            raise InputError(
                f'{path} is no report folder. Give one that holds a report.json, such as <work dir>_parity.'
            )
        report = ReportFolder(folder).load_report()
        if not report.stages:
            raise InputError(f'The run in {folder} finished no stage, so there is nothing to judge. Run it again.')
        return cls(folder, report)

    def predictions(self, relative: str, packing: Packing[T]) -> dict[str, T]:
        return self._read(relative, lambda file: packing.unpack(load_arrays(file)))

    def samples(self, relative: str) -> dict[str, StoredSample]:
        return self._read(relative, load_samples)

    def copy(self, relative: str, files: OwnedFolder) -> bool:
        """Put a stored file at the same place in another report folder. Return whether there is such a file."""
        source = self._inside(relative)
        if source.is_file():
            with files.writing(source.relative_to(self.folder).as_posix()) as partial:
                shutil.copyfile(source, partial)
        return source.is_file()

    def _read(self, relative: str, load: Callable[[Path], T]) -> T:
        file = self._inside(relative)
        try:
            return load(file)
        except Exception as error:  # A damaged archive shows in many ways.
            raise InputError(f'Cannot read {file} ({describe(error)}). Run the check again.') from error

    def _inside(self, relative: str) -> Path:
        parts = Path(os.path.normpath(relative)).parts
        if parts[:1] != ('run',):
            raise InputError(f'The report in {self.folder} names a file outside its run/ folder: {relative}')
        return self.folder.joinpath(*parts)
