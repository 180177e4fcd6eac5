"""Causes that more than one codebase has. Some ids are a detector's too, and take their words from there."""

from __future__ import annotations

from mmdeploy_parity.explain.causes import preprocessing, programs
from mmdeploy_parity.explain.causes.codebase import (
    CodebaseCause,
    ExportedModel,
    MendedInPipeline,
    SdkOnlyCause,
    editing,
)
from mmdeploy_parity.models.reference import Imitation
from mmdeploy_parity.tasks.codebases.steps import Normalisation, Renormalise, SdkResize

PIPELINE, PREPROCESSOR = 'test_pipeline', 'data_preprocessor'
RESIZES = ('Resize', 'ResizeEdge')


class PipelineDiffers(preprocessing.AnyPipelineDiffers, CodebaseCause):
    def imitations(self, export: ExportedModel) -> list[Imitation]:
        return [Imitation(self.id, edit_steps=lambda _: export.codebase.wrapper_steps())]


class HeadActivationDropped(CodebaseCause):
    id = 'head_activation_dropped'
    summary = "The activation in the head's predict is left out"
    description = (
        "The head applies an activation in its predict method, such as the sigmoid on RLE's uncertainties. The export "
        "calls the head's forward in its place, and for a classifier adds mmdeploy's own softmax or sigmoid."
    )
    advice = "Run with --fix, which exports the head's own predict."


class SdkNormalize(MendedInPipeline):
    id = 'sdk_normalize'
    summary = 'The SDK has another mean, std or colour order'
    description = (
        "pipeline.json has another mean, std or colour order than the model's data preprocessor, as when the config's "
        'top-level data_preprocessor is not the one that the model uses.'
    )

    def locate(self, export: ExportedModel) -> str | None:
        step = self._step(export)
        return PREPROCESSOR if export.sdk_step('Normalize') and step.own != step.other else None

    def imitations(self, export: ExportedModel) -> list[Imitation]:
        return [self._step(export).imitation(self.id)]

    def mend(self, export: ExportedModel) -> str:
        own = self._step(export).own
        export.sdk_step('Normalize').update(to_rgb=own.swaps, mean=own.mean, std=own.std)
        return "Normalize has the mean, std and colour order of the model's data preprocessor."

    def _step(self, export: ExportedModel) -> Renormalise:
        own = Normalisation.of_preprocessor(export.model.data_preprocessor)
        return Renormalise(own, Normalisation.of_settings({'to_rgb': True, **export.sdk_step('Normalize')}))


class SdkResizeBackend(SdkOnlyCause, programs.SdkResizeBackend):
    def locate(self, export: ExportedModel) -> str | None:
        return PIPELINE if export.step(*RESIZES).get('backend') == 'pillow' else None

    def imitations(self, export: ExportedModel) -> list[Imitation]:
        return [editing(self.id, RESIZES, lambda step: dict(step, backend='cv2'))]


class SdkResizeRounding(SdkOnlyCause, programs.SdkResizeRounding):
    def locate(self, export: ExportedModel) -> str | None:
        resize = export.step('Resize')
        return PIPELINE if resize.get('keep_ratio') and resize.get('scale') else None

    def imitations(self, export: ExportedModel) -> list[Imitation]:
        return [editing(self.id, ('Resize',), lambda step: SdkResize.like(step, step['scale'], keep_ratio=True))]
