"""What every ``--fix`` shares: its folder, and the run that checks a repaired model."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from mmdeploy_parity.check.run import Run
from mmdeploy_parity.errors import InputError
from mmdeploy_parity.results.report import RepairResult, Report, StageResult
from mmdeploy_parity.store.work_dir import WorkDir

OUT_OF_BUDGET = 'The repair has spent its budget. Raise --fix-builds or --fix-seconds.'
NOTHING_TRIED = 'No repair was found for what is proven, so nothing was converted again.'
NO_SAMPLE_LEFT = 'The repair was fitted to the only sample, so agreement proves nothing. Give more samples.'
UNCONFIRMED = 'Its repair was tried, and the recheck does not confirm it.'


def fixed_dir(parent: Path, originals: Iterable[str | Path] = ()) -> WorkDir:
    """Return the folder for the repaired files, unless they would replace someone else's or this run's own input."""
    folder = WorkDir(parent / 'fixed')
    if folder.path.exists() and not folder.private.exists() and (folder.path.is_file() or any(folder.path.iterdir())):
        raise InputError(f'--fix writes to {folder.path}, which holds files that are not from this tool. Move them.')
    for file in originals:
        if Path(os.path.realpath(file)).is_relative_to(os.path.realpath(folder.path)):
            raise InputError(f'--fix writes to {folder.path}, and would replace {file}. Choose another output folder.')
    return folder


class Recheck(Run):
    """A repaired conversion's run. It shares the folder and the log, and its results go into the first report."""

    prefix = 'repaired_'

    def __init__(self, first: Run):
        super().__init__(first.folder, first.terminal, Report())

    def save(self) -> None:
        pass

    def notice(self, text: str) -> None:
        self.report.notices.append(text)


def begin_repair(run: Run) -> RepairResult | None:
    """Put an unfinished repair into the report and return it, unless the model passes as it is."""
    report = run.report
    report.repair = RepairResult()
    if report.verdict == 'pass':
        report.repair = RepairResult(
            verdict='pass', reason='There is nothing to repair.', model_files=report.stages[-1].model_files
        )
    run.save()
    return None if report.verdict == 'pass' else report.repair


def found_causes(stages: Sequence[StageResult], *statuses: str) -> list[str]:
    """Return the causes of the failed stages: the proven ones, and those with one of ``statuses``."""
    findings = (finding for stage in stages if stage.verdict == 'fail' for finding in stage.causes)
    return list(dict.fromkeys(finding.id for finding in findings if finding.status in ('proven', *statuses)))
