"""The arguments and the way of ending that the commands share."""

from __future__ import annotations

import argparse
import faulthandler
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmdeploy_parity.errors import InputError, describe

if TYPE_CHECKING:
    from mmdeploy_parity.check.run import Run
    from mmdeploy_parity.repair.budget import Budget

_INTERRUPTED = 130
_INPUT_OPTIONS = (
    *('deploy_cfg', 'model_cfg', 'checkpoint', 'img', 'images', 'quant_image_dir'),
    *('model', 'inputs', 'rknn', 'fed', 'recorded', 'results'),
)


def add_common_arguments(parser: argparse.ArgumentParser, report_dir: str = 'next to the model') -> None:
    group = parser.add_argument_group('parity options')
    group.add_argument('--report-dir', type=Path, metavar='DIR', help=f'where the report goes (default: {report_dir})')
    group.add_argument(
        '--accept',
        nargs='+',
        action='extend',
        metavar='ID',
        help='causes that you can live with: the reference imitates them, and all else is still checked',
    )
    group.add_argument(
        '--max-accepted-loss',
        type=float,
        metavar='SHARE',
        help='fail if the accepted causes harm more of the results than this (default: 0.5)',
    )
    group.add_argument(
        '--no-explain', dest='explain', action='store_const', const=False, help='give the verdict, but seek no cause'
    )
    group.add_argument(
        '--explain-seconds',
        type=float,
        metavar='S',
        help='stop seeking causes after this (default: 300, and no limit where --fix or --accept depends on them)',
    )
    group.add_argument(
        '--no-cache', dest='cache', action='store_const', const=False, help='neither read nor write cached outputs'
    )
    group.add_argument('--fix', action='store_true', help='repair the proven causes, convert again and check again')
    group.add_argument(
        '--fix-builds', type=int, default=20, metavar='N', help='the most builds for --fix (default: 20)'
    )
    group.add_argument(
        '--fix-seconds', type=float, default=1800, metavar='S', help='--fix starts no build after this (default: 1800)'
    )
    group.add_argument('--rknn-python', type=Path, metavar='PYTHON', help='an interpreter that has rknn-toolkit2')
    add_verbose_argument(group)


def add_verbose_argument(parser: argparse._ActionsContainer) -> None:
    parser.add_argument('--verbose', action='store_true', help='print each step, and every figure of the report')


def given_settings(options: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Return the settings that the command line gives a value."""
    if options.fix and options.explain is False:
        raise InputError('--fix repairs the causes that it finds, so it cannot go with --no-explain.')
    names = ('report_dir', 'accept', 'max_accepted_loss', 'explain', 'explain_seconds', 'cache', 'rknn_python', *names)
    given = {name: getattr(options, name) for name in names if getattr(options, name) is not None}
    return {**given, 'explain': True} if options.fix else given


def repair_budget(options: argparse.Namespace) -> Budget | None:
    from mmdeploy_parity.repair.budget import Budget

    budget = Budget(options.fix_builds, options.fix_seconds)
    return budget if options.fix else None


def _named_inputs(options: argparse.Namespace) -> Iterator[str | Path]:
    for name in _INPUT_OPTIONS:
        value = getattr(options, name, None) or []
        yield from value if isinstance(value, list) else [value]
    if file := re.match(r'(.+?):\w[^:/\\]*(\(.*)?$', getattr(options, 'app', None) or ''):
        yield file[1]


def execute(
    options: argparse.Namespace,
    find_report_dir: Callable[[], Path],
    work: Callable[[Run], None],
    interruption: str = 'Interrupted.',
) -> int:
    """Do ``work`` within a run, tell the user how it ended, and return the exit code."""
    from mmdeploy_parity.check.run import AbortedRun, open_run
    from mmdeploy_parity.report.terminal import Terminal
    from mmdeploy_parity.results.base import EXIT_BAD_INPUT, EXIT_CODES
    from mmdeploy_parity.runtimes.rknn.toolkit.client import reusing_workers

    if not faulthandler.is_enabled():
        faulthandler.enable(2)  # A crash in native code then leaves its stack in the log.
    terminal, run = Terminal(), None
    try:
        with open_run(find_report_dir(), reads=_named_inputs(options)) as run, reusing_workers():
            run.terminal.verbose = getattr(options, 'verbose', False)
            work(run)
    except InputError as error:
        terminal.error(describe(error))
        return EXIT_BAD_INPUT
    except KeyboardInterrupt:
        if run and run.report.stages:
            run.print_summary()
        terminal.error(f'{interruption} The report holds all that was known by then. Run the same command to resume.')
        return _INTERRUPTED
    except (Exception, AbortedRun) as error:
        if run is None:
            terminal.error(describe(error))
            return EXIT_CODES['inconclusive']
        if all(stage.error != run.report.error for stage in run.report.stages):
            terminal.error(run.report.error or describe(error))
    run.print_summary()
    return run.report.exit_code
