"""The causes of mmseg's segmentors."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import cv2
import numpy as np
import torch
from mmengine import ConfigDict
from mmengine.structures import PixelData

from mmdeploy_parity.explain.causes import fixed_shape, preprocessing
from mmdeploy_parity.explain.causes.base import NoRepair, Repair
from mmdeploy_parity.explain.causes.codebase import CodebaseCause, ExportedModel, SdkOnlyCause, restoring
from mmdeploy_parity.explain.causes.detector import intercept
from mmdeploy_parity.models.codebase import step_name
from mmdeploy_parity.models.preprocessing import Steps, pipeline_changes, reference_steps
from mmdeploy_parity.models.reference import Imitation
from mmdeploy_parity.repair.codebases import RESIZES_SCORES
from mmdeploy_parity.repair.codebases.letterbox import mark_letterbox
from mmdeploy_parity.tasks.codebases import causes as shared
from mmdeploy_parity.tasks.codebases.pooling import AdaptivePoolApproximated
from mmdeploy_parity.tasks.codebases.sizes import with_dynamic_axes
from mmdeploy_parity.tasks.codebases.steps import Normalisation
from mmdeploy_parity.upstream.patching import replaced

_WRAPPER = 'mmdeploy/codebase/mmseg/deploy/segmentation_model.py'
_POST_PROCESSING = 'postprocess_result'


class _FixedShape(CodebaseCause):
    source = 'mmdeploy/codebase/mmseg/deploy/segmentation.py'
    step = 'preprocessing'

    def imitations(self, export: ExportedModel) -> list[Imitation]:
        return [Imitation(self.id, edit_steps=export.codebase.fit_steps)]

    def repair(self, export: ExportedModel) -> Repair | NoRepair:
        return with_dynamic_axes(export)

    def _changed_resize(self, export: ExportedModel) -> dict[str, Any] | None:
        steps = export.codebase.wrapper_steps()
        for step, fitted in zip(steps, export.codebase.fit_steps(steps)):
            if {'keep_ratio': False, **step} != {'keep_ratio': False, **fitted}:
                return step
        return None


class KeepRatioDropped(preprocessing.AnyKeepRatioDropped, _FixedShape):
    advice = 'Run with --fix, which exports with dynamic axes for ONNX Runtime, and pads to one shape for RKNN.'

    def locate(self, export: ExportedModel) -> str | None:
        return shared.PIPELINE if (self._changed_resize(export) or {}).get('keep_ratio') else None

    def repair(self, export: ExportedModel) -> Repair | NoRepair:
        return _letterboxed(export) if export.deployment.backend == 'rknn' else super().repair(export)


def _letterboxed(export: ExportedModel) -> Repair | NoRepair:
    """Keep the model's own resize, and pad to a shape that holds every sample."""
    *loading, resize, packing = export.codebase.loading(reference_steps(export.deployment))
    if step_name(resize) != 'Resize' or export.largest_input is None:
        return NoRepair('The image can be padded to one shape only where Resize is the last step of the pipeline.')
    width, height = export.largest_input()
    own = Normalisation.of_preprocessor(export.model.data_preprocessor)
    colour = tuple(round(value) for value in (own.mean[::-1] if own.swaps else own.mean))
    # mmdeploy edits only the transforms whose type is exactly 'Resize'.
    padded = [dict(resize, type='mmseg.Resize'), dict(type='Pad', size=(width, height), pad_val=dict(img=colour))]
    scores = _resizing_scores(export)
    changes = {
        **scores.deploy_cfg,
        'codebase_config.restore.letterbox': True,
        f'{export.deployment.ir_section}.input_shape': [width, height],
        'backend_config.input_size_list': [[3, height, width]],
    }
    price = (
        f'The input is {width}x{height}, the least that holds each test image after Resize. A larger one is refused.'
    )
    return Repair(changes, pipeline_changes(export.deployment, [*loading, *padded, packing]), price=price)


class PadEnlarged(CodebaseCause):
    id, summary, advice = fixed_shape.PadEnlarged.id, fixed_shape.PadEnlarged.summary, fixed_shape.PadEnlarged.advice
    description = (
        "One fixed shape holds images of several proportions, so some are padded where the model's own pipeline does "
        'not pad them. That changes the features near the right and bottom edges, and any pooling over the image.'
    )
    source = 'the fixed input_shape'
    step = 'preprocessing'

    def locate(self, export: ExportedModel) -> str | None:
        return shared.PIPELINE if export.restores('letterbox') else None

    def imitations(self, export: ExportedModel) -> list[Imitation]:
        def post_process(original: Callable, seg_logits: torch.Tensor, data_samples: list) -> list:
            mark_letterbox(seg_logits, data_samples)
            return original(seg_logits, data_samples)

        steps = export.codebase.wrapper_steps()
        return [Imitation(self.id, lambda _: steps, lambda model: intercept(model, _POST_PROCESSING, post_process))]

    def repair(self, export: ExportedModel) -> NoRepair:
        return NoRepair('One shape must hold images of all proportions. Those of one proportion need no padding.')


