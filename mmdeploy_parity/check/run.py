"""A run in progress. Its report on disk is true at every moment, whenever the process ends."""

from __future__ import annotations

import io
import os
import platform
import sys
import traceback
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from importlib import metadata
from pathlib import Path

from mmdeploy_parity import __version__
from mmdeploy_parity.errors import InputError, describe
from mmdeploy_parity.files import absolute, file_digest
from mmdeploy_parity.report.terminal import Terminal, output_to_log
from mmdeploy_parity.report.writer import write_report
from mmdeploy_parity.results.report import InputFile, Provenance, Report, SkippedSample, StageResult
from mmdeploy_parity.runtimes.rknn.toolkit.client import reusing_workers
from mmdeploy_parity.settings import Step
from mmdeploy_parity.store.folder import ReportFolder, default_report_dir

_PACKAGES = ('torch', 'mmcv', 'mmengine', 'mmengine-lite', 'mmdet', 'mmdeploy', 'onnx', 'onnxruntime', 'rknn-toolkit2')


class AbortedRun(BaseException):
    """Ends a run from within a stage, which would turn an `Exception` into a verdict and let the run go on."""


class Run:
    """The report under construction, its folder, and the way to the user.

    Attributes:
        when_finished: Called if the run comes to its end with no crash, so that there is nothing to resume.
        prefix: Begins the names of its stored outputs, where two runs share a folder.
    """

    prefix = ''

    def __init__(self, folder: ReportFolder, terminal: Terminal, report: Report):
        self.folder = folder
        self.terminal = terminal
        self.report = report
        self.when_finished: list[Callable[[], None]] = []
        self._digests: dict[tuple[Path, int, int, int], str] = {}

    def notice(self, text: str) -> None:
        """Warn the user, now and in the report."""
        if text not in self.report.notices:
            self.report.notices.append(text)
            self.terminal.notice(text)

    def mention_fallback(self, work_dir: Path) -> None:
        """Say so if the report had to go inside the work dir, where nobody would look for it."""
        if self.folder.path == default_report_dir(work_dir) == work_dir / 'parity':
            self.notice(f'Nothing can be written next to {work_dir}, so the report is in {self.folder.path}.')

    def skip(self, name: str, reason: str) -> None:
        """Record a sample that cannot be read."""
        skipped = SkippedSample(name=name, reason=reason)
        if skipped not in self.report.skipped_samples:
            self.report.skipped_samples.append(skipped)
            self.terminal.notice(f'Skipped {name}: {reason}.')

    def digest(self, path: Path) -> str:
        """Return a file's SHA-256, and read a large model only once."""
        status = path.stat()
        key = path, status.st_size, status.st_mtime_ns, status.st_ino
        if key not in self._digests:
            self._digests[key] = file_digest(path)
        return self._digests[key]

    def depend_on(self, role: str, path: str | Path | None) -> None:
        """Record a file's hash, so that the report says exactly what it is about."""
        if path and os.path.isfile(path):
            file = InputFile(role=role, path=str(absolute(path)), sha256=self.digest(Path(path)))
            if file not in self.report.provenance.files:
                self.report.provenance.files.append(file)

    def expect(self, steps: Iterable[Step]) -> None:
        """Announce stages. Until they have finished, the report is inconclusive."""
        steps = list(dict.fromkeys(steps))
        self.report.stages = [stage for stage in self.report.stages if stage.after not in steps]
        self.report.pending = list(dict.fromkeys([*self.report.pending, *steps]))
        self.save()

    def finish(self, step: Step, results: Iterable[StageResult]) -> None:
        self.report.stages += results
        self.report.pending = [pending for pending in self.report.pending if pending != step]
        self.save()

    def explain_error(self, error: BaseException) -> str:
        """Log the traceback, and return a short message that says where to find it."""
        traceback.print_exception(type(error), error, error.__traceback__)
        message = str(error) if isinstance(error, AbortedRun) else describe(error)
        return f'{message.rstrip(".")}. The log is {self.folder.log}'

    def save(self) -> None:
        write_report(self.report, self.folder.path)


@contextmanager
def open_run(report_dir: Path, *, resume: str | None = None, quiet: bool = False) -> Iterator[Run]:
    """Take a report folder and send all noise to its log. An error that ends the block goes into the report.

    Args:
        resume: The id of a run to go on with. mmdeploy runs the steps of one conversion in separate processes.
        quiet: Whether progress and warnings are dropped too.
    """
    folder = ReportFolder(absolute(report_dir))
    with folder.claim(), reusing_workers():
        report = _resumable(folder, resume)
        if report is None:
            folder.retire()
            report = Report(provenance=_provenance())
        with output_to_log(folder.log) as terminal:
            run = Run(folder, Terminal(io.StringIO(), io.StringIO()) if quiet else terminal, report)
            run.save()
            try:
                yield run
            except BaseException as error:
                message = run.explain_error(error)
                report.error = describe(error) if isinstance(error, InputError) else message
                # On a full disk the last report saved stays, and it is no pass.
                with suppress(OSError):
                    run.save()
                raise
            run.save()
            if not report.crashed:
                for tidy in run.when_finished:
                    tidy()


def _resumable(folder: ReportFolder, run_id: str | None) -> Report | None:
    with suppress(InputError):
        report = folder.load_report()
        if run_id and report.provenance.run_id == run_id:
            return report.model_copy(update={'error': None})
    return None


def _provenance() -> Provenance:
    versions = {'mmdeploy_parity': __version__, 'python': platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    command = list(sys.argv)
    if command and command[0].endswith('.py'):
        command.insert(0, sys.executable)
    return Provenance(
        run_id=uuid.uuid4().hex,
        started=datetime.now().astimezone().isoformat(timespec='seconds'),
        command=command,
        directory=os.getcwd(),
        versions=versions,
    )
