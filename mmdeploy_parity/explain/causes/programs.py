"""The causes that lie in the program around a model: the user's application, or mmdeploy's SDK."""

from __future__ import annotations

from typing import ClassVar

from mmdeploy_parity.explain.causes.base import Cause
from mmdeploy_parity.registry import CAUSES


class ProgramCause(Cause):
    """It is proven by a NumPy program that makes the same slip around the same model.

    Attributes:
        heading: Its group in the manual.
    """

    heading: ClassVar[str] = 'Applications'
    source = 'your program'


@CAUSES.register_module('app_resize')
class AppResize(ProgramCause):
    id = 'app_resize'
    description = (
        'The program resizes the image in another way: to other proportions, another size or by another filter.'
    )
    advice = 'Resize as the input contract says.'


@CAUSES.register_module('app_padding')
class AppPadding(ProgramCause):
    id = 'app_padding'
    description = 'The program pads at another side, to another size or with another value.'
    advice = 'Pad as the input contract says.'


@CAUSES.register_module('app_rescale')
class AppRescale(ProgramCause):
    id = 'app_rescale'
    description = 'The program maps boxes back to the image by the wrong factor, or with the wrong offset.'
    advice = 'Subtract the padding at the left and the top, then divide by resized size / image size, in x and in y.'


@CAUSES.register_module('app_box_format')
class AppBoxFormat(ProgramCause):
    id = 'app_box_format'
    description = "The program reads or writes a box's four numbers in another format."
    advice = 'The model gives x1, y1, x2, y2, and --app takes those. A COCO results file takes x, y, width, height.'


@CAUSES.register_module('app_label_offset')
class AppLabelOffset(ProgramCause):
    id = 'app_label_offset'
    description = 'The program numbers the classes in another way.'
    advice = "Labels count from 0. In results for a COCO file, write that file's category ids."


@CAUSES.register_module('app_threshold')
class AppThreshold(ProgramCause):
    id = 'app_threshold'
    description = 'The program drops boxes at a score that the verdict still covers.'
    advice = 'Lower its threshold or, if that is meant, set score_threshold in parity_config to the same value.'


@CAUSES.register_module('app_nms')
class AppNms(ProgramCause):
    id = 'app_nms'
    description = "The program's own NMS keeps other boxes than the model's."
    advice = 'Run no NMS on a model that has one. After a raw head, use the settings in the output contract.'


@CAUSES.register_module('app_clip')
class AppClip(ProgramCause):
    id = 'app_clip'
    description = 'The program clips boxes where PyTorch does not.'
    advice = 'This seldom costs accuracy. Accept it, or leave the boxes unclipped.'


@CAUSES.register_module('app_rounding')
class AppRounding(ProgramCause):
    id = 'app_rounding'
    description = 'The program makes the corners whole numbers.'
    advice = 'Keep the corners as floats, or accept it.'


@CAUSES.register_module('input_mean_std')
class InputMeanStd(ProgramCause):
    id = 'input_mean_std'
    description = 'The mean or the std is not what the model was trained on.'
    advice = 'Normalise as the input contract says.'
