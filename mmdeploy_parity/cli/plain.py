"""The arguments that describe a model with no configs, which ``tensors`` and ``run`` share."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmdeploy_parity.cli.common import given_settings
from mmdeploy_parity.errors import InputError

if TYPE_CHECKING:
    from mmdeploy_parity.drivers.plain.options import PlainOptions
    from mmdeploy_parity.settings import ParitySettings

_SETTINGS = ('score_threshold', 'image_root', 'max_map_drop', 'app', 'results')
_LISTS = ('mean', 'std', 'size')


def add_plain_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        '--task',
        choices=('detection', 'classification', 'segmentation', 'keypoints', 'text', 'embedding'),
        help="judge the task's results, and not the raw tensors",
    )
    parser.add_argument(
        '--decode',
        metavar='FILE.py:FUNCTION',
        help="function(outputs, image_shape) that turns raw outputs into the task's result. For detection also "
        'yolov5, yolov8, yolo11, yolov10, yolo26 or yolox (default: recognise one of those)',
    )
    parser.add_argument(
        '--model-input',
        nargs='+',
        action='extend',
        default=[],
        metavar='KEY=VALUE',
        help='what the model was trained on, as in channel_order=bgr std=255 resize=letterbox_center',
    )
    group = parser.add_argument_group('detection')
    group.add_argument('--anchors', metavar='NUMBERS', help="those of YOLOv5's split heads, or a text file of them")
    group.add_argument('--nms-iou', type=float, metavar='IOU', help='of a built-in decoder (default: 0.45)')
    group.add_argument(
        '--score-threshold', type=float, metavar='SCORE', help='the lowest that is judged (default: 0.3)'
    )
    group.add_argument('--image-root', type=Path, metavar='DIR', help='where the paths in a list or COCO file start')
    group.add_argument('--max-map-drop', type=float, metavar='DROP', help='fail if mAP falls by more, such as 0.01')
    group.add_argument(
        '--app',
        metavar='FILE.py:FUNCTION',
        help='also judge your own function, class or method from an image path to its detections',
    )
    group.add_argument('--results', type=Path, metavar='FILE.json', help='also judge a COCO results file')


def plain_settings(options: argparse.Namespace) -> ParitySettings:
    from mmdeploy_parity.explain.causes.catalogue import check_ids
    from mmdeploy_parity.settings import ParitySettings, parse_settings

    settings = parse_settings(ParitySettings, given_settings(options, *_SETTINGS), 'options')
    check_ids(settings.accept, detectors=False)
    return settings


def plain_options(options: argparse.Namespace, *, recognises: bool = False) -> PlainOptions:
    """With ``recognises``, a YOLO model is known without ``--task``, and the options of a detector imply that task."""
    from mmdeploy_parity.drivers.plain.options import PlainOptions
    from mmdeploy_parity.programs.model_input import ModelInput

    task, model_input = options.task, _model_input(options.model_input)
    ModelInput().overridden(model_input)
    names_a_decoder = options.decode is not None and ':' not in options.decode
    if recognises and (names_a_decoder or options.anchors or options.nms_iou is not None):
        task = task or 'detection'
    return PlainOptions(task, options.decode, model_input, options.anchors, options.nms_iou, recognises)


def _model_input(pairs: Sequence[str]) -> dict[str, Any]:
    """Read KEY=VALUE pairs. Numbers with commas between them are a list, with or without brackets."""
    values: dict[str, Any] = {}
    for pair in pairs:
        key, has_value, text = pair.partition('=')
        if not has_value:
            raise InputError(f'--model-input takes KEY=VALUE, such as resize=letterbox_center, not {pair}.')
        items = [item.strip() for item in text.strip('[]() ').split(',')]
        values[key.strip()] = items if key.strip() in _LISTS else text
    return values
