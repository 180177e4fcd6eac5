"""Install the RKNN toolkit into an environment of its own, which all commands then use."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from pathlib import Path

from mmdeploy_parity.errors import InputError, ParityError, describe
from mmdeploy_parity.toolkit_environment import FINISHED, toolkit_folder, toolkit_python

# The toolkit imports pkg_resources, and refuses the NumPy 2 that later releases of OpenCV need.
_COMPANIONS = ('setuptools<80', 'opencv-python<4.12')


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        'requirements',
        nargs='*',
        default=['rknn-toolkit2'],
        metavar='REQUIREMENT',
        help='what pip installs, such as rknn-toolkit2==2.3.2 or a wheel (default: the latest rknn-toolkit2)',
    )
    parser.add_argument(
        '--python', default=sys.executable, help='the Python that the environment is made from (default: this one)'
    )
    parser.epilog = (
        "The toolkit is under Rockchip's licence, and brings a torch of its own, of several gigabytes. No package of "
        f'yours is changed. To undo it, delete {str(toolkit_folder()).replace("%", "%%")}. '
        'Exit codes: 0 installed, 2 not installed.'
    )


def run(options: argparse.Namespace) -> int:
    try:
        _install(options.python, options.requirements)
    except (ParityError, OSError) as error:
        print(f'Error: {describe(error)}', file=sys.stderr)
        return 2
    print(f'The RKNN toolkit works in {toolkit_python()}. All commands now use it, unless --rknn-python names another.')
    return 0


def _install(base_python: str, requirements: list[str]) -> None:
    from mmdeploy_parity.cli.doctor.toolkit import ONLY_LINUX, start_toolkit

    if sys.platform != 'linux':
        raise InputError(ONLY_LINUX)
    folder = toolkit_folder()
    print(f'Installing the RKNN toolkit into {folder}', flush=True)
    if not _succeeds(base_python, '-c', 'import ensurepip, venv'):
        raise InputError(f'{base_python} cannot make an environment. On Debian or Ubuntu, install python3-venv.')
    if not _succeeds(base_python, '-m', 'venv', '--clear', folder):
        raise InputError(f'Cannot make an environment in {folder}. The reason is above.')
    if not _succeeds(toolkit_python(), '-m', 'pip', 'install', *requirements, *_COMPANIONS):
        raise InputError(
            'pip could not install the toolkit. If it has no version for this Python, name an older one with --python.'
        )
    start_toolkit(toolkit_python())
    (folder / FINISHED).touch()


def _succeeds(*command: str | Path) -> bool:
    # pip would take the packages on PYTHONPATH for the new environment's own.
    environment = {name: value for name, value in os.environ.items() if name != 'PYTHONPATH'}
    try:
        return subprocess.run(command, env=environment, check=False).returncode == 0
    except OSError as error:
        raise InputError(f'Cannot start {command[0]}: {error.strerror}.') from None
