"""How a ``.rknn`` file was made. The file cannot be simulated, so it is built again from this."""

from __future__ import annotations

import os
from itertools import zip_longest
from pathlib import Path, PurePosixPath
from typing import Any, Optional

from pydantic import BaseModel

from mmdeploy_parity.files import absolute, file_digest
from mmdeploy_parity.runtimes.rknn.toolkit.build import RknnBuild
from mmdeploy_parity.runtimes.rknn.toolkit.hybrid import PlanEdits
from mmdeploy_parity.runtimes.rknn.toolkit.simulator import Simulator
from mmdeploy_parity.store.owner import OwnedFolder
from mmdeploy_parity.store.work_dir import WorkDir


class BuildRecord(BaseModel):
    """A build, tied to the content of the file that it wrote. Older records lack the last four fields.

    Attributes:
        folder: Where that file was written. The build's paths move with it.
        model_input: What the user or the model's config says of it.
        plan: The user's own plan of hybrid quantisation.
    """

    build: RknnBuild
    host_normalises: bool = False
    onnx_sha256: str
    rknn_sha256: str
    fp16_layers: int = 0
    edits: PlanEdits = PlanEdits()
    calibration_sha256: Optional[list[str]] = None
    folder: Optional[Path] = None
    model_input: dict[str, Any] = {}
    plan: Optional[str] = None

    @classmethod
    def of(cls, file: Path, build: RknnBuild, **more: Any) -> BuildRecord:
        more.setdefault('model_input', build.model_input.model_dump(exclude_unset=True, exclude_none=True))
        return cls(
            build=build,
            onnx_sha256=file_digest(build.onnx_file),
            rknn_sha256=file_digest(file),
            calibration_sha256=[file_digest(one) for row in build.calibration for one in row],
            folder=absolute(file).parent,
            **more,
        )

    def changed_file(self) -> Path | None:
        """Return a file that the build was made from, and that is now another or gone."""
        calibration = [file for row in self.build.calibration for file in row]
        digests = [self.onnx_sha256, *(self.calibration_sha256 or [])]
        for file, digest in zip_longest([self.build.onnx_file, *calibration], digests):
            if not file.is_file() or digest not in (None, file_digest(file)):
                return file
        return None

    def found_in(self, folder: Path) -> BuildRecord:
        """Return the record with the paths that it has if its folder was moved."""

        def moved(file: Path) -> Path:
            beside = absolute(folder / os.path.relpath(file, self.folder)) if self.folder else file
            return beside if beside.is_file() and not file.is_file() else file

        changes = dict(
            onnx_file=moved(self.build.onnx_file),
            calibration=[list(map(moved, row)) for row in self.build.calibration],
        )
        return self.model_copy(update={'build': self.build.model_copy(update=changes)})


def save_record(rknn_file: Path, simulator: Simulator, **more: Any) -> None:
    """``more`` holds further fields of the record."""
    facts = dict(fp16_layers=len(simulator.edits.fp16), edits=simulator.edits, plan=simulator.plan)
    WorkDir(rknn_file.parent).save(rknn_file.name, BuildRecord.of(rknn_file, simulator.build, **facts, **more))


def save_owned_record(folder: OwnedFolder, name: str, build: RknnBuild, plan: str | None = None) -> None:
    """Save the record of a file in one of our folders, so that it goes when the file does."""
    record, file = BuildRecord.of(folder.path / name, build, plan=plan), PurePosixPath(name)
    folder.write_text(WorkDir(Path(file.parent)).record_file(file.name).as_posix(), record.model_dump_json(indent=1))


def find_record(rknn_file: Path) -> BuildRecord | None:
    """Return the record of a file with exactly this content, if this package made one in this folder."""
    work_dir, digest = WorkDir(rknn_file.parent), file_digest(rknn_file)
    for name in (rknn_file.name, *work_dir.record_names()):
        record = work_dir.load(name, BuildRecord)
        if record and record.rknn_sha256 == digest:
            return record.found_in(absolute(rknn_file).parent)
    return None
