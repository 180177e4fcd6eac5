"""Which test samples a build was calibrated on, known by their content."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.runtimes.rknn.toolkit.model import RknnModel
from mmdeploy_parity.samples.arrays import is_array_file
from mmdeploy_parity.samples.images import ImageSample, content_digest
from mmdeploy_parity.samples.names import Sample

_PROBED_VALUES = 64
# Storing pixels as whole numbers may have rounded them.
_ROUNDING = 4e-3


def calibrating_samples(
    model: RknnModel,
    samples: Sequence[Sample],
    feed: Callable[[Any], Arrays],
    picture: Callable[[Any], np.ndarray | None],
) -> set[str]:
    """Return the names of the samples whose tensors, or whose very picture, calibration saw.

    Args:
        feed: Gives what ``inference`` is meant to be passed for a sample.
    """
    rows = model.build.calibration if model.build.quantises else []
    if not rows:
        return set()
    pictures = _picture_digests(rows)
    probes = [_probe(model.seen_in_calibration(row)) for row in rows]
    found = set()
    for sample in samples:
        pixels = picture(sample) if pictures else None
        if pixels is not None and content_digest(pixels) in pictures:
            found.add(sample.name)
            continue
        # A few values tell most pairs apart, so only those are kept in memory.
        seen = model.seen(feed(sample))
        probe = _probe(seen)
        alike = (row for row, other in zip(rows, probes) if _same_content(other, probe))
        if any(_same_content(model.seen_in_calibration(row), seen) for row in alike):
            found.add(sample.name)
    return found


def _picture_digests(rows: Sequence[Sequence[Path]]) -> set[str]:
    """Identify calibration's image files by content. The toolkit preprocesses them itself, so tensors may differ."""
    images = (file for row in rows for file in row if not is_array_file(file))
    return {content_digest(ImageSample(file, file.name).read()) for file in images}


def _probe(arrays: Arrays) -> Arrays:
    return [array.ravel()[:: max(array.size // _PROBED_VALUES, 1)].copy() for array in arrays]


def _same_content(first: Arrays, second: Arrays) -> bool:
    for ours, theirs in zip(first, second):
        values = theirs.astype(np.float32)
        if ours.shape != theirs.shape or np.abs(ours - values).max() > _ROUNDING * np.abs(values).max():
            return False
    return True