class InputSizeChanged(preprocessing.AnyInputSizeChanged, _FixedShape):
    def locate(self, export: ExportedModel) -> str | None:
        resize = self._changed_resize(export)
        return shared.PIPELINE if resize and not resize.get('keep_ratio') else None


class SlideModeDropped(CodebaseCause):
    id = 'slide_mode_dropped'
    summary = 'The whole image replaces sliding windows'
    description = "mmseg averages the scores of sliding windows (mode='slide'). The export sees the whole image."
    source = 'mmdeploy/codebase/mmseg/models/segmentors/'
    advice = 'Run with --fix, which slides the windows inside the graph.'
    warning = "the export ignores mode='slide', and runs on the whole image"

    def locate(self, export: ExportedModel) -> str | None:
        slides = (export.model.test_cfg or {}).get('mode') == 'slide'
        return 'test_cfg' if slides and not export.restores('slide') else None

    def imitations(self, export: ExportedModel) -> list[Imitation]:
        whole = ConfigDict(export.model.test_cfg, mode='whole')
        return [Imitation(self.id, patch=lambda model: replaced(model, 'test_cfg', whole), changes_features=True)]

    def repair(self, export: ExportedModel) -> Repair:
        price = 'The network runs on all windows as one batch, so it computes their overlap again.'
        return restoring(export, price, {'codebase_config.restore.slide': True})


def _resizing_scores(export: ExportedModel) -> Repair:
    changes = {
        'codebase_config.with_argmax': False,
        'codebase_config.model_type': RESIZES_SCORES,
        'codebase_config.restore.align_corners': export.model.align_corners,
    }
    price = (
        'The file gives a score for each class in the place of labels, and the host resizes them all. '
        "mmdeploy's Python API needs mmdeploy_parity installed for that."
    )
    return restoring(export, price, changes)


def _has_stock_wrapper(export: ExportedModel) -> bool:
    return export.options.get('model_type') != RESIZES_SCORES


class ArgmaxBeforeResize(CodebaseCause):
    id = 'argmax_before_resize'
    summary = 'Labels are resized, not scores'
    description = (
        "mmseg resizes the scores to the image and then takes each pixel's class. The deployed model takes the class "
        'first and resizes the labels by nearest neighbour, so outlines are stepped and lie further right and down.'
    )
    source = _WRAPPER
    advice = 'Run with --fix. with_argmax=False alone mends the SDK, but not the Python wrapper.'
    step = 'host post-processing'

    def locate(self, export: ExportedModel) -> str | None:
        if export.host == 'sdk':
            return _POST_PROCESSING if export.sdk_params.get('with_argmax', True) else None
        return _POST_PROCESSING if export.host == 'application' or _has_stock_wrapper(export) else None

    def imitations(self, export: ExportedModel) -> list[Imitation]:
        # The libraries differ in which of two equally near pixels they take.
        resizes = dict(wrapper=[_torch_nearest], sdk=[_opencv_nearest], application=[_opencv_nearest, _torch_nearest])
        return [
            Imitation(f'{self.id} {resize.__name__}', patch=partial(_labelling_first, resize))
            for resize in resizes[export.host]
        ]

    def repair(self, export: ExportedModel) -> Repair:
        return _resizing_scores(export)


def _torch_nearest(labels: torch.Tensor, size: tuple[int, int]) -> torch.Tensor:
    return torch.nn.functional.interpolate(labels[None].float(), size)[0].long()


def _opencv_nearest(labels: torch.Tensor, size: tuple[int, int]) -> torch.Tensor:
    resized = cv2.resize(labels[0].cpu().numpy().astype(np.int32), size[::-1], interpolation=cv2.INTER_NEAREST)
    return torch.from_numpy(resized[None])


def _labelling_first(resize: Callable, model: Any) -> AbstractContextManager:
    def post_process(original: Callable, seg_logits: torch.Tensor, data_samples: list) -> list:
        (sample,) = data_samples
        size = tuple(sample.ori_shape)
        left, right, top, bottom = map(int, sample.get('img_padding_size', (0, 0, 0, 0)))
        sample.set_metainfo(dict(ori_shape=(seg_logits.shape[2] - top - bottom, seg_logits.shape[3] - left - right)))
        original(seg_logits, data_samples)
        sample.pred_sem_seg = PixelData(data=resize(sample.pred_sem_seg.data, size))
        return data_samples

    return intercept(model, _POST_PROCESSING, post_process)


