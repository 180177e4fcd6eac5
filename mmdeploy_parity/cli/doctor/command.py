"""Check the installation, and print the command that mends each fault."""

from __future__ import annotations

import argparse
import os
import sys
from typing import TYPE_CHECKING

from mmdeploy_parity.errors import InputError, describe
from mmdeploy_parity.files import absolute
from mmdeploy_parity.toolkit_environment import installed_toolkit_python

if TYPE_CHECKING:
    from mmdeploy_parity.cli.doctor.environment import Environment
    from mmdeploy_parity.cli.doctor.traps import Problem


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('--rknn-python', metavar='PYTHON', help='an interpreter that has rknn-toolkit2')
    parser.epilog = 'Exit codes: 0 no problem, 1 a problem, 2 bad input. It installs and changes nothing.'


def run(options: argparse.Namespace) -> int:
    from mmdeploy_parity.cli.doctor.environment import inspect
    from mmdeploy_parity.cli.doctor.toolkit import diagnose_toolkit, try_toolkit
    from mmdeploy_parity.cli.doctor.traps import NEEDS, diagnose

    named = options.rknn_python or str(installed_toolkit_python() or '')
    try:
        other = inspect(str(absolute(named)) if os.path.dirname(named) else named) if named else None
        here = inspect(sys.executable, [need.module for need in NEEDS])
    except InputError as error:
        print(f'Error: {describe(error)}', file=sys.stderr)
        return 2
    toolkit, is_apart = other or here, other is not None
    findings = diagnose(here)
    findings += diagnose_toolkit(toolkit, is_apart=is_apart) or try_toolkit(toolkit, is_apart=is_apart)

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
