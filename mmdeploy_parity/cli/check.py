"""Check a model that is already converted."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from mmdeploy_parity.cli.configs import add_config_arguments, choose_report_dir, open_job, repairing
from mmdeploy_parity.cli.launcher import launch
from mmdeploy_parity.files import absolute, require_file

if TYPE_CHECKING:
    from mmdeploy_parity.check.run import Run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        '--model',
        required=True,
        nargs='+',
        action='extend',
        metavar='FILE',
        help='the converted files. A .rknn file needs the ONNX file that it was made from as well',
    )


def run(options: argparse.Namespace) -> int:
    model_dir = absolute(options.model[0]).parent

    def work(run: Run) -> None:
        run.mention_fallback(model_dir)
        files = list(dict.fromkeys(require_file(file, 'model file') for file in options.model))
        job = open_job(options, run)

        from mmdeploy_parity.drivers.check import check

        with repairing(options, job, run.folder.path):
            check(job, files)

    return launch(options, lambda: choose_report_dir(options, model_dir), work)
