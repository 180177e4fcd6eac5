"""What this package keeps in a work dir, all under ``.parity/``."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from mmdeploy_parity.files import write_text
from mmdeploy_parity.store.folder import exclusive
from mmdeploy_parity.store.owner import InputFiles, OwnedFolder

RecordT = TypeVar('RecordT', bound=BaseModel)


@dataclass(frozen=True)
class WorkDir:
    """The folder of the model files. Records pass through it from one step of a conversion to the next."""

    path: Path

    @property
    def private(self) -> Path:
        return self.path / '.parity'

    def claim(self) -> AbstractContextManager[None]:
        return exclusive(self.private / 'lock', self.path)

    def calibration(self, inputs: InputFiles) -> OwnedFolder:
        """Return the folder for the tensors that calibrate a build."""
        folder = self.private / 'calibration'
        return OwnedFolder(folder, self.private / 'calibration_written', inputs, _numbered_tensors)

    def record_file(self, name: str) -> Path:
        return self.private / f'{name}.json'

    def record_names(self) -> list[str]:
        return sorted(file.stem for file in self.private.glob('*.json'))

    def save(self, name: str, record: BaseModel) -> None:
        write_text(self.record_file(name), record.model_dump_json(indent=1))

    def load(self, name: str, kind: type[RecordT]) -> RecordT | None:
        try:
            return kind.model_validate_json(self.record_file(name).read_bytes())
        except (OSError, ValidationError):
            return None


def _numbered_tensors(folder: Path) -> list[str]:
    return [file.name for file in folder.glob('*.npy') if file.stem.isdigit()]
