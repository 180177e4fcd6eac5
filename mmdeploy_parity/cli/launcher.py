"""Run a command alone, or as one of the ranks that torchrun or srun has started."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from mmdeploy_parity.cli.common import execute
from mmdeploy_parity.cli.configs import open_job
from mmdeploy_parity.errors import InputError

if TYPE_CHECKING:
    from mmdeploy_parity.check.run import Run

# torchrun tells every rank to terminate as soon as one has died.
_STOPPED = 'Stopped, as the launcher does to every rank once one is lost.'


def launch(
    options: argparse.Namespace,
    find_report_dir: Callable[[], Path],
    work: Callable[[Run], None],
    export_image: str | None = None,
) -> int:
    """Return the exit code. Rank 0's is the run's, and the others give 0 unless they lose touch with it."""
    if options.launcher == 'none':
        return execute(options, find_report_dir, work)
    from mmdeploy_parity.drivers.ranks import DismissedError, LostRankError, joining
    from mmdeploy_parity.drivers.serving import serve
    from mmdeploy_parity.report.terminal import Terminal
    from mmdeploy_parity.results.base import EXIT_BAD_INPUT, EXIT_CODES

    finished: list[bool] = []

    def lead(run: Run) -> None:
        run.when_finished.append(lambda: finished.append(True))
        work(run)

    try:
        with joining(options.launcher, options.device) as ranks:
            if ranks.rank:
                serve(ranks, lambda run: open_job(options, run, export_image))
                return 0
            options.ranks = ranks
            code = execute(options, find_report_dir, lead, _STOPPED)
            ranks.dismiss(finished=bool(finished))
            return code
    except DismissedError:
        return 0
    except KeyboardInterrupt:
        return EXIT_CODES['inconclusive']
    except (InputError, LostRankError) as error:
        Terminal().error(str(error))
        return EXIT_BAD_INPUT if isinstance(error, InputError) else EXIT_CODES['inconclusive']
