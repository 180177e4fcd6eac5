"""Calibration data for a quantised build, saved as files with a list of them."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from mmdeploy_parity.check.run import Run
from mmdeploy_parity.errors import InputError, UnusableSampleError
from mmdeploy_parity.samples.images import ImageSample
from mmdeploy_parity.store.owner import OwnedFolder

Rows = Sequence[Sequence[Path]]


def write_calibration(
    images: Sequence[ImageSample], feed: Callable[[ImageSample], np.ndarray], files: OwnedFolder, folder: str, run: Run
) -> list[list[Path]]:
    """Save what ``feed`` makes of each image. Given the files, the toolkit would skip the model's own pipeline."""
    rows = []
    for index, image in enumerate(run.terminal.track(images, 'Preparing the calibration images')):
        try:
            tensor = feed(image)
        except UnusableSampleError as error:
            run.skip(f'{image.name} (calibration)', error.reason)
            continue
        as_bytes = tensor.astype(np.uint8)
        name = _free_name(files, folder, f'{index}.npy')
        with files.writing(name) as partial:
            np.save(partial, as_bytes if np.array_equal(as_bytes, tensor) else tensor)
        rows.append([files.path / name])
    if not rows:
        raise InputError('None of the calibration images can be used.')
    return rows


def copy_calibration(rows: Rows, files: OwnedFolder, folder: str) -> list[list[Path]]:
    """Copy calibration files into a folder, under plain names."""
    copies: list[list[Path]] = []
    for number, row in enumerate(rows):
        copies.append([])
        for slot, file in enumerate(row):
            name = _free_name(files, folder, f'{number}_{slot}{file.suffix.lower()}')
            with files.writing(name) as partial:
                shutil.copyfile(file, partial)
            copies[-1].append(files.path / name)
    return copies


def write_dataset_list(rows: Rows, files: OwnedFolder, folder: str) -> Path:
    """Write the toolkit's list of files that lie in ``folder``."""
    lines = (' '.join(file.name for file in row) + '\n' for row in rows)
    return files.write_text(_free_name(files, folder, 'dataset.txt'), ''.join(lines))


def _free_name(files: OwnedFolder, folder: str, name: str) -> str:
    """Step aside for a file of the user's. Nothing depends on these names but the list."""
    path = PurePosixPath(folder, name)
    while (files.path / path).exists() and not files.owns(str(path)):
        path = path.with_stem(f'{path.stem}_')
    return str(path)
