"""Causes that give the converted model another input than PyTorch gets.

The classes named ``Any...`` hold what a detector's cause shares with that of the same id in another codebase.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from mmdeploy_parity.explain.causes.base import NoRepair, Repair
from mmdeploy_parity.explain.causes.detector import DetectorCause
from mmdeploy_parity.explain.causes.export import ExportedDetector
from mmdeploy_parity.explain.causes.imitated import ImitatedCause
from mmdeploy_parity.models.preprocessing import (
    Steps,
    fit_steps,
    has_two_pipelines,
    pipeline_changes,
    reference_steps,
    step_kind,
    top_level_steps,
)
from mmdeploy_parity.models.reference import Imitation

WHERE = 'test_pipeline'
SOURCE = 'mmdeploy/codebase/mmdet/deploy/object_detection.py'


def _keeps_ratio(steps: Steps) -> bool:
    return any(step['type'] == 'Resize' and step.get('keep_ratio') for step in steps)


class AnyPipelineDiffers(ImitatedCause):
    id = 'test_pipeline_differs'
    summary = 'mmdeploy and mmdet use different test pipelines'
    description = (
        "mmdeploy preprocesses with the config's top-level test_pipeline, while the codebase tests with the pipeline "
        'of test_dataloader. The two differ in this config.'
    )
    advice = 'Give test_pipeline and test_dataloader.dataset.pipeline the same steps.'
    warning = "the export uses test_pipeline, which differs from the test dataloader's pipeline"
    step = 'preprocessing'

    def locate(self, export: Any) -> str | None:
        return WHERE if has_two_pipelines(export.deployment) else None

    def repair(self, export: Any) -> Repair:
        return Repair(model_cfg={'test_pipeline': reference_steps(export.deployment)})


class PipelineDiffers(AnyPipelineDiffers, DetectorCause):
    source = SOURCE
    nesting = -1

    def imitate(self, export: ExportedDetector) -> Imitation:
        steps = top_level_steps(export.deployment)
        return Imitation(self.id, edit_steps=lambda _: steps)


class _FixedShape(DetectorCause):
    """mmdeploy fits the pipeline to ``input_shape``."""

    source = SOURCE
    step = 'preprocessing'

    def imitate(self, export: ExportedDetector) -> Imitation:
        return Imitation(self.id, edit_steps=lambda steps: fit_steps(steps, export.deployment.input_shape))


class AnyKeepRatioDropped(ImitatedCause):
    id = 'keep_ratio_dropped'
    summary = 'Images are stretched, not resized in proportion'
    description = (
        'A fixed input_shape turns keep_ratio off, so the converted model sees images stretched to that shape, where '
        'PyTorch sees them in their own proportions.'
    )
    warning = 'input_shape makes the export ignore keep_ratio=True, so images will be stretched'


class KeepRatioDropped(AnyKeepRatioDropped, _FixedShape):
    advice = 'Run with --fix, which keeps the proportions and pads, or export with dynamic axes.'

    def locate(self, export: ExportedDetector) -> str | None:
        deployment = export.deployment
        return WHERE if deployment.input_shape and _keeps_ratio(top_level_steps(deployment)) else None

    def repair(self, export: ExportedDetector) -> Repair | NoRepair:
        shape, longest = export.deployment.input_shape or (0, 0), longest_edge(reference_steps(export.deployment))
        if not 0 < longest <= min(shape):
            return NoRepair(
                f"The model's own resize gives edges of up to {longest or 'any number of'} pixels, which the fixed "
                f'shape {shape[0]}x{shape[1]} cannot hold.'
            )
        return Repair(model_cfg=letterboxed(export, shape))


def _proportional_resize(steps: Steps) -> dict | None:
    return next((step for step in steps if step_kind(step) == 'Resize' and step.get('keep_ratio')), None)


def longest_edge(steps: Steps) -> int:
    """Return the longest edge that a resize in proportion gives, whichever way an image lies. 0 if there is none."""
    return int(np.max((_proportional_resize(steps) or {}).get('scale') or 0))


def letterboxed(export: ExportedDetector, shape: tuple[int, int]) -> dict[str, Steps]:
    """Return the changes to the model config that keep its resize in proportion, and pad to ``shape``."""
    steps = reference_steps(export.deployment)
    resize = _proportional_resize(steps) or {}
    # mmdeploy edits only the transforms whose type is exactly 'Resize'.
    resize['type'] = 'mmdet.Resize'
    pad = next((step for step in steps if step_kind(step) == 'Pad'), None)
    if pad is None:
        pad = dict(type='Pad', pad_val=dict(img=_neutral_colour(export)))
        steps.insert(steps.index(resize) + 1, pad)
    for key in ('pad_to_square', 'size_divisor'):
        pad.pop(key, None)
    pad['size'] = shape
    return pipeline_changes(export.deployment, steps)


def _neutral_colour(export: ExportedDetector) -> tuple[int, ...]:
    """Return the BGR colour that normalises to about 0, which is what mmdet's own padding holds."""
    preprocessor = export.deployment.model_cfg.model.get('data_preprocessor') or {}
    mean = [round(value) for value in preprocessor.get('mean') or (0, 0, 0)]
    return tuple(mean[::-1] if preprocessor.get('bgr_to_rgb') else mean)


class AnyInputSizeChanged(ImitatedCause):
    id = 'input_size_changed'
    summary = 'Images are resized to another size than in PyTorch'
    description = "The deploy config's input_shape replaces the size at which the model's own pipeline tests."
    advice = "Set input_shape to the model's test scale."
    warning = "input_shape differs from the size of the model's test pipeline"

    def repair(self, export: Any) -> NoRepair:
        return NoRepair("Only another input_shape would mend it, and that changes the model's input.")


class InputSizeChanged(AnyInputSizeChanged, _FixedShape):
    def locate(self, export: ExportedDetector) -> str | None:
        steps = top_level_steps(export.deployment)
        return WHERE if not _keeps_ratio(steps) and fit_steps(steps, export.deployment.input_shape) != steps else None
