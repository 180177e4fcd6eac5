"""What can be wrong with the environment that runs the RKNN toolkit."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from mmdeploy_parity.cli.doctor.environment import Environment
from mmdeploy_parity.cli.doctor.traps import Problem
from mmdeploy_parity.errors import ParityError, describe
from mmdeploy_parity.report.terminal import output_to_log
from mmdeploy_parity.runtimes.rknn.toolkit.client import Worker

ONLY_LINUX = 'The RKNN toolkit exists only for Linux. On Windows, use WSL.'
_INSTALL_APART = 'mmdeploy-parity install-rknn'


def diagnose_toolkit(env: Environment, *, is_apart: bool) -> list[Problem]:
    """Return what the versions show to be wrong.

    Args:
        is_apart: Whether the environment is there for the toolkit. Only then may a mend replace its torch.
    """
    if not env.has('rknn-toolkit2'):
        return [_absence(env, is_apart=is_apart)]
    findings = []
    if env.has('numpy', '>=2'):
        mend = env.pip('install "numpy<2" "opencv-python<4.12"') if is_apart else _INSTALL_APART
        findings.append(Problem('problem', 'The RKNN toolkit needs NumPy 1.', mend))
    if env.has('torch', '>=2.5'):
        mend = env.pip('install "torch<=2.4.0"') if is_apart else _INSTALL_APART
        findings.append(Problem('problem', 'The RKNN toolkit needs torch 2.4 or earlier.', mend))
    return findings


def _absence(env: Environment, *, is_apart: bool) -> Problem:
    if sys.platform != 'linux':
        return Problem('problem' if is_apart else 'note', ONLY_LINUX)
    other = next((name for name in ('rknn-toolkit', 'rknn-toolkit-lite2') if env.has(name)), None)
    text = f'rknn-toolkit2 is not installed{f" ({other} is another package)" if other else ""}. RKNN needs it.'
    if is_apart:
        return Problem('problem', text, env.pip('install rknn-toolkit2'))
    return Problem(
        'note', f'{text} Give it an environment of its own, since pip may replace your torch.', _INSTALL_APART
    )


def start_toolkit(python: Path) -> None:
    """Start the toolkit as a run would, or raise `ParityError`."""
    with output_to_log(Path(os.devnull)), Worker(python) as worker:
        worker.call('configure', config={'target_platform': 'rk3588'})


def try_toolkit(env: Environment, *, is_apart: bool) -> list[Problem]:
    try:
        start_toolkit(Path(env.python))
    except ParityError as error:
        if 'pkg_resources' in str(error):
            return [Problem('problem', describe(error), env.pip('install "setuptools<80"'))]
        return [Problem('problem', describe(error), env.pip('install rknn-toolkit2') if is_apart else _INSTALL_APART)]
    return []
