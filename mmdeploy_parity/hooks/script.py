"""How a run ends under mmdeploy's ``tools/deploy.py``. A program that calls the API gets exceptions instead."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mmdeploy.apis import torch2onnx
from mmdeploy.apis.core import PIPELINE_MANAGER

from mmdeploy_parity.errors import InputError, ParityError, describe
from mmdeploy_parity.report.terminal import Terminal
from mmdeploy_parity.results.base import EXIT_BAD_INPUT
from mmdeploy_parity.store.folder import ReportFolder


def _under_deploy_script() -> bool:
    """Whether ``tools/deploy.py``, or a copy of it, is the caller."""
    # The script gives the export a process of its own, in which only the main module's name is left to go by.
    main_file = getattr(sys.modules['__main__'], '__file__', None) or ''
    return PIPELINE_MANAGER.get_caller(torch2onnx).is_multiprocess or Path(main_file).name == 'deploy.py'


def end_script_unless_passed(folder: ReportFolder) -> None:
    report = folder.load_report()
    if report.exit_code and _under_deploy_script():
        Terminal().error(f'The model is converted, but the parity verdict is "{report.verdict}". See {folder.page}')
        raise SystemExit(report.exit_code)


@contextmanager
def ending_the_script(folder: ReportFolder) -> Iterator[None]:
    """Give the script's user a short message and the commands' exit code in place of a traceback."""
    try:
        yield
    except ParityError as error:
        if not _under_deploy_script():
            raise
        terminal = Terminal()
        if isinstance(error, InputError):
            terminal.error(describe(error))
            raise SystemExit(EXIT_BAD_INPUT) from None
        report = folder.load_report()
        terminal.error(report.error or describe(error))
        terminal.summary(report, folder.page)
        raise SystemExit(report.exit_code) from None
