"""Run your own script unmodified, with the simulator behind RKNN, and check what it builds, feeds and draws."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from mmdeploy_parity.cli.common import add_common_arguments, execute, repair_budget
from mmdeploy_parity.cli.plain import add_plain_arguments, plain_options, plain_settings

if TYPE_CHECKING:
    from mmdeploy_parity.check.run import Run

_REPORT_DIR = Path('parity')


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = '%(prog)s [--inputs IMAGES ...] [OPTION ...] -- SCRIPT.py [ARG ...]'
    parser.add_argument('script', nargs=argparse.REMAINDER, metavar='-- SCRIPT.py', help='the command that you type')
    parser.add_argument(
        '--inputs',
        nargs='+',
        action='extend',
        default=[],
        metavar='FILE',
        help='images or arrays to judge the build on, as for tensors, and the frames of any camera '
        '(default: what the script feeds)',
    )
    parser.add_argument('--model', metavar='FILE', help='which model to judge, if the script has several')
    parser.add_argument(
        '--max-samples',
        type=int,
        default=100,
        metavar='N',
        help='the most calls of a model to judge, and frames of a video to play (default: 100)',
    )
    parser.add_argument(
        '--script-seconds',
        type=float,
        default=120,
        metavar='S',
        help='stop a script that builds, reads and feeds nothing new for this long (default: 120)',
    )
    add_plain_arguments(parser)
    add_common_arguments(parser, report_dir=f'{_REPORT_DIR}/')


def run(options: argparse.Namespace) -> int:
    def work(run: Run) -> None:
        from mmdeploy_parity.drivers.script.check import ScriptOptions, check_script
        from mmdeploy_parity.runtimes.script.process import Command

        command = Command.parse(options.script[1:] if options.script[:1] == ['--'] else options.script)
        script = ScriptOptions(options.inputs, options.model, options.max_samples, options.script_seconds)
        plain = plain_options(options, recognises=True)
        check_script(run, plain_settings(options), command, script, plain, repair_budget(options))

    return execute(options, lambda: options.report_dir or _REPORT_DIR, work)
