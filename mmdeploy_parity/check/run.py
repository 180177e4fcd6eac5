"""A run in progress. Its report on disk is true at every moment, whenever the process ends."""

from __future__ import annotations

import glob
import io
import os
import platform
import sys
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from importlib import metadata
from pathlib import Path

from mmdeploy_parity import __version__
from mmdeploy_parity.errors import InputError, describe, log_error
from mmdeploy_parity.files import absolute, file_digest
from mmdeploy_parity.report.terminal import Terminal, output_to_log
from mmdeploy_parity.report.writer import write_report
from mmdeploy_parity.results.base import Verdict
from mmdeploy_parity.results.report import InputFile, Provenance, Report, SkippedSample, StageResult
from mmdeploy_parity.samples.names import S, Sample
from mmdeploy_parity.settings import Step
from mmdeploy_parity.store.folder import LOG, ReportFolder, default_report_dir
from mmdeploy_parity.store.owner import InputFiles, OwnedFolder

_PACKAGES = ('torch', 'mmcv', 'mmengine', 'mmengine-lite', 'mmdet', 'mmdeploy', 'onnx', 'onnxruntime', 'rknn-toolkit2')


class AbortedRun(BaseException):
    """Ends a run from within a stage, which would turn an `Exception` into a verdict and let the run go on."""


class Run:
    """The report under construction, its folder, and the way to the user.

    Attributes:
        files: The owner of all that is written into the report folder. Its ``inputs`` are what the run reads.
        when_finished: Called if the run comes to its end with no crash, so that there is nothing to resume.
        prefix: Begins the names of its stored outputs, where two runs share a folder.
        cleanup: Closed when the run ends, however it ends.
        is_resumed: Whether an earlier process began it.
        will_repair: Whether ``--fix`` follows.
        seconds_searched: How long its stages have sought causes, which they have one budget for.
    """

    prefix = ''

    def __init__(self, files: OwnedFolder, terminal: Terminal, report: Report, *, is_resumed: bool = False):
        self.files = files
        self.folder = ReportFolder(files.path)
        self.terminal = terminal
        self.report = report
        self.is_resumed = is_resumed
        self.cleanup = ExitStack()
        self.will_repair = False
        self.seconds_searched = 0.0
        self.when_finished: list[Callable[[], None]] = []
        self._digests: dict[tuple[Path, int, int, int], str] = {}
        self._stages_to_come: Counter[Step] = Counter()
        self._open_stage: int | None = None
        self._announced: Verdict | None = None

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
        """Record a sample that is of no use."""
        skipped = SkippedSample(name=name, reason=reason)
        if skipped not in self.report.skipped_samples:
            self.report.skipped_samples.append(skipped)
            self.terminal.notice(f'Skipped {name}: {reason}.')

    def skip_some(self, samples: Sequence[Sample], reasons: Mapping[str, str]) -> None:
        """Go on without the samples that ``reasons`` names, unless no others are left."""
        unusable = [sample.name for sample in samples if sample.name in reasons]
        if len(unusable) == len(samples):
            others = '' if len(samples) == 1 else f' Nor can any of the other {len(samples) - 1}.'
            raise InputError(f'The sample {unusable[0]} cannot be used: {reasons[unusable[0]]}.{others}')
        for name in unusable:
            self.skip(name, reasons[name])

    def usable(self, samples: Sequence[S]) -> list[S]:
        skipped = {sample.name for sample in self.report.skipped_samples}
        return [sample for sample in samples if sample.name not in skipped]

    def digest(self, path: Path) -> str:
        """Return a file's SHA-256, and read a large model only once."""
        status = path.stat()
        key = path, status.st_size, status.st_mtime_ns, status.st_ino
        if key not in self._digests:
            self._digests[key] = file_digest(path)
        return self._digests[key]

    def depend_on(self, role: str, path: str | Path | None, *, is_input: bool = True) -> None:
        """Record a file's hash, so that the report says exactly what it is about. An input is never replaced."""
        if path and os.path.isfile(path):
            self.files.inputs.add([path] if is_input else [])
            file = InputFile(role=role, path=str(absolute(path)), sha256=self.digest(Path(path)))
            if file not in self.report.provenance.files:
                self.report.provenance.files.append(file)

    def expect(self, steps: Iterable[Step]) -> None:
        """Announce stages. Until they have finished, the report is inconclusive."""
        steps = list(dict.fromkeys(steps))
        self.report.stages = [stage for stage in self.report.stages if stage.after not in steps]
        self.report.pending = list(dict.fromkeys([*self.report.pending, *steps]))
        self.save()

    def begin_stages(self, steps: Iterable[Step]) -> None:
        """Say which stages run next. A step is pending until the last of its stages has a verdict."""
        self._stages_to_come = Counter(steps)

    def publish(self, result: StageResult, *, announce: bool = True) -> None:
        """Save the result of the stage that is under way, in the place of its last one, and print a new verdict."""
        stages = self.report.stages
        known = [] if self._open_stage is None else stages[self._open_stage].causes
        if self._open_stage is None:
            self._open_stage = len(stages)
            stages.append(result)
            self._stages_to_come[result.after] -= 1
            if self._stages_to_come[result.after] <= 0:
                self.report.pending = [step for step in self.report.pending if step != result.after]
            self.save()
        elif stages[self._open_stage] != result:
            stages[self._open_stage] = result
            self.save()
        if announce and result.verdict != self._announced:
            self._announced = result.verdict
            self.terminal.verdict(result, repaired=bool(self.prefix))
        proven_before = {cause.id for cause in known if cause.status == 'proven'}
        for cause in result.causes:
            if cause.status == 'proven' and cause.id not in proven_before:
                self.terminal.remark(f'Proven: {cause.id} at {cause.where}')

    def finish(self, result: StageResult) -> None:
        """Save a stage's last result."""
        self.publish(result)
        self._open_stage = self._announced = None

    @property
    def open_result(self) -> StageResult | None:
        """The result that the stage under way has published so far."""
        return None if self._open_stage is None else self.report.stages[self._open_stage]

    def explain_error(self, error: BaseException) -> str:
        """Log the traceback, and return a short message that says where to find it."""
        log_error(error)
        message = str(error) if isinstance(error, AbortedRun) else describe(error)
        return f'{message.rstrip(".")}. The log is {self.folder.log}'

    @contextmanager
    def guarding(self, work: str, notes: list[str]) -> Iterator[None]:
        """Turn an error into a note, for work that must not cost the verdict."""
        try:
            yield
        except Exception as error:
            notes.append(f'{work} stopped early: {self.explain_error(error)}')

    def print_summary(self) -> None:
        """Print the answer on the standard streams, once they no longer lead to the log."""
        self.terminal.successor().summary(self.report, self.folder.page)

    def save(self) -> None:
        write_report(self.report, self.files)


