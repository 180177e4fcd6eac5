"""Named arrays in an ``.npz`` file. Never pickles."""

from __future__ import annotations

import zipfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np


def save_arrays(path: Path, arrays: Iterable[tuple[str, np.ndarray]]) -> None:
    """Write the arrays as they come, where ``numpy.savez`` would need them all in memory."""
    with zipfile.ZipFile(path, 'w') as archive:
        for name, array in arrays:
            with archive.open(f'{name}.npy', 'w', force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def load_arrays(path: Path) -> dict[str, np.ndarray]:
    with np.load(path, allow_pickle=False) as archive:
        return dict(archive)
