"""Check any ONNX model on RKNN with your own toolkit settings, and your program around it."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmdeploy_parity.cli.common import add_common_arguments, execute, given_settings, repair_budget
from mmdeploy_parity.errors import InputError
from mmdeploy_parity.files import absolute, require_file

if TYPE_CHECKING:
    from mmdeploy_parity.check.run import Run

_SETTINGS = ('score_threshold', 'image_root', 'max_map_drop', 'app', 'results')
_LISTS = ('mean', 'std', 'size')


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('model', metavar='MODEL.onnx', help='the ONNX model, which is the reference')
    parser.add_argument(
        '--inputs',
        required=True,
        nargs='+',
        action='extend',
        metavar='FILE',
        help='what the ONNX model takes: .npz files keyed by input name, .npy files or images; folders of them; '
        'or a list of images or a COCO annotation file, which adds mAP',
    )
    parser.add_argument(
        '--rknn',
        metavar='SETTINGS',
        help="a JSON, YAML or Python file with the arguments of the toolkit's config, load_onnx, build and inference",
    )
    parser.add_argument(
        '--fed',
        nargs='+',
        action='extend',
        default=[],
        metavar='FILE',
        help='what your application passes to inference for each of --inputs (default: derive the right feed)',
    )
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
    parser.add_argument(
        '--bundle', type=absolute, metavar='DIR', help='write what it takes to run the check on a board'
    )
    parser.add_argument('--recorded', type=absolute, metavar='DIR', help='also judge the outputs that a board recorded')
    group = parser.add_argument_group('detection')
    group.add_argument('--anchors', metavar='NUMBERS', help="those of YOLOv5's split heads, or a text file of them")
    group.add_argument('--nms-iou', type=float, metavar='IOU', help='of a built-in decoder (default: 0.45)')
    group.add_argument(
        '--score-threshold', type=float, metavar='SCORE', help='the lowest that is judged (default: 0.3)'
    )
    group.add_argument('--image-root', type=Path, metavar='DIR', help='where the paths in a list or COCO file start')
    group.add_argument('--max-map-drop', type=float, metavar='DROP', help='fail if mAP falls by more, such as 0.01')
    group.add_argument(
        '--app', metavar='FILE.py:FUNCTION', help='also judge your own function from an image path to its detections'
    )
    group.add_argument('--results', type=Path, metavar='FILE.json', help='also judge a COCO results file')
    add_common_arguments(parser)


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


def _require_something_to_judge(options: argparse.Namespace) -> None:
    if options.rknn:
        return
    if not (options.app or options.results):
        raise InputError('Give --rknn SETTINGS to check the RKNN model, or --app or --results to check a program.')
    for name in ('fed', 'bundle', 'recorded', 'fix'):
        if getattr(options, name):
            raise InputError(f'--{name} concerns the RKNN model. Give --rknn SETTINGS too, or leave it out.')


def run(options: argparse.Namespace) -> int:
    from mmdeploy_parity.store.folder import default_report_dir

    model_dir = absolute(options.model).parent

    def find_report_dir() -> Path:
        if options.report_dir:
            return options.report_dir
        require_file(options.model, 'ONNX model')  # A mistyped path is no place for a report.
        return default_report_dir(model_dir)

    def work(run: Run) -> None:
        from mmdeploy_parity.drivers.plain.options import PlainOptions
        from mmdeploy_parity.drivers.simulate import Board
        from mmdeploy_parity.drivers.tensors import check_tensors
        from mmdeploy_parity.explain.causes.catalogue import check_ids
        from mmdeploy_parity.settings import ParitySettings, parse_settings

        run.mention_fallback(model_dir)
        settings = parse_settings(ParitySettings, given_settings(options, *_SETTINGS), 'options')
        check_ids(settings.accept, detectors=False)
        _require_something_to_judge(options)
        model_input = _model_input(options.model_input)
        check_tensors(
            run,
            settings,
            require_file(options.model, 'ONNX model'),
            options.rknn,
            inputs=options.inputs,
            fed=options.fed,
            options=PlainOptions(options.task, options.decode, model_input, options.anchors, options.nms_iou),
            board=Board(options.bundle, options.recorded),
            budget=repair_budget(options),
        )

    return execute(options, find_report_dir, work)
