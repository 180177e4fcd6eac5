"""The causes that lie in mmdeploy's SDK, which does its own pre- and post-processing around a detector."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mmdeploy_parity.explain.causes.application import ProgramCause
from mmdeploy_parity.explain.causes.base import Repair
from mmdeploy_parity.registry import CAUSES

if TYPE_CHECKING:
    from mmdeploy_parity.explain.causes.export import ExportedDetector


class SdkCause(ProgramCause):
    heading = "mmdeploy's SDK"
    source = "mmdeploy's C++ SDK"


class PipelineCause(SdkCause):
    """The SDK loses a setting that it would obey in another form. ``--fix`` writes it so in ``pipeline.json``."""

    advice = 'Run with --fix, which edits pipeline.json.'

    def repair(self, export: ExportedDetector) -> Repair:
        return Repair()


@CAUSES.register_module('sdk_clip')
class SdkClip(SdkCause):
    id = 'sdk_clip'
    summary = 'The SDK clips boxes a pixel inside the image'
    description = (
        'The SDK clips boxes to (width - 1, height - 1) of the image, drops those wholly outside it, and pastes masks '
        'into the clipped box.'
    )
    advice = 'No setting turns it off, and it seldom costs accuracy. Accept it.'


@CAUSES.register_module('sdk_pad_channel')
class SdkPadChannel(PipelineCause):
    id = 'sdk_pad_channel'
    summary = 'The SDK pads all channels with one value'
    description = "The SDK pads all three channels with the first value of Pad's colour."


@CAUSES.register_module('sdk_pad_value')
class SdkPadValue(PipelineCause):
    id = 'sdk_pad_value'
    summary = 'The SDK pads with 0, not with pad_value'
    description = "The data preprocessor's pad_value does not reach the SDK, which pads with 0."


@CAUSES.register_module('sdk_channel_order')
class SdkChannelOrder(PipelineCause):
    id = 'sdk_channel_order'
    summary = 'The SDK ignores rgb_to_bgr'
    description = "The data preprocessor's rgb_to_bgr does not reach the SDK, which leaves the channels as they are."


@CAUSES.register_module('sdk_min_bbox_size')
class SdkMinBboxSize(PipelineCause):
    id = 'sdk_min_bbox_size'
    summary = "The SDK drops boxes under the RPN's min_bbox_size"
    description = "The SDK applies the RPN's min_bbox_size to the final boxes."


@CAUSES.register_module('sdk_resize_backend')
class SdkResizeBackend(SdkCause):
    id = 'sdk_resize_backend'
    summary = 'The SDK resizes with OpenCV, not Pillow'
    description = "The SDK resizes with OpenCV where the pipeline asks for backend='pillow'."
    advice = "Test and train with OpenCV's resize, or accept it."


@CAUSES.register_module('sdk_resize_rounding')
class SdkResizeRounding(SdkCause):
    id = 'sdk_resize_rounding'
    summary = 'The SDK rounds some resized edges another way'
    description = 'The SDK holds the ratio of a resize in float32, so a few image sizes round to another edge.'
    advice = 'Accept it: the edge differs by one pixel, and at few sizes.'


@CAUSES.register_module('sdk_letterbox')
class SdkLetterbox(SdkCause):
    id = 'sdk_letterbox'
    summary = 'The SDK letterboxes in one step, not two'
    description = (
        "The SDK leaves out mmyolo's YOLOv5KeepRatioResize, and letterboxes in one bilinear step with one ratio. Under "
        'allow_scale_up=False it does not enlarge a small image.'
    )
    advice = "Accept it if your images are no smaller than the model's input. Otherwise enlarge them first."


@CAUSES.register_module('sdk_mask_paste')
class SdkMaskPaste(SdkCause):
    id = 'sdk_mask_paste'
    summary = 'The SDK enlarges masks in coarser steps'
    description = 'The SDK enlarges masks in steps of 1/32 of a cell, which moves a few pixels of their outline.'
    advice = 'Accept it.'


@CAUSES.register_module('sdk_mask_race')
class SdkMaskRace(SdkCause):
    id = 'sdk_mask_race'
    summary = 'The SDK reads outputs before they are written'
    description = (
        'On the CPU, the SDK reads the outputs of instance segmentation before they are written. Some calls lose boxes '
        'or give garbage, and more so on a busy machine.'
    )
    advice = 'Build the SDK with the stream().Wait() in instance_segmentation.cpp, or run the model without the SDK.'
