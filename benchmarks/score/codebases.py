"""Trials on the zoo's segmentor and pose models, with settings that the export drops."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.score.detectors import some_images
from benchmarks.score.trial import Trial
from tests.codebases.cases import FLIP, HEATMAP, SCORES, SEGMENTOR, SIMCC
from tests.zoo import Case, Outcome

_STOCK_CAUSE = 'argmax_before_resize'


def _deploy(case: Case, model: dict, deploy: dict, images: list[Path], folder: Path) -> Outcome:
    accepted = ['--accept', _STOCK_CAUSE] if case is SEGMENTOR else []
    return case.changed(folder, model=model, deploy=deploy).deploy(folder / 'work', *accepted, images=images)


def trials(rng: np.random.Generator) -> Iterator[Trial]:
    for case in (SEGMENTOR, HEATMAP, SIMCC):
        yield Trial('healthy segmentor or pose model', partial(_deploy, case, {}, {}, some_images(rng)))
    window, side = 16 * int(rng.integers(4, 7)), 32 * int(rng.integers(4, 8))
    slide = dict(mode='slide', crop_size=(window, window), stride=(window - 16, window - 16))
    static = {'onnx_config.input_shape': [side, side], 'onnx_config.dynamic_axes': None}
    padding = {'model.data_preprocessor.test_cfg': dict(size_divisor=window)}
    faults: list[tuple[str, str, Case, dict, dict]] = [
        ('slide_mode_dropped', 'test_cfg', SEGMENTOR, {'model.test_cfg': slide}, SCORES),
        ('padding_not_cropped', 'postprocess_result', SEGMENTOR, padding, {}),
        ('keep_ratio_dropped', 'test_pipeline', SEGMENTOR, {}, static),
        ('flip_test_dropped', 'test_cfg', HEATMAP, FLIP, {}),
        ('flip_test_dropped', 'test_cfg', SIMCC, FLIP, {}),
        ('keypoint_indices_dropped', 'test_cfg', SIMCC, {'model.test_cfg.output_keypoint_indices': [3, 1]}, {}),
    ]
    for cause, place, *conversion in faults:
        run = partial(_deploy, *conversion, some_images(rng))
        yield Trial('a dropped setting of segmentation or pose', run, {cause: place})
