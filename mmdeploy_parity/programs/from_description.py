"""The correct program for a model that has no configs, from its ``model_input`` and what its outputs are."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from mmdeploy_parity.compare.kinds import TASK_COMPARATORS
from mmdeploy_parity.compare.measures.base import View, are_probabilities, is_whole
from mmdeploy_parity.compare.measures.layout import channels_first
from mmdeploy_parity.detections import Detections
from mmdeploy_parity.errors import UnwritableError
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.programs import readers
from mmdeploy_parity.programs.feed import Feed
from mmdeploy_parity.programs.program import Program, RawHead
from mmdeploy_parity.programs.reading import Reading
from mmdeploy_parity.programs.task_program import TaskProgram
from mmdeploy_parity.programs.yolo.layout import Layout

# The lowest score that counts for mAP, and the most boxes that NMS leaves.
_SCORE_FLOOR, _MOST_BOXES = 0.05, 300


def yolo_program(layout: Layout, feed: Feed, nms_iou: float) -> Program:
    settings, words = {**layout.settings, 'score_thr': _SCORE_FLOOR}, layout.words
    if 'prototypes' in settings:
        words += f'. Then come the weights of the mask prototypes, which are output {settings["prototypes"]}'
    if 'keypoints' in settings:
        words += f'. Then come {settings["keypoints"][0]} keypoints, with {settings["keypoints"][1]} values each'
    if settings.get('unit', [1, 1]) != [1, 1]:
        words += ". Coordinates are fractions of the input's width and height"
    if 'anchors' in settings:
        words += f'. The anchors are {settings["anchors"]}'
    reading = (
        Reading(clip='image', nms_iou=nms_iou, max_count=_MOST_BOXES) if layout.needs_nms else Reading(clip='image')
    )
    return Program(feed, reading, RawHead(layout.decode, settings, False, None, words))


def decoder_program(decode_in_input: Callable[[Arrays], Detections], feed: Feed) -> Program:
    """Return the program around a decoder of the user's, which is asked for boxes in the pixels of the input."""

    def decode(outputs: list, settings: dict) -> tuple:
        found = decode_in_input(outputs)
        return found.boxes, found.scores, found.labels

    return Program(feed, Reading(clip='image'), RawHead(decode, {}, False, None, 'what your decoder reads'))


def task_program(kind: str, feed: Feed, outputs: Arrays, view: View) -> TaskProgram:
    """Return the program that reads the output which the task's own comparison reads. Raises `UnwritableError`."""
    if kind not in _READERS:
        raise UnwritableError(f'the task {kind}')
    positions = TASK_COMPARATORS[kind].read_outputs(outputs, view)[1]
    if len(positions) == 2:
        return TaskProgram(kind, feed, readers.simcc_keypoints, dict(output=0), readers.SIMCC)
    read, settings, words = _READERS[kind](outputs[positions[0]], view)
    return TaskProgram(kind, feed, read, dict(output=positions[0], **settings), words)


def _classifier(output: np.ndarray, view: View) -> tuple[Any, dict, str]:
    if output.dtype.kind != 'f' or output.size == 1:
        raise UnwritableError('a classifier that does not give a score for each class')
    logits = not are_probabilities(output)
    words = 'A logit for each class. Take the softmax' if logits else 'A score for each class'
    return readers.class_scores, dict(logits=logits), words


def _segmentor(output: np.ndarray, view: View) -> tuple[Any, dict, str]:
    channels_last, logits = _has_channels_last(output, view), not are_probabilities(output)
    settings = dict(channels_last=channels_last, logits=logits, resizes_scores=True, align_corners=False)
    if is_whole(output):
        return readers.label_map, dict(settings, foreground=None), 'Labels. Resize them by the nearest pixel'
    words = 'Maps of scores. Resize them to the image bilinearly, and then take the best'
    return readers.label_map, dict(settings, foreground=0.0 if logits else 0.5), words


def _pose_estimator(output: np.ndarray, view: View) -> tuple[Any, dict, str]:
    if output.ndim == 4 and min(output.shape[2:]) > 4:
        return readers.heatmap_keypoints, dict(channels_last=_has_channels_last(output, view)), readers.HEATMAPS
    columns = 3 if output.ndim >= 3 and output.shape[-1] == 3 else 2
    is_in_pixels = view.input is not None and np.abs(output.reshape(-1, columns)[:, :2]).max() > 2
    extent = list(view.input[::-1]) if view.input and is_in_pixels else [1, 1]
    words = "Points in the input's pixels" if is_in_pixels else "Points as shares of the input's width and height"
    return readers.plain_keypoints, dict(columns=columns, scores=None, extent=extent), words


def _has_channels_last(output: np.ndarray, view: View) -> bool:
    return output.ndim == 4 and channels_first(output, view) is not output


_READERS = dict(classification=_classifier, segmentation=_segmentor, keypoints=_pose_estimator)