def _pads(export: ExportedModel) -> bool:
    return bool(getattr(export.model.data_preprocessor, 'test_cfg', None))


class PaddingNotCropped(CodebaseCause):
    id = 'padding_not_cropped'
    summary = 'The padding is not cropped off the result'
    description = (
        "The data preprocessor's test_cfg pads the input, and mmseg crops that off the result. mmdeploy's wrapper "
        'resizes the result with its padding, so the map is squeezed towards the top left.'
    )
    source = _WRAPPER
    advice = 'Run with --fix. In your own program, crop the padding before you resize.'
    hosts = ('wrapper', 'application')
    step = 'host post-processing'
    warning = "mmdeploy's wrapper does not crop the padding of the data preprocessor's test_cfg, so maps are squeezed"

    def locate(self, export: ExportedModel) -> str | None:
        may_skip_it = export.host == 'application' or _has_stock_wrapper(export)
        return _POST_PROCESSING if _pads(export) and may_skip_it else None

    def imitations(self, export: ExportedModel) -> list[Imitation]:
        def post_process(original: Callable, seg_logits: torch.Tensor, data_samples: list) -> list:
            (sample,) = data_samples
            sample.set_metainfo(dict(img_padding_size=(0, 0, 0, 0)))
            if export.host == 'wrapper' and sample.ori_shape == sample.img_shape:  # Then it does not resize at all.
                sample.set_metainfo(dict(ori_shape=tuple(seg_logits.shape[2:])))
            return original(seg_logits, data_samples)

        return [Imitation(self.id, patch=lambda model: intercept(model, _POST_PROCESSING, post_process))]

    def repair(self, export: ExportedModel) -> Repair:
        return _resizing_scores(export)


class SdkPaddingDropped(SdkOnlyCause):
    id = 'sdk_padding_dropped'
    summary = 'The SDK does not pad the image'
    description = "The SDK does not pad as the data preprocessor's test_cfg says, so the network sees another size."
    advice = 'Run with --fix, which pads and crops inside the graph.'

    def locate(self, export: ExportedModel) -> str | None:
        return shared.PREPROCESSOR if _pads(export) and not export.restores('padding') else None

    def imitations(self, export: ExportedModel) -> list[Imitation]:
        return [Imitation(self.id, patch=lambda model: replaced(model.data_preprocessor, 'test_cfg', None))]

    def repair(self, export: ExportedModel) -> Repair:
        return restoring(export, 'The graph pads and crops.', {'codebase_config.restore.padding': True})


class SdkStepsDropped(SdkOnlyCause):
    id = 'sdk_steps_dropped'
    summary = 'The SDK skips the steps after the first Resize'
    description = "Of a segmentor's pipeline the SDK gets the first Resize alone, and no later step such as a padding."
    advice = 'Test and train without those steps, or accept it.'

    def locate(self, export: ExportedModel) -> str | None:
        steps = export.codebase.wrapper_steps()
        return shared.PIPELINE if len(steps) > 3 and step_name(steps[1]) == 'Resize' else None

    def imitations(self, export: ExportedModel) -> list[Imitation]:
        def first_and_last(steps: Steps) -> Steps:
            return [*steps[:2], steps[-1]]

        return [Imitation(self.id, edit_steps=first_and_last)]


class SdkAlignCorners(SdkOnlyCause):
    id = 'sdk_align_corners'
    summary = 'The SDK resizes scores without align_corners'
    description = "The SDK resizes the scores to the image without the head's align_corners=True."
    advice = 'Accept it: outlines move by less than a pixel of the input.'

    def locate(self, export: ExportedModel) -> str | None:
        resizes_scores = not export.sdk_params.get('with_argmax', True)
        return _POST_PROCESSING if export.model.align_corners and resizes_scores else None

    def imitations(self, export: ExportedModel) -> list[Imitation]:
        return [Imitation(self.id, patch=lambda model: replaced(model, 'align_corners', False))]


# In the order in which their imitations are applied.
SEGMENTATION_CAUSES: list[CodebaseCause] = [
    shared.PipelineDiffers(),
    KeepRatioDropped(),
    InputSizeChanged(),
    PadEnlarged(),
    SdkStepsDropped(),
    shared.SdkResizeBackend(),
    shared.SdkResizeRounding(),
    shared.SdkNormalize(),
    SdkPaddingDropped(),
    SlideModeDropped(),
    AdaptivePoolApproximated(),
    SdkAlignCorners(),
    ArgmaxBeforeResize(),
    PaddingNotCropped(),
]
