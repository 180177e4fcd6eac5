"""Check any ONNX model on RKNN, with your own toolkit settings."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from mmdeploy_parity.cli.common import add_common_arguments, execute, given_settings, repair_budget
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
        help='what the ONNX model takes: .npz files keyed by input name, .npy files or images; or folders of them',
    )
    parser.add_argument(
        '--rknn',
        required=True,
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
        help="function(outputs, image_shape) that turns raw outputs into the task's result. Detection needs one",
    )
    parser.add_argument(
        '--bundle', type=absolute, metavar='DIR', help='write what it takes to run the check on a board'
    )
    parser.add_argument('--recorded', type=absolute, metavar='DIR', help='also judge the outputs that a board recorded')
    add_common_arguments(parser)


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
        from mmdeploy_parity.explain.causes.catalogue import check_ids
        from mmdeploy_parity.settings import ParitySettings, parse_settings
        from mmdeploy_parity.tasks.meaning import Meaning

        run.mention_fallback(model_dir)
        settings = parse_settings(ParitySettings, given_settings(options), 'options')
        check_ids(settings.accept, detectors=False)
        meaning = Meaning(options.task, options.decode)
        run.depend_on('decoder', meaning.file)
        check_tensors(
            run,
            settings,
            require_file(options.model, 'ONNX model'),
            options.rknn,
            inputs=options.inputs,
            fed=options.fed,
            meaning=meaning,
            board=Board(options.bundle, options.recorded),
            budget=repair_budget(options),
        )

    return execute(options, find_report_dir, work)
