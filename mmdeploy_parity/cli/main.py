"""``mmdeploy-parity``: parse the arguments, run a command, and turn its end into an exit code."""

from __future__ import annotations

import argparse
import gc
import signal
import sys
from collections.abc import Sequence

from mmdeploy_parity import __version__
from mmdeploy_parity.cli import causes, check, deploy, install_rknn, judge, run, tensors
from mmdeploy_parity.cli.doctor import command as doctor

_COMMANDS = dict(deploy=deploy, check=check, run=run, tensors=tensors, judge=judge, causes=causes, doctor=doctor)
_COMMANDS['install-rknn'] = install_rknn
_EXIT_CODES = 'Exit codes: 0 pass, 1 fail, 2 bad input, 3 inconclusive.'


# At Python's default of 700, passes over the objects of torch and OpenMMLab take up to a fifth of the time.
_OBJECTS_BETWEEN_COLLECTIONS = 20_000


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog='mmdeploy-parity',
        description='Check that a converted model still gives the results it gave in PyTorch.',
        epilog=_EXIT_CODES,
    )
    parser.add_argument('--version', action='version', version=f'%(prog)s {__version__}')
    commands = parser.add_subparsers(title='commands', required=True, metavar='COMMAND')
    for name, command in _COMMANDS.items():
        summary = str(command.__doc__)
        subparser = commands.add_parser(name, help=summary, description=summary, epilog=_EXIT_CODES)
        command.add_arguments(subparser)
        subparser.set_defaults(command=command.run)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit code."""
    options = build_parser().parse_args(arguments)
    return options.command(options)


def run_program(arguments: Sequence[str] | None = None) -> None:
    """Be the whole process: a request to terminate cleans up as Ctrl-C does."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    sys.exit(main(arguments))
