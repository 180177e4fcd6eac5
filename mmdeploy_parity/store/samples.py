"""Which files a stored run's sample names stand for."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple


class StoredSample(NamedTuple):
    """Where an image was, and the SHA-256 of the file."""

    path: str
    sha256: str


def samples_json(samples: Mapping[str, StoredSample]) -> str:
    return json.dumps({name: sample._asdict() for name, sample in samples.items()})


def load_samples(path: Path) -> dict[str, StoredSample]:
    return {name: StoredSample(row['path'], row['sha256']) for name, row in json.loads(path.read_bytes()).items()}
