"""Progress and the closing summary, with everything else sent to the log."""

from __future__ import annotations

import os
import sys
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import IO, Any, TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.segment import Segment
from rich.text import Text

from mmdeploy_parity.report.advice import next_step
from mmdeploy_parity.report.text import printable
from mmdeploy_parity.report.wording import (
    blame,
    describe_gap,
    not_checked_facts,
    repair_facts,
    repair_files,
    stage_facts,
    stage_title,
)
from mmdeploy_parity.results.base import Verdict
from mmdeploy_parity.results.explanation import Attachment
from mmdeploy_parity.results.report import Report, StageResult

T = TypeVar('T')
Rows = list[tuple[str, str]]
_STYLES: dict[Verdict, str] = {'pass': 'bold green', 'fail': 'bold red', 'inconclusive': 'bold yellow'}


class _Console(Console):
    """Spells out what the stream's encoding lacks, such as an emoji in a file's name on a GBK console."""

    def render(self, *arguments: Any, **options: Any) -> Iterator[Segment]:
        for segment in super().render(*arguments, **options):
            yield segment._replace(text=segment.text.encode(self.encoding, 'backslashreplace').decode(self.encoding))


class Terminal:
    """Talks to the user. Text is never read as markup."""

    def __init__(self, output: IO[str] | None = None, errors: IO[str] | None = None):
        self._output = _Console(file=output or sys.stdout, markup=False, highlight=False, emoji=False)
        self._errors = _Console(file=errors or sys.stderr, markup=False, highlight=False, emoji=False)
        self._progress = Progress(
            SpinnerColumn('line'),
            TextColumn('{task.description}', markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            console=self._errors,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    def track(self, items: Sequence[T], description: str) -> Iterator[T]:
        """Iterate under a progress bar, or under one line of text where there is no terminal."""
        if not self._errors.is_terminal:
            self._errors.print(f'{printable(description)}...', soft_wrap=True)
            yield from items
            return
        task = self._progress.add_task(printable(description), total=len(items))
        self._progress.start()
        try:
            for item in items:
                yield item
                self._progress.advance(task)
        finally:
            self._progress.remove_task(task)
            if not self._progress.tasks:
                self._progress.stop()

    @contextmanager
    def step(self, description: str) -> Iterator[None]:
        """Show that one long piece of work is under way."""
        for _ in self.track([None], description):
            yield

    def close(self) -> None:
        """Give the cursor back, even if an error left a bar running."""
        if self._progress.live.is_started:
            self._progress.stop()

    def notice(self, text: str) -> None:
        self._errors.print(Text.assemble(('Warning: ', 'yellow'), printable(text)), soft_wrap=True)

    def remark(self, text: str) -> None:
        self._errors.print(printable(text), soft_wrap=True)

    def error(self, text: str) -> None:
        self._errors.print(Text.assemble(('Error: ', 'bold red'), printable(text)), soft_wrap=True)

    def verdict(self, stage: StageResult, *, repaired: bool = False) -> None:
        """Give a stage's verdict at once. The summary comes only after the search for causes and any repair."""
        title = f'the repaired model {stage_title(stage)}' if repaired else stage_title(stage)
        self._output.print(_headline(stage.verdict, f'{title}: {stage.reason}'), soft_wrap=True)

    def summary(self, report: Report, page: Path) -> None:
        repair = report.repair
        superseded = {item.title for item in repair.attachments} if repair else set()
        for stage in report.stages:
            attachments = [item for item in stage.attachments if item.title not in superseded]
            self._section(stage.verdict, stage_title(stage), _stage_rows(stage, advise=not repair), attachments)
        if repair:
            gaps = [
                (f'After {stage.after}', describe_gap(stage.summary))
                for stage in repair.stages
                if stage.summary.samples
            ]
            rows = [*repair_facts(repair), *gaps, *repair_files(repair)]
            self._section(repair.verdict, 'the repaired model', rows, repair.attachments)
        self._output.print()
        waiting = f' (not run: the stages after {", ".join(report.pending)})' if report.pending else ''
        verdict = repair.verdict if repair else report.verdict
        scope = ''.join(dict.fromkeys(f'{stage.scope} ' for stage in report.stages if stage.scope))
        self._output.print(_headline(verdict, f'{scope}Report: {page}{waiting}'), soft_wrap=True)

    def _section(self, verdict: Verdict, title: str, rows: Rows, attachments: Sequence[Attachment]) -> None:
        rows = [*rows, *((item.title, item.path) for item in attachments if item.path)]
        indent = max((len(label) for label, _ in rows), default=0) + 4
        # A path stays in one piece, so that it can be copied.
        wrapper = textwrap.TextWrapper(
            max(self._output.width - indent, 30), break_long_words=False, break_on_hyphens=False
        )
        self._output.print()
        self._output.print(_headline(verdict, title), soft_wrap=True)
        for label, text in rows:
            lines = f'\n{" " * indent}'.join(wrapper.wrap(printable(text)))
            self._output.print(Text.assemble((f'  {printable(label)}'.ljust(indent), 'dim'), lines), soft_wrap=True)
        for attachment in attachments:
            if attachment.text:
                text = f'  {attachment.title}:\n{textwrap.indent(attachment.text, "    ")}'
                self._output.print(printable(text), soft_wrap=True)


def _headline(verdict: Verdict, text: str) -> Text:
    return Text.assemble((verdict.upper(), _STYLES[verdict]), '  ', printable(text))


def _stage_rows(stage: StageResult, *, advise: bool) -> Rows:
    rows = [('Result', stage.reason), *not_checked_facts(stage), *stage_facts(stage)]
    rows += [('Step', step) for step in blame(stage)]
    for cause in stage.causes:
        details = '' if cause.status == 'accepted' else f'. {cause.description} {cause.evidence}'.rstrip()
        rows.append((cause.status.capitalize(), f'{cause.id} at {cause.where}{details}'))
    advice = next_step(stage) if advise or stage.unexplained else None
    if advice:
        rows.append(('Next', advice))
    return rows + [('Note', note) for note in stage.notes]


def _stream_of(descriptor: int, stack: ExitStack) -> IO[str]:
    """Return a stream that is never closed, since a logger may keep it after the run."""
    stream = open(descriptor, 'w', 1, encoding='utf-8', errors='backslashreplace', closefd=False)  # noqa: SIM115
    stack.callback(stream.flush)
    return stream


@contextmanager
def output_to_log(log: Path) -> Iterator[Terminal]:
    """Send all that this process and its children print to ``log``, and yield the one way to the user.

    The descriptors are redirected, since the exporter and the toolkit print from native code.
    """
    with ExitStack() as stack:
        log_file = stack.enter_context(open(log, 'ab'))
        streams = []
        for descriptor, stream, redirect in ((1, sys.stdout, redirect_stdout), (2, sys.stderr, redirect_stderr)):
            stream.flush()
            encoding = getattr(stream, 'encoding', None)
            original = stack.enter_context(open(os.dup(descriptor), 'w', encoding=encoding, errors='backslashreplace'))
            os.dup2(log_file.fileno(), descriptor)
            stack.callback(os.dup2, original.fileno(), descriptor)
            stack.callback(stream.flush)
            streams.append(original)
            if stream.isatty():  # On a Windows console, it cannot write once its descriptor is a file.
                stack.enter_context(redirect(_stream_of(descriptor, stack)))
        terminal = Terminal(*streams)
        stack.callback(terminal.close)
        yield terminal
