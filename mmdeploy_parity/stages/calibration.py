"""Calibration data for an int8 RKNN build, and which test samples are part of it."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from mmdeploy_parity.check.run import Run
from mmdeploy_parity.errors import InputError
from mmdeploy_parity.runtimes.rknn.toolkit.build import RknnBuild
from mmdeploy_parity.samples.images import ImageSample, UnreadableImageError, content_digest

Feed = Callable[[ImageSample], np.ndarray]


def write_calibration(images: Sequence[ImageSample], feed: Feed, folder: Path, run: Run) -> list[list[Path]]:
    """Save what ``feed`` makes of each image. Given the files, the toolkit would skip the model's own pipeline."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    rows = []
    for index, image in enumerate(run.terminal.track(images, 'Preparing the calibration images')):
        try:
            tensor = feed(image)
        except UnreadableImageError as error:
            run.skip(f'{image.name} (calibration)', error.reason)
            continue
        as_bytes = tensor.astype(np.uint8)
        rows.append([folder / f'{index}.npy'])
        np.save(rows[-1][0], as_bytes if np.array_equal(as_bytes, tensor) else tensor)
    if not rows:
        raise InputError('None of the calibration images can be read.')
    return rows


def calibrating_samples(build: RknnBuild, samples: Sequence[ImageSample], feed: Feed) -> list[ImageSample]:
    """Return the samples that the build was calibrated on, known by content. A model can fit those alone."""
    if not build.quantises:
        return []
    files = [file for row in build.calibration for file in row]
    tensors = {content_digest(np.load(file, allow_pickle=False)) for file in files if file.suffix == '.npy'}
    images = {content_digest(ImageSample(file, file.name).read()) for file in files if file.suffix != '.npy'}
    return [
        sample
        for sample in samples
        if (images and content_digest(sample.read()) in images) or (tensors and content_digest(feed(sample)) in tensors)
    ]
