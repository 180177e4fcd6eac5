"""Which files a stored run's sample names stand for."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from mmdeploy_parity.files import write_text


class StoredSample(NamedTuple):
    """Where an image was, and the SHA-256 of the file."""

    path: str
    sha256: str


def save_samples(path: Path, samples: Mapping[str, StoredSample]) -> None:
    write_text(path, json.dumps({name: sample._asdict() for name, sample in samples.items()}))


def load_samples(path: Path) -> dict[str, StoredSample]:
    return {name: StoredSample(row['path'], row['sha256']) for name, row in json.loads(path.read_bytes()).items()}
