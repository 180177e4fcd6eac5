"""The correct program for a converted classifier, segmentor or pose estimator, as its configs define it.

Each reader takes the deployed pipeline, a feed with the colours of the model's data preprocessor, the deploy config's
``codebase_config``, and the PyTorch model.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from scipy.special import logit

from mmdeploy_parity.errors import UnwritableError
from mmdeploy_parity.models.codebase import step_name
from mmdeploy_parity.models.preprocessing import Steps
from mmdeploy_parity.programs import readers
from mmdeploy_parity.programs.feed import Feed
from mmdeploy_parity.programs.from_configs.pipeline import read_steps
from mmdeploy_parity.programs.task_program import BoxCrop, Reader, TaskProgram
from mmdeploy_parity.repair.codebases import RESIZES_SCORES

_USUAL_PADDING = 1.25
_POSE_STEPS = {'LoadImage', 'GetBBoxCenterScale', 'TopdownAffine', 'PackPoseInputs'}
_CODECS: dict[str, tuple[Reader, dict[str, Any], str]] = dict(
    SimCCLabel=(readers.simcc_keypoints, dict(output=0), readers.SIMCC),
    MSRAHeatmap=(readers.heatmap_keypoints, dict(output=0, channels_last=False), readers.HEATMAPS),
    RegressionLabel=(
        readers.plain_keypoints,
        dict(output=0, columns=2, scores=None, extent=[1, 1]),
        "Points as shares of the input's width and height",
    ),
)


def _classifier(steps: Steps, colours: Feed, options: Mapping[str, Any], model: Any) -> TaskProgram:
    settings = dict(output=0, logits=False)
    return TaskProgram(
        'classification', _feed(steps, colours), readers.class_scores, settings, 'A score for each class'
    )


def _segmentor(steps: Steps, colours: Feed, options: Mapping[str, Any], model: Any) -> TaskProgram:
    resizes_scores = options.get('model_type') == RESIZES_SCORES
    foreground = float(logit(model.decode_head.threshold)) if resizes_scores and model.out_channels == 1 else None
    settings: dict[str, Any] = dict(output=0, channels_last=False, logits=True, foreground=foreground)
    settings.update(resizes_scores=resizes_scores, align_corners=bool(model.align_corners))
    layout = 'Labels, or scores whose best gives the label. Resize the labels to the image by the nearest pixel'
    if resizes_scores:
        layout = 'A map of scores for each class. Resize them to the image bilinearly, and then take the best'
    return TaskProgram('segmentation', _feed(steps, colours), readers.label_map, settings, layout)


def _pose_estimator(steps: Steps, colours: Feed, options: Mapping[str, Any], model: Any) -> TaskProgram:
    by_name, codec = {step_name(step): step for step in steps}, getattr(model.head, 'decoder', None)
    if others := by_name.keys() ^ _POSE_STEPS:
        raise UnwritableError(f'a pipeline with or without the step {min(others)}')
    name, affine = type(codec).__name__, by_name['TopdownAffine']
    if name not in _CODECS:
        raise UnwritableError(f'the codec {name}')
    if affine.get('use_udp') or getattr(codec, 'unbiased', False) or getattr(codec, 'use_dark', False):
        raise UnwritableError(f'the unbiased decoding of this {name}')
    width, height = affine['input_size']
    box = BoxCrop((width, height), by_name['GetBBoxCenterScale'].get('padding', _USUAL_PADDING))
    if name == 'SimCCLabel' and options.get('export_postprocess'):
        settings = dict(output=0, columns=2, scores=1, extent=[width, height])
        return TaskProgram('keypoints', colours, readers.plain_keypoints, settings, "Points in the input's pixels", box)
    return TaskProgram('keypoints', colours, *_CODECS[name], box)


def _feed(steps: Steps, colours: Feed) -> Feed:
    return replace(read_steps(steps), rgb=colours.rgb, mean=colours.mean, std=colours.std)


def _people(steps: Steps, colours: Feed, options: Mapping[str, Any], model: Any) -> TaskProgram:
    raise UnwritableError('the step BottomupResize')


PROGRAM_READERS = dict(
    classification=_classifier,
    multi_label=_classifier,
    segmentation=_segmentor,
    keypoints=_pose_estimator,
    poses=_people,
)