@contextmanager
def open_run(
    report_dir: Path, *, reads: Iterable[str | Path] = (), resume: str | None = None, quiet: bool = False
) -> Iterator[Run]:
    """Take a report folder and send all noise to its log. An error that ends the block goes into the report.

    Args:
        reads: The files and folders that the run is known to read, before it has read any.
        resume: The id of a run to go on with. mmdeploy runs the steps of one conversion in separate processes.
        quiet: Whether progress and warnings are dropped too.
    """
    folder = ReportFolder(absolute(report_dir))
    with folder.claim(InputFiles(_files_at_risk(reads, folder.path))) as files:
        resumed = _resumable(folder, resume)
        if resumed is None:
            folder.retire(files)
        report = resumed or Report(provenance=_provenance())
        with output_to_log(files.claim(LOG)) as terminal:
            terminal = Terminal(io.StringIO(), io.StringIO()) if quiet else terminal
            run = Run(files, terminal, report, is_resumed=resumed is not None)
            run.save()
            try:
                with run.cleanup:
                    yield run
            except BaseException as error:
                message = run.explain_error(error)
                report.error = describe(error) if isinstance(error, InputError) else message
                report.interrupted = isinstance(error, KeyboardInterrupt)
                # On a full disk the last report saved stays, and it is no pass.
                with suppress(OSError):
                    run.save()
                raise
            run.save()
            if not report.crashed:
                for tidy in run.when_finished:
                    tidy()


def _files_at_risk(reads: Iterable[str | Path], report_dir: Path) -> Iterator[Path]:
    """Yield the named files, and the content of the named folders that lie inside the report's."""
    root = report_dir.resolve()
    for source in map(absolute, reads):
        for path in [source] if source.exists() else map(Path, glob.glob(str(source), recursive=True)):
            yield path
            if path.is_dir() and root in path.resolve().parents:
                yield from path.rglob('*')


def _resumable(folder: ReportFolder, run_id: str | None) -> Report | None:
    with suppress(InputError):
        report = folder.load_report()
        if run_id and report.provenance.run_id == run_id:
            return report.model_copy(update={'error': None, 'interrupted': False})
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
