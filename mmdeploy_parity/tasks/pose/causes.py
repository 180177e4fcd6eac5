"""The causes of mmpose's top-down estimators."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, cast

from torch.overrides import TorchFunctionMode

from mmdeploy_parity.explain.causes.base import NoRepair, Repair
from mmdeploy_parity.explain.causes.codebase import (
    CodebaseCause,
    ExportedModel,
    MendedInPipeline,
    SdkOnlyCause,
    editing,
    restoring,
)
from mmdeploy_parity.explain.causes.detector import intercept
from mmdeploy_parity.models.codebase import step_name
from mmdeploy_parity.models.preprocessing import Steps
from mmdeploy_parity.models.reference import Imitation
from mmdeploy_parity.tasks.codebases import causes as shared
from mmdeploy_parity.tasks.codebases.pooling import AdaptivePoolApproximated
from mmdeploy_parity.tasks.pose.codebase import Pose
from mmdeploy_parity.tasks.pose.crop import SdkCrop, WidenBox
from mmdeploy_parity.tasks.pose.peaks import leaving_peaks, refining_udp_as_the_sdk, sdk_leaves
from mmdeploy_parity.upstream.patching import replaced

AFFINE, BOX = 'TopdownAffine', 'GetBBoxCenterScale'
USUAL_PADDING = 1.25

_DECODER = 'head.decoder'
_SDK_BOX = 'TopDownGetBboxCenterScale'
_SDK_KERNEL = 11
_ACTIVATIONS = frozenset({'sigmoid', 'softmax', 'tanh', 'relu', 'softplus', 'exp'})


def _without_setting(cause_id: str, name: str) -> Imitation:
    def patch(model: Any) -> AbstractContextManager:
        return replaced(model, 'test_cfg', {key: value for key, value in model.test_cfg.items() if key != name})

    return Imitation(cause_id, patch=patch)


def codec_name(export: ExportedModel) -> str:
    return type(getattr(export.model.head, 'decoder', None)).__name__


def _restoring_outputs(export: ExportedModel, price: str, name: str, value: Any) -> Repair | NoRepair:
    if export.options.get('export_postprocess'):
        return NoRepair('It can be restored only with export_postprocess=False.')
    if not codec_name(export).endswith(('Heatmap', 'SimCCLabel', 'RegressionLabel')):
        return NoRepair('It can be restored only for heatmaps, SimCC and regression.')
    return restoring(export, price, {f'codebase_config.restore.{name}': value})


class FlipTestDropped(CodebaseCause):
    id = 'flip_test_dropped'
    summary = "The mirror image's result is not averaged in"
    description = 'mmpose averages the results of an image and of its mirror image (flip_test). The export does not.'
    source = 'mmdeploy/codebase/mmpose/deploy/pose_detection.py'
    advice = 'Run with --fix, which mirrors inside the graph at twice the work, or accept it.'
    warning = 'the export ignores flip_test=True'

    def locate(self, export: ExportedModel) -> str | None:
        return 'test_cfg' if export.model.test_cfg.get('flip_test') and not export.restores('flip_indices') else None

    def imitations(self, export: ExportedModel) -> list[Imitation]:
        return [_without_setting(self.id, 'flip_test')]

    def repair(self, export: ExportedModel) -> Repair | NoRepair:
        meta = export.model.metainfo or cast(Pose, export.codebase).dataset_meta
        return _restoring_outputs(export, 'The network runs twice.', 'flip_indices', list(meta['flip_indices']))


class KeypointIndicesDropped(CodebaseCause):
    id = 'keypoint_indices_dropped'
    summary = 'output_keypoint_indices is ignored'
    description = "mmpose returns the keypoints that output_keypoint_indices lists. The export gives all of the head's."
    source = 'mmdeploy/codebase/mmpose/models/pose_estimators/base.py'
    advice = 'Run with --fix, which selects them inside the graph.'
    warning = 'the export ignores output_keypoint_indices'

    def locate(self, export: ExportedModel) -> str | None:
        selects = export.model.test_cfg.get('output_keypoint_indices') is not None
        return 'test_cfg' if selects and not export.restores('keypoint_indices') else None

    def imitations(self, export: ExportedModel) -> list[Imitation]:
        return [_without_setting(self.id, 'output_keypoint_indices')]

    def repair(self, export: ExportedModel) -> Repair | NoRepair:
        indices = list(export.model.test_cfg['output_keypoint_indices'])
        return _restoring_outputs(export, '', 'keypoint_indices', indices)


class HeadActivationDropped(shared.HeadActivationDropped):
    source = 'mmdeploy/codebase/mmpose/models/pose_estimators/base.py'

    def locate(self, export: ExportedModel) -> str | None:
        predicts = export.restores('activation') or export.restores('flip_indices') or export.codebase.kind == 'poses'
        named = inspect.unwrap(export.model.head.predict).__code__.co_names
        return 'head.predict' if _ACTIVATIONS.intersection(named) and not predicts else None

    def imitations(self, export: ExportedModel) -> list[Imitation]:
        return [Imitation(self.id, patch=_without_activations)]

    def repair(self, export: ExportedModel) -> Repair | NoRepair:
        return _restoring_outputs(export, '', 'activation', True)


class _SkippingActivations(TorchFunctionMode):
    """Skips the activations that are called outside the head's ``forward`` and ``decode``."""

    is_inside = False

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        skips = not self.is_inside and getattr(function, '__name__', '') in _ACTIVATIONS
        return args[0].clone() if skips else function(*args, **kwargs or {})

    def outside(self, original: Callable, **arguments: Any) -> Any:
        with self:
            return original(**arguments)

    def inside(self, original: Callable, **arguments: Any) -> Any:
        with replaced(self, 'is_inside', True):
            return original(**arguments)


