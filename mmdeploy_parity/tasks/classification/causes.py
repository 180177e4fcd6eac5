"""The causes of mmpretrain's classifiers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any

import numpy as np

from mmdeploy_parity.explain.causes.base import NoRepair, Repair
from mmdeploy_parity.explain.causes.codebase import (
    CodebaseCause,
    ExportedModel,
    MendedInPipeline,
    SdkOnlyCause,
    any_size,
    editing,
    restoring,
)
from mmdeploy_parity.models.codebase import step_name
from mmdeploy_parity.models.reference import Imitation
from mmdeploy_parity.tasks.codebases import causes as shared
from mmdeploy_parity.tasks.codebases.pooling import AdaptivePoolApproximated
from mmdeploy_parity.tasks.codebases.sizes import one_image_at_a_time
from mmdeploy_parity.tasks.codebases.steps import Normalisation, Renormalise, SdkCenterCrop, SdkResize
from mmdeploy_parity.upstream.patching import replaced

# The SDK's head for each kind of classifier. That for one label returns only the best few.
_SDK_READERS = dict(classification='LinearClsHead', multi_label='MultiLabelLinearClsHead')
_SDK_HEADS = (*_SDK_READERS.values(), 'ConformerHead')
# The heads whose scores mmdeploy's rewriter gives.
_EXPORTED_HEADS = ('ClsHead', 'MultiLabelClsHead', 'ConformerHead')


class PreprocessorDiffers(CodebaseCause):
    id = 'preprocessor_differs'
    summary = 'Images are normalised by another data_preprocessor'
    description = (
        "mmdeploy's wrapper normalises with the config's top-level data_preprocessor, while the classifier has one of "
        'its own. The two differ in this config.'
    )
    source = 'mmdeploy/codebase/mmpretrain/deploy/classification.py'
    advice = 'Give data_preprocessor and model.data_preprocessor the same mean, std and to_rgb.'
    hosts = ('wrapper',)
    step = 'preprocessing'
    warning = "mmdeploy's wrapper uses the top-level data_preprocessor, which differs from the model's"

    def locate(self, export: ExportedModel) -> str | None:
        step = self._step(export)
        return shared.PREPROCESSOR if step.own != step.other else None

    def imitations(self, export: ExportedModel) -> list[Imitation]:
        return [self._step(export).imitation(self.id)]

    def repair(self, export: ExportedModel) -> Repair:
        return Repair(model_cfg={shared.PREPROCESSOR: export.deployment.model_cfg.model.data_preprocessor})

    def _step(self, export: ExportedModel) -> Renormalise:
        own = Normalisation.of_preprocessor(export.model.data_preprocessor)
        settings = export.deployment.model_cfg.get(shared.PREPROCESSOR)
        return Renormalise(own, Normalisation.of_settings(settings) if settings else own)


class HeadActivationDropped(shared.HeadActivationDropped):
    source = 'mmdeploy/codebase/mmpretrain/models/classifiers/base.py'

    def locate(self, export: ExportedModel) -> str | None:
        overridden = [] if export.restores('activation') else list(self._overridden(export.model.head))
        return f'head.{overridden[0]}' if overridden else None

    def imitations(self, export: ExportedModel) -> list[Imitation]:
        @contextmanager
        def inheriting(model: Any) -> Iterator[None]:
            with ExitStack() as stack:
                for name, inherited in self._overridden(model.head).items():
                    stack.enter_context(replaced(model.head, name, MethodType(inherited, model.head)))
                yield

        return [Imitation(self.id, patch=inheriting)]

    def repair(self, export: ExportedModel) -> Repair:
        changes = {**one_image_at_a_time(export), 'codebase_config.restore.activation': True}
        return restoring(
            export, "The file takes one image at a time, since the head's predict loops over them.", changes
        )

    def _overridden(self, head: Any) -> dict[str, Callable]:
        base = next(kind for kind in type(head).__mro__ if kind.__name__ in _EXPORTED_HEADS)
        inherited = {name: getattr(base, name) for name in ('predict', '_get_predictions')}
        return {name: method for name, method in inherited.items() if getattr(type(head), name) is not method}


class SdkInterpolation(MendedInPipeline):
    id = 'sdk_interpolation'
    summary = 'The SDK always resizes bilinearly'
    description = "ResizeEdge's interpolation, such as bicubic, does not reach the SDK, which resizes bilinearly."

    def locate(self, export: ExportedModel) -> str | None:
        resize = export.step(*shared.RESIZES)
        return shared.PIPELINE if resize and _filter(resize) != _filter(export.sdk_step('Resize')) else None

    def imitations(self, export: ExportedModel) -> list[Imitation]:
        theirs = _filter(export.sdk_step('Resize'))
        return [editing(self.id, shared.RESIZES, lambda step: dict(step, interpolation=theirs))]

    def mend(self, export: ExportedModel) -> str:
        own = _filter(export.step(*shared.RESIZES))
        export.sdk_step('Resize')['interpolation'] = own
        return f'Resize interpolates with {own}.'


def _filter(step: dict[str, Any]) -> str:
    return step.get('interpolation', 'bilinear')


class SdkResizeEdge(MendedInPipeline):
    id = 'sdk_resize_edge'
    summary = 'The SDK resizes to another edge length'
    description = (
        'For ResizeEdge the SDK always takes the shorter edge, and then fits the image into that size once more '
        '(keep_ratio), which makes an edge a pixel shorter at some proportions.'
    )

    def locate(self, export: ExportedModel) -> str | None:
        resize = export.step('ResizeEdge')
        departs = export.sdk_step('Resize').get('keep_ratio') or resize.get('edge', 'short') != 'short'
        return shared.PIPELINE if resize and departs else None

    def imitations(self, export: ExportedModel) -> list[Imitation]:
        again = bool(export.sdk_step('Resize').get('keep_ratio'))
        return [
            editing(self.id, ('ResizeEdge',), lambda step: SdkResize.like(step, (step['scale'], -1), keep_ratio=again))
        ]

    def repair(self, export: ExportedModel) -> Repair | NoRepair:
        is_short = export.step('ResizeEdge').get('edge', 'short') == 'short'
        return Repair() if is_short else NoRepair('The SDK can resize only by the shorter edge.')

    def mend(self, export: ExportedModel) -> str:
        export.sdk_step('Resize')['keep_ratio'] = False
        return 'Resize sets the shorter edge, and no longer applies keep_ratio after that.'


class SdkCropRounding(SdkOnlyCause):
    id = 'sdk_center_crop'
    summary = "The SDK's centre crop lies a pixel off"
    description = (
        "Where CenterCrop's margin is odd, the SDK rounds up and mmcv to even, so crops can lie a pixel apart."
    )
    advice = 'Run with --fix, which crops inside the graph, or accept it.'

    def locate(self, export: ExportedModel) -> str | None:
        return shared.PIPELINE if export.step('CenterCrop') and export.sdk_step('CenterCrop') else None

    def imitations(self, export: ExportedModel) -> list[Imitation]:
        return [editing(self.id, ('CenterCrop',), lambda step: SdkCenterCrop(_crop_size(step)))]

    def repair(self, export: ExportedModel) -> Repair | NoRepair:
        last = export.codebase.wrapper_steps()[-2]
        if step_name(last) != 'CenterCrop' or last.get('auto_pad'):
            return NoRepair('The graph can crop only where a plain CenterCrop is the last step.')
        changes = {**any_size(export, outputs_too=False), 'codebase_config.restore.center_crop': _crop_size(last)}
        return restoring(export, "The file's height and width are not fixed, since it does the cropping.", changes)

    def mend(self, export: ExportedModel) -> str | None:
        if not export.restores('center_crop'):
            return None
        export.pipeline['pipeline']['tasks'][0]['transforms'].remove(export.sdk_step('CenterCrop'))
        return 'CenterCrop is left to the graph.'


def _crop_size(step: dict[str, Any]) -> tuple[int, int]:
    first, second = np.resize(step['crop_size'], 2).tolist()
    return first, second


def sdk_lacks_head(pipeline: dict[str, Any]) -> bool:
    return pipeline['pipeline']['tasks'][-1]['component'] not in _SDK_HEADS


def sdk_crash_warning(export: ExportedModel) -> str | None:
    if sdk_lacks_head(export.pipeline):
        return "The SDK crashes on the name of this classifier's head. Run with --fix, which edits pipeline.json."
    if export.sdk_step('EfficientNetCenterCrop'):
        return 'The SDK has no EfficientNetCenterCrop. Test with ResizeEdge and CenterCrop, or do without the SDK.'
    return None


def mend_head(export: ExportedModel) -> list[str]:
    """Name a linear head in the place of one that the SDK lacks. The graph gives final scores for any head."""
    if not sdk_lacks_head(export.pipeline):
        return []
    last = export.pipeline['pipeline']['tasks'][-1]
    unknown, last['component'] = last['component'], _SDK_READERS[export.codebase.kind]
    return [f'{last["component"]} reads the scores, since the SDK has no {unknown}.']


# In the order in which their imitations are applied.
CLASSIFICATION_CAUSES: list[CodebaseCause] = [
    shared.PipelineDiffers(),
    shared.SdkResizeBackend(),
    SdkInterpolation(),
    shared.SdkResizeRounding(),
    SdkResizeEdge(),
    SdkCropRounding(),
    PreprocessorDiffers(),
    shared.SdkNormalize(),
    AdaptivePoolApproximated(),
    HeadActivationDropped(),
]
