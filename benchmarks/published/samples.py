"""The images that a model is tested and calibrated on."""

from __future__ import annotations

from pathlib import Path

import cv2
import numpy as np

from benchmarks.published.models import Model

_RENDERED = dict(test=range(50), calibration=range(50, 70))
_WORDS = ('Exit', 'Total', 'Room', 'Gate', 'Fresh', 'Open', 'Price', 'Lane')
_WORDS += ('North', 'Order', 'Seat', 'Bread', 'Floor', 'Ticket', 'Route', 'Invoice')
_FONTS = (cv2.FONT_HERSHEY_SIMPLEX, cv2.FONT_HERSHEY_DUPLEX, cv2.FONT_HERSHEY_COMPLEX, cv2.FONT_HERSHEY_TRIPLEX)
_FIRST_BASELINE, _LINE_HEIGHT = 33, 56


def image_files(model: Model, sources: Path, folder: Path, purpose: str) -> list[Path]:
    """Return the ``test`` or the ``calibration`` images. Text is rendered into ``folder``."""
    if model.samples == 'photographs':
        return sorted((sources / purpose).iterdir())
    (folder / purpose).mkdir(exist_ok=True)
    files = []
    for seed in _RENDERED[purpose]:
        paper = _written(np.random.default_rng(seed), *model.size)
        is_turned = model.samples == 'turned lines' and seed % 2
        files.append(folder / purpose / f'{seed:02d}.png')
        cv2.imwrite(str(files[-1]), paper[::-1, ::-1] if is_turned else paper)
    return files


def _written(rng: np.random.Generator, height: int, width: int) -> np.ndarray:
    paper = np.full((height, width, 3), rng.integers(160, 256, 3), np.uint8)
    for baseline in range(_FIRST_BASELINE, height, _LINE_HEIGHT):
        text, place = f'{rng.choice(_WORDS)} {rng.integers(1000)}', (int(rng.integers(2, 12)), baseline)
        ink = rng.integers(0, 90, 3).tolist()
        cv2.putText(paper, text, place, int(rng.choice(_FONTS)), 0.8, ink, 1, cv2.LINE_AA)
    return np.uint8((paper + rng.normal(0, 4, paper.shape)).clip(0, 255))
