"""Convert a model as mmdeploy's tools/deploy.py does, and check the result of each step."""

from __future__ import annotations

import argparse
import logging
from pathlib import Path
from typing import TYPE_CHECKING

from mmdeploy_parity.cli.configs import add_config_arguments, choose_report_dir, open_job, repairing
from mmdeploy_parity.cli.launcher import launch
from mmdeploy_parity.errors import InputError
from mmdeploy_parity.files import absolute

if TYPE_CHECKING:
    from mmdeploy_parity.check.run import Run

_LOG_LEVELS = ('CRITICAL', 'FATAL', 'ERROR', 'WARN', 'WARNING', 'INFO', 'DEBUG', 'NOTSET')


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument('img', help='the image that the model is traced with')
    parser.add_argument('--work-dir', default='.', metavar='DIR', help='where the model files go (default: here)')
    parser.add_argument('--dump-info', action='store_true', help="also write the files that mmdeploy's SDK reads")
    parser.add_argument('--show', action='store_true', help='open the report in a browser')
    parser.add_argument('--log-level', default='INFO', choices=_LOG_LEVELS, metavar='LEVEL', help="of mmdeploy's log")
    parser.add_argument('--calib-dataset-cfg', metavar='CONFIG', help="the dataset for a deploy config's calib_config")
    parser.add_argument('--quant', action='store_true', help='as in mmdeploy, where only ncnn reads it')
    parser.add_argument('--uri', help='the address of an SNPE device')


def run(options: argparse.Namespace) -> int:
    from mmdeploy_parity.store.folder import can_write

    work_dir = absolute(options.work_dir)

    def find_report_dir() -> Path:
        if not can_write(work_dir):
            raise InputError(f'Cannot write to the work dir {work_dir}. Choose another with --work-dir.')
        return choose_report_dir(options, work_dir)

    def work(run: Run) -> None:
        run.mention_fallback(work_dir)
        job = open_job(options, run, options.img)

        from mmdeploy.utils import get_root_logger

        from mmdeploy_parity.drivers.deploy import deploy
        from mmdeploy_parity.runtimes.backend import DeployOptions
        from mmdeploy_parity.store.work_dir import WorkDir

        level = getattr(logging, options.log_level)
        get_root_logger().setLevel(level)
        passed_on = DeployOptions(options.dump_info, options.quant, options.calib_dataset_cfg, level, options.uri)
        with repairing(options, job, work_dir, passed_on):
            deploy(job, absolute(options.img), WorkDir(work_dir), passed_on)
        if options.show:
            import webbrowser

            webbrowser.open(run.folder.page.as_uri())

    return launch(options, find_report_dir, work, options.img)
