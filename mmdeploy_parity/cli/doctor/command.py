"""Check the installation, and print the command that mends each fault."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from mmdeploy_parity.errors import InputError, ParityError, describe
from mmdeploy_parity.files import absolute

if TYPE_CHECKING:
    from mmdeploy_parity.cli.doctor.environment import Environment
    from mmdeploy_parity.cli.doctor.traps import Problem


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('--rknn-python', metavar='PYTHON', help='an interpreter that has rknn-toolkit2')
    parser.epilog = 'Exit codes: 0 no problem, 1 a problem, 2 bad input. It installs and changes nothing.'


def run(options: argparse.Namespace) -> int:
    from mmdeploy_parity.cli.doctor.environment import inspect
    from mmdeploy_parity.cli.doctor.traps import NEEDS, diagnose, diagnose_toolkit

    named = options.rknn_python
    try:
        other = inspect(str(absolute(named)) if os.path.dirname(named) else named) if named else None
        here = inspect(sys.executable, [need.module for need in NEEDS])
    except InputError as error:
        print(f'Error: {describe(error)}', file=sys.stderr)
        return 2
    toolkit = other or here
    findings = diagnose(here) + (diagnose_toolkit(toolkit, required=other is not None) or _try_toolkit(toolkit))

    _print_versions(here, other)
    return 1 if _print_findings(findings) else 0


def _print_versions(here: Environment, other: Environment | None) -> None:
    """Print each package's version. ``other`` is the toolkit's environment, if it has its own."""
    from mmdeploy_parity.cli.doctor.traps import NEEDS

    print(f'{"python":<15}{here.versions["python"]}  {here.python}')
    for need in NEEDS:
        result = here.imports[need.module]
        version = result.version or here.versions.get(need.package, '')
        print(f'{need.package:<15}{"-" if result.absent else version}{"  does not import" * here.fails(need.module)}')
    version = (other or here).versions.get('rknn-toolkit2', '-')
    print(f'{"rknn-toolkit2":<15}{version}{f"  {other.python}" if other else ""}')


def _print_findings(findings: list[Problem]) -> int:
    """Print the problems and then the notes, and return the number of problems."""
    for finding in sorted(findings, key=lambda finding: finding.severity != 'problem'):
        print(f'\n{finding.severity.capitalize()}: {finding.text}')
        if finding.mend:
            print(f'    {finding.mend}')
    problems = sum(finding.severity == 'problem' for finding in findings)
    print(f'\n{problems or "No"} problem{"s" * (problems != 1)} found.')
    return problems


def _try_toolkit(env: Environment) -> list[Problem]:
    """Start the toolkit as a run would."""
    from mmdeploy_parity.cli.doctor.traps import Problem
    from mmdeploy_parity.report.terminal import output_to_log
    from mmdeploy_parity.runtimes.rknn.toolkit.client import Worker

    try:
        with output_to_log(Path(os.devnull)), Worker(Path(env.python)) as worker:
            worker.call('configure', config={'target_platform': 'rk3588'})
    except ParityError as error:
        mend = '"setuptools<80"' if 'pkg_resources' in str(error) else 'rknn-toolkit2'
        return [Problem('problem', describe(error), env.pip(f'install {mend}'))]
    return []
