"""How a ``.rknn`` file was made. The file cannot be simulated, so it is built again from this."""

from __future__ import annotations

from pathlib import Path

from pydantic import BaseModel

from mmdeploy_parity.files import file_digest
from mmdeploy_parity.runtimes.rknn.toolkit.build import RknnBuild
from mmdeploy_parity.runtimes.rknn.toolkit.hybrid import PlanEdits
from mmdeploy_parity.runtimes.rknn.toolkit.simulator import Simulator
from mmdeploy_parity.store.work_dir import WorkDir


class BuildRecord(BaseModel):
    build: RknnBuild
    host_normalises: bool
    onnx_sha256: str
    rknn_sha256: str
    fp16_layers: int = 0
    edits: PlanEdits = PlanEdits()


def save_record(rknn_file: Path, simulator: Simulator, *, host_normalises: bool) -> None:
    record = BuildRecord(
        build=simulator.build,
        host_normalises=host_normalises,
        onnx_sha256=file_digest(simulator.build.onnx_file),
        rknn_sha256=file_digest(rknn_file),
        fp16_layers=len(simulator.edits.fp16),
        edits=simulator.edits,
    )
    WorkDir(rknn_file.parent).save(rknn_file.name, record)


def find_record(rknn_file: Path) -> BuildRecord | None:
    """Return the record of exactly this file, if this package made it."""
    record = WorkDir(rknn_file.parent).load(rknn_file.name, BuildRecord)
    return record if record and record.rknn_sha256 == file_digest(rknn_file) else None
