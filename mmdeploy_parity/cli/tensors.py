"""Check any ONNX model on RKNN with your own toolkit settings, and your program around it."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from mmdeploy_parity.cli.common import add_common_arguments, execute, repair_budget
from mmdeploy_parity.cli.plain import add_plain_arguments, plain_options, plain_settings
from mmdeploy_parity.errors import InputError
from mmdeploy_parity.files import absolute, require_file

if TYPE_CHECKING:
    from mmdeploy_parity.check.run import Run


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
        '--bundle', type=absolute, metavar='DIR', help='write what it takes to run the check on a board'
    )
    parser.add_argument('--recorded', type=absolute, metavar='DIR', help='also judge the outputs that a board recorded')
    add_plain_arguments(parser)
    add_common_arguments(parser)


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
        from mmdeploy_parity.drivers.simulate import Board
        from mmdeploy_parity.drivers.tensors import check_tensors

        run.mention_fallback(model_dir)
        settings = plain_settings(options)
        _require_something_to_judge(options)
        check_tensors(
            run,
            settings,
            require_file(options.model, 'ONNX model'),
            options.rknn,
            inputs=options.inputs,
            fed=options.fed,
            options=plain_options(options),
            board=Board(options.bundle, options.recorded),
            budget=repair_budget(options),
        )

    return execute(options, find_report_dir, work)
