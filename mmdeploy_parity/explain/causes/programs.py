"""The causes that lie in the program around a model: the user's application, or mmdeploy's SDK."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from mmdeploy_parity.explain.causes.base import Cause, Repair
from mmdeploy_parity.registry import CAUSES

if TYPE_CHECKING:
    from mmdeploy_parity.explain.causes.export import ExportedDetector


class ProgramCause(Cause):
    """It is proven by a NumPy program that makes the same fault around the same model.

    Attributes:
        heading: Its group in the manual.
    """

    heading: ClassVar[str] = 'Applications'
    source = 'your program'


@CAUSES.register_module('app_resize')
class AppResize(ProgramCause):
    id = 'app_resize'
    summary = 'The program resizes the image in another way'
    description = (
        'The program resizes the image in another way: to other proportions, another size or by another filter.'
    )
    advice = 'Resize as the input contract says.'


@CAUSES.register_module('app_padding')
class AppPadding(ProgramCause):
    id = 'app_padding'
    summary = 'The program pads the image in another way'
    description = 'The program pads at another side, to another size or with another value.'
    advice = 'Pad as the input contract says.'


@CAUSES.register_module('app_rescale')
class AppRescale(ProgramCause):
    id = 'app_rescale'
    summary = 'Boxes are mapped back to the image wrongly'
    description = 'The program maps boxes back to the image by the wrong factor, or with the wrong offset.'
    advice = 'Subtract the padding at the left and the top, then divide by resized size / image size, in x and in y.'


@CAUSES.register_module('app_box_format')
class AppBoxFormat(ProgramCause):
    id = 'app_box_format'
    summary = 'Boxes are read or written in another format'
    description = "The program reads or writes a box's four numbers in another format."
    advice = 'The model gives x1, y1, x2, y2, and --app takes those. A COCO results file takes x, y, width, height.'


@CAUSES.register_module('app_label_offset')
class AppLabelOffset(ProgramCause):
    id = 'app_label_offset'
    summary = 'Classes are numbered in another way'
    description = 'The program numbers the classes in another way.'
    advice = "Labels count from 0. In results for a COCO file, write that file's category ids."


@CAUSES.register_module('app_threshold')
class AppThreshold(ProgramCause):
    id = 'app_threshold'
    summary = 'The program drops boxes at a higher score'
    description = 'The program drops boxes at a score that the verdict still covers.'
    advice = 'Lower its threshold or, if that is meant, set score_threshold in parity_config to the same value.'


@CAUSES.register_module('app_nms')
class AppNms(ProgramCause):
    id = 'app_nms'
    summary = "The program's NMS keeps other boxes"
    description = "The program's own NMS keeps other boxes than the model's."
    advice = 'Run no NMS on a model that has one. After a raw head, use the settings in the output contract.'


@CAUSES.register_module('app_clip')
class AppClip(ProgramCause):
    id = 'app_clip'
    summary = 'The program clips boxes in another way'
    description = 'The program clips boxes otherwise than PyTorch does.'
    advice = 'This seldom costs accuracy. Accept it, or treat the boxes as the contract says.'


@CAUSES.register_module('app_rounding')
class AppRounding(ProgramCause):
    id = 'app_rounding'
    summary = 'Corners are rounded to whole numbers'
    description = 'The program makes the corners whole numbers.'
    advice = 'Keep the corners as floats, or accept it.'


@CAUSES.register_module('app_softmax')
class AppSoftmax(ProgramCause):
    id = 'app_softmax'
    summary = 'A softmax is applied twice'
    description = "The program applies a softmax to a classifier's scores, which the exported graph has done already."
    advice = "Take the model's outputs as the probabilities."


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