@contextmanager
def _without_activations(model: Any) -> Iterator[None]:
    mode, head = _SkippingActivations(), model.head
    with ExitStack() as stack:
        for name, around in dict(predict=mode.outside, forward=mode.inside, decode=mode.inside).items():
            stack.enter_context(intercept(head, name, around))
        yield


class SdkBoxPadding(MendedInPipeline):
    id = 'sdk_box_padding'
    summary = 'The SDK always enlarges boxes by 1.25'
    description = "pipeline.json enlarges each box by 1.25, whatever the padding of the config's GetBBoxCenterScale."

    def locate(self, export: ExportedModel) -> str | None:
        own, theirs = (step.get('padding', USUAL_PADDING) for step in (export.step(BOX), export.sdk_step(_SDK_BOX)))
        return BOX if own != theirs else None

    def imitations(self, export: ExportedModel) -> list[Imitation]:
        theirs = export.sdk_step(_SDK_BOX).get('padding', USUAL_PADDING)
        return [editing(self.id, (BOX,), lambda step: dict(step, padding=theirs))]

    def mend(self, export: ExportedModel) -> str:
        own = export.step(BOX).get('padding', USUAL_PADDING)
        export.sdk_step(_SDK_BOX)['padding'] = own
        return f'Boxes are enlarged by {own:g}.'


class SdkUdp(SdkOnlyCause):
    id = 'sdk_udp'
    summary = 'The SDK crops without UDP, and decodes with it'
    description = "The SDK crops without use_udp, yet decodes with it, so points drift towards the box's far corner."
    advice = 'No setting turns it on. Use a model without UDP, crop in your own program, or accept it.'

    def locate(self, export: ExportedModel) -> str | None:
        return AFFINE if export.step(AFFINE).get('use_udp') else None

    def imitations(self, export: ExportedModel) -> list[Imitation]:
        return [editing(self.id, (AFFINE,), lambda step: dict(step, use_udp=False))]


class SdkWholePixelCrop(SdkOnlyCause):
    id = 'sdk_crop'
    summary = 'The SDK crops on whole pixels'
    description = (
        'The SDK makes a box one pixel wider and higher, and crops and resizes on whole pixels where mmpose warps. '
        'The network sees a slightly shifted object.'
    )
    advice = 'No setting turns it off, and every top-down model has it. Accept it.'

    def locate(self, export: ExportedModel) -> str | None:
        return AFFINE if export.step(AFFINE) and export.step(BOX) else None

    def imitations(self, export: ExportedModel) -> list[Imitation]:
        def edit_steps(steps: Steps) -> Steps:
            padding = next(step for step in steps if step_name(step) == BOX).get('padding', USUAL_PADDING)
            edited: list[Any] = [WidenBox()]
            for step in steps:
                is_affine = step_name(step) == AFFINE
                edited.append(SdkCrop(tuple(step['input_size']), padding, step.get('use_udp')) if is_affine else step)
            return edited

        return [Imitation(self.id, edit_steps=edit_steps)]


def _uses_dark(export: ExportedModel) -> str | None:
    """Return the name of the decoder's attribute that switches DARK on, if it is on."""
    decoder = getattr(export.model.head, 'decoder', None)
    return next((name for name in ('unbiased', 'use_dark') if getattr(decoder, name, False)), None)


