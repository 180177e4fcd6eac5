"""Causes that give the converted model another input than PyTorch gets."""

from __future__ import annotations

from mmdeploy_parity.explain.causes.detector import DetectorCause, Export
from mmdeploy_parity.registry import CAUSES
from mmdeploy_parity.runners.preprocessing import Steps, fit_steps, reference_steps, top_level_steps
from mmdeploy_parity.runners.reference import Imitation

WHERE = 'test_pipeline'
_SOURCE = 'mmdeploy/codebase/mmdet/deploy/object_detection.py'


def _keeps_ratio(steps: Steps) -> bool:
    return any(step['type'] == 'Resize' and step.get('keep_ratio') for step in steps)


@CAUSES.register_module('test_pipeline_differs')
class PipelineDiffers(DetectorCause):
    id = 'test_pipeline_differs'
    description = (
        "mmdeploy preprocesses with the config's top-level test_pipeline, while mmdet tests with the pipeline of "
        'test_dataloader. The two differ in this config.'
    )
    source = _SOURCE
    advice = 'Give test_pipeline and test_dataloader.dataset.pipeline the same steps.'
    step = 'preprocessing'
    nesting = -1

    def locate(self, export: Export) -> str | None:
        return WHERE if reference_steps(export.deployment) != top_level_steps(export.deployment) else None

    def imitate(self, export: Export) -> Imitation:
        steps = top_level_steps(export.deployment)
        return Imitation(self.id, edit_steps=lambda _: steps)

    def foretell(self, export: Export) -> str | None:
        return "the export uses test_pipeline, which differs from the test dataloader's pipeline"


class _FixedShape(DetectorCause):
    """mmdeploy fits the pipeline to ``input_shape``."""

    source = _SOURCE
    step = 'preprocessing'

    def imitate(self, export: Export) -> Imitation:
        return Imitation(self.id, edit_steps=lambda steps: fit_steps(steps, export.deployment.input_shape))


@CAUSES.register_module('keep_ratio_dropped')
class KeepRatioDropped(_FixedShape):
    id = 'keep_ratio_dropped'
    description = (
        'A fixed input_shape turns keep_ratio off, so the converted model sees images stretched to that shape, where '
        'PyTorch sees them in their own proportions.'
    )
    advice = 'Run with --fix, which keeps the proportions and pads, or export with dynamic axes.'

    def locate(self, export: Export) -> str | None:
        deployment = export.deployment
        return WHERE if deployment.input_shape and _keeps_ratio(top_level_steps(deployment)) else None

    def foretell(self, export: Export) -> str | None:
        return 'input_shape makes the export ignore keep_ratio=True, so images will be stretched'


@CAUSES.register_module('input_size_changed')
class InputSizeChanged(_FixedShape):
    id = 'input_size_changed'
    description = "The deploy config's input_shape replaces the size at which the model's own pipeline tests."
    advice = "Set input_shape to the model's test scale."

    def locate(self, export: Export) -> str | None:
        steps = top_level_steps(export.deployment)
        return WHERE if not _keeps_ratio(steps) and fit_steps(steps, export.deployment.input_shape) != steps else None

    def foretell(self, export: Export) -> str | None:
        return "input_shape differs from the size of the model's test pipeline"
