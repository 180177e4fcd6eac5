"""The causes that lie in the user's own program around a model."""

from __future__ import annotations

from typing import ClassVar

from mmdeploy_parity.explain.causes.base import Cause


class ProgramCause(Cause):
    """It is proven by a NumPy program that makes the same fault around the same model.

    Attributes:
        heading: Its group in the manual.
    """

    heading: ClassVar[str] = 'Applications'
    source = 'your program'


class AppResize(ProgramCause):
    id = 'app_resize'
    summary = 'The program resizes the image in another way'
    description = (
        'The program resizes the image in another way: to other proportions, another size or by another filter.'
    )
    advice = 'Resize as the input contract says.'


class AppPadding(ProgramCause):
    id = 'app_padding'
    summary = 'The program pads the image in another way'
    description = 'The program pads at another side, to another size or with another value.'
    advice = 'Pad as the input contract says.'


class AppRescale(ProgramCause):
    id = 'app_rescale'
    summary = 'Boxes are mapped back to the image wrongly'
    description = 'The program maps boxes back to the image by the wrong factor, or with the wrong offset.'
    advice = 'Subtract the padding at the left and the top, then divide by resized size / image size, in x and in y.'


class AppBoxFormat(ProgramCause):
    id = 'app_box_format'
    summary = 'Boxes are read or written in another format'
    description = "The program reads or writes a box's four numbers in another format."
    advice = 'The model gives x1, y1, x2, y2, and --app takes those. A COCO results file takes x, y, width, height.'


class AppLabelOffset(ProgramCause):
    id = 'app_label_offset'
    summary = 'Classes are numbered in another way'
    description = 'The program numbers the classes in another way.'
    advice = "Labels count from 0. In results for a COCO file, write that file's category ids."


class AppThreshold(ProgramCause):
    id = 'app_threshold'
    summary = 'The program drops boxes at a higher score'
    description = 'The program drops boxes at a score that the verdict still covers.'
    advice = "Lower its threshold or, if that is meant, raise the check's score threshold to the same value."


class AppNms(ProgramCause):
    id = 'app_nms'
    summary = "The program's NMS keeps other boxes"
    description = "The program's own NMS keeps other boxes than the model's."
    advice = 'Run no NMS on a model that has one. After a raw head, use the settings in the output contract.'


class AppClip(ProgramCause):
    id = 'app_clip'
    summary = 'The program clips boxes in another way'
    description = 'The program clips boxes otherwise than PyTorch does.'
    advice = 'This seldom costs accuracy. Accept it, or treat the boxes as the contract says.'


class AppRounding(ProgramCause):
    id = 'app_rounding'
    summary = 'Corners are rounded to whole numbers'
    description = 'The program makes the corners whole numbers.'
    advice = 'Keep the corners as floats, or accept it.'


class AppSoftmax(ProgramCause):
    id = 'app_softmax'
    summary = 'A softmax is applied twice'
    description = "The program applies a softmax to a classifier's scores, which the exported graph has done already."
    advice = "Take the model's outputs as the probabilities."