def _sdk_uses_dark(export: ExportedModel) -> bool:
    return export.sdk_params.get('post_process') == 'unbiased'


class SdkDarkDropped(MendedInPipeline):
    id = 'sdk_dark_dropped'
    summary = 'The SDK decodes without DARK'
    description = 'The codec refines peaks by DARK (unbiased or use_dark). The SDK is set to decode without it.'

    def locate(self, export: ExportedModel) -> str | None:
        return _DECODER if _uses_dark(export) and not _sdk_uses_dark(export) else None

    def imitations(self, export: ExportedModel) -> list[Imitation]:
        flag = str(_uses_dark(export))
        return [Imitation(self.id, patch=lambda model: replaced(model.head.decoder, flag, False))]

    def repair(self, export: ExportedModel) -> Repair | NoRepair:
        return Repair() if _uses_dark(export) == 'unbiased' else NoRepair('The SDK has no DARK for SimCC.')

    def mend(self, export: ExportedModel) -> str | None:
        if _uses_dark(export) != 'unbiased':
            return None
        export.sdk_params['post_process'] = 'unbiased'
        return "post_process is 'unbiased'."


class SdkBlurKernel(MendedInPipeline):
    id = 'sdk_blur_kernel'
    summary = 'The SDK ignores blur_kernel_size'
    description = 'The SDK blurs heatmaps with a kernel of 11 before it refines peaks, whatever blur_kernel_size is.'

    def locate(self, export: ExportedModel) -> str | None:
        blurs = _sdk_uses_dark(export) or export.sdk_params.get('use_udp')
        return _DECODER if blurs and self._own(export) != self._theirs(export) else None

    def imitations(self, export: ExportedModel) -> list[Imitation]:
        theirs = self._theirs(export)
        return [Imitation(self.id, patch=lambda model: replaced(model.head.decoder, 'blur_kernel_size', theirs))]

    def mend(self, export: ExportedModel) -> str:
        export.sdk_params['modulate_kernel'] = self._own(export)
        return f'modulate_kernel is {self._own(export)}.'

    def _own(self, export: ExportedModel) -> int:
        return getattr(export.model.head.decoder, 'blur_kernel_size', _SDK_KERNEL)

    def _theirs(self, export: ExportedModel) -> int:
        return export.sdk_params.get('modulate_kernel', _SDK_KERNEL)


class SdkPeakNotRefined(SdkOnlyCause):
    id = 'sdk_peak_not_refined'
    summary = 'The SDK leaves some peaks unrefined'
    description = "The SDK leaves a peak on its cell where it lies at the heatmap's edge or, under DARK, is very flat."
    advice = 'Accept it: such points are seldom visible.'

    def locate(self, export: ExportedModel) -> str | None:
        return _DECODER if codec_name(export) == 'MSRAHeatmap' else None

    def imitations(self, export: ExportedModel) -> list[Imitation]:
        return [Imitation(self.id, patch=lambda model: leaving_peaks(model.head.decoder, sdk_leaves))]


class SdkUdpRefinement(SdkOnlyCause):
    id = 'sdk_udp_refinement'
    summary = 'The SDK refines peaks near an edge wrongly'
    description = (
        "To refine a peak under UDP, the SDK mirrors the heatmap's edges where mmpose takes zeros, and reads past the "
        'right and lower edge. Points near an edge move, some of them far.'
    )
    advice = 'Accept it, or decode in your own program.'

    def locate(self, export: ExportedModel) -> str | None:
        is_udp = codec_name(export) == 'UDPHeatmap' and export.model.head.decoder.heatmap_type == 'gaussian'
        return _DECODER if is_udp else None

    def imitations(self, export: ExportedModel) -> list[Imitation]:
        return [Imitation(self.id, patch=lambda model: refining_udp_as_the_sdk(model.head.decoder))]


# In the order in which their imitations are applied.
POSE_CAUSES: list[CodebaseCause] = [
    SdkBoxPadding(),
    SdkUdp(),
    SdkWholePixelCrop(),
    shared.SdkNormalize(),
    FlipTestDropped(),
    HeadActivationDropped(),
    AdaptivePoolApproximated(),
    KeypointIndicesDropped(),
    SdkDarkDropped(),
    SdkBlurKernel(),
    SdkPeakNotRefined(),
    SdkUdpRefinement(),
]
