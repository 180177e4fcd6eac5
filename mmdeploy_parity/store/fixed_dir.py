"""``fixed/``: where ``--fix`` puts the repaired files. It holds one repair at a time, beside anything of the user's."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from mmdeploy_parity.store.owner import InputFiles, OwnedFolder
from mmdeploy_parity.store.work_dir import WorkDir

NAME = 'fixed'

_UNRECORDED_NAMES = re.compile(r'.*\.(onnx|rknn|pt)|(deploy|model)_cfg\.py|(rknn|deploy|detail|pipeline)\.json')
_CALIBRATION_NAMES = re.compile(r'\d+\.npy|\d+_\d+\.\w+')


class FixedDir(OwnedFolder):
    """The folder of the repaired files under ``parent``."""

    def __init__(self, parent: Path, inputs: InputFiles):
        self.work_dir = WorkDir(parent / NAME)
        ledger = self.work_dir.private / 'written'
        self._has_ledger = ledger.exists()
        super().__init__(self.work_dir.path, ledger, inputs, _unrecorded_files)

    def require_usable(self, names: Iterable[str]) -> None:
        """Raise, before any slow work, if a repair that writes ``names`` would cost the user a file."""
        self.inputs.protect(self.path / name for name in self.own_files())
        self.require_free(names)

    def empty(self) -> None:
        """Take the last repair away, so that none of its files can be taken for this one's."""
        if self._has_ledger or not self.own_files():
            self.clear()
        else:
            # Without a ledger the files are known only by their names, which is too little to delete them on.
            kept = self.work_dir.private / 'earlier'
            self.move_to(OwnedFolder(kept, kept / 'written', self.inputs))
        self._has_ledger = True
        if self.work_dir.private.is_dir():
            self.create()

    def create(self) -> None:
        self.work_dir.private.mkdir(parents=True, exist_ok=True)
        self.ledger.touch()


def _unrecorded_files(folder: Path) -> list[str]:
    """Name the files of a repair by the first release, which kept no ledger."""
    if not WorkDir(folder).private.is_dir():
        return []
    names = [file.name for file in folder.iterdir() if _UNRECORDED_NAMES.fullmatch(file.name)]
    dataset = folder / 'calibration' / 'dataset.txt'
    if dataset.is_file():
        listed = filter(_CALIBRATION_NAMES.fullmatch, dataset.read_text(encoding='utf-8', errors='replace').split())
        names += [f'calibration/{name}' for name in (dataset.name, *listed)]
    return names
