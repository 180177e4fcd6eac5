"""Progress and the closing summary, with everything else sent to the log."""

from __future__ import annotations

import math
import os
import sys
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import IO, Any, TypeVar

from rich.console import Console
from rich.segment import Segment
from rich.text import Text

from mmdeploy_parity.report.activity import Activity, Work
from mmdeploy_parity.report.answer import Block, Table, short_answer
from mmdeploy_parity.report.details import full_answer
from mmdeploy_parity.report.headlines import stage_headline
from mmdeploy_parity.report.text import printable
from mmdeploy_parity.results.base import Verdict
from mmdeploy_parity.results.report import Report, StageResult

T = TypeVar('T')
_STYLES: dict[Verdict, str] = {'pass': 'bold green', 'fail': 'bold red', 'inconclusive': 'bold yellow'}
_INDENT = ' ' * 6
_WIDTH_OF_A_PIPE = 100
_NARROWEST_COLUMN = 30


class _Console(Console):
    """Spells out what the stream's encoding lacks, such as an emoji in a file's name on a GBK console."""

    def __init__(self, stream: IO[str]):
        # During a run the standard descriptors lead to the log, so only the stream itself knows its width.
        own = os.get_terminal_size(stream.fileno()).columns if stream.isatty() else 0
        width = None if 'COLUMNS' in os.environ else own or _WIDTH_OF_A_PIPE
        super().__init__(file=stream, width=width, markup=False, highlight=False, emoji=False)

    def render(self, *arguments: Any, **options: Any) -> Iterator[Segment]:
        for segment in super().render(*arguments, **options):
            yield segment._replace(text=segment.text.encode(self.encoding, 'backslashreplace').decode(self.encoding))


class Terminal:
    """Talks to the user. Text is never read as markup.

    Attributes:
        verbose: Whether to print each step, each verdict as it comes, and every figure at the end.
    """

    def __init__(self, output: IO[str] | None = None, errors: IO[str] | None = None):
        self._output = _Console(output or sys.stdout)
        self._errors = _Console(errors or sys.stderr)
        self._activity = Activity(self._errors)
        self._announced: tuple[Verdict, str] | None = None
        self.verbose = False

    def successor(self) -> Terminal:
        """Return a terminal on the standard streams that goes on where this one stopped."""
        terminal = Terminal()
        terminal.verbose, terminal._announced = self.verbose, self._announced
        return terminal

    @contextmanager
    def showing_activity(self) -> Iterator[None]:
        self._activity.start()
        try:
            yield
        finally:
            self._activity.stop()

    def track(self, items: Sequence[T], description: str) -> Iterator[T]:
        """Iterate, and show how much time is left."""
        work = Work(description, len(items))
        with self._doing(work):
            for item in items:
                yield item
                work.done += 1

    @contextmanager
    def step(self, description: str, deadline: float = math.inf) -> Iterator[None]:
        """Show that one long piece of work is under way."""
        with self._doing(Work(description, deadline=deadline)):
            yield

    def notice(self, text: str) -> None:
        self._print(self._errors, Text.assemble(('Warning: ', 'yellow'), printable(text)))

    def remark(self, text: str) -> None:
        """Say what only ``--verbose`` asks for."""
        if self.verbose:
            self._print(self._errors, printable(text))

    def error(self, text: str) -> None:
        self._print(self._errors, Text.assemble(('Error: ', 'bold red'), printable(text)))

    def verdict(self, stage: StageResult, *, repaired: bool = False) -> None:
        """Give the first bad news at once. The summary comes only after the search for causes and any repair."""
        headline = stage_headline(stage)
        if self.verbose:
            self._headline(stage.verdict, f'After the repair: {headline}' if repaired else headline)
        elif stage.verdict == 'fail' and not (repaired or self._announced):
            self._announced = stage.verdict, headline
            self._headline(stage.verdict, headline)

    def summary(self, report: Report, page: Path) -> None:
        blocks = full_answer(report, page) if self.verbose else short_answer(report, page)
        for block in blocks:
            if self.verbose:
                self._print(self._output, '')
            if block is not blocks[0] or (block.verdict, block.headline) != self._announced:
                self._headline(block.verdict, block.headline)
            self._body(block)

    @contextmanager
    def _doing(self, work: Work) -> Iterator[None]:
        if not self._activity.is_live:
            self.remark(f'{work.description}...')
        with self._activity.doing(work):
            yield

    def _headline(self, verdict: Verdict, text: str) -> None:
        word = verdict.upper()
        lines = self._wrapped(f'{word}  {text}', 0, hanging=_INDENT)
        self._print(self._output, Text.assemble((word, _STYLES[verdict]), lines[len(word) :]))

    def _body(self, block: Block) -> None:
        self._columns(block.table, has_heading=True)
        self._columns(list(block.rows), has_heading=False)
        for attachment in block.texts:
            text = f'{attachment.title}:\n{textwrap.indent(attachment.text, "  ")}'
            self._print(self._output, printable(textwrap.indent(text, _INDENT)))

    def _columns(self, table: Table, *, has_heading: bool) -> None:
        """Print rows in aligned columns, of which the last is wrapped. The heading, or else the labels, are dim."""
        cells = [[printable(cell) for cell in row] for row in table]
        widths = [max(map(len, column)) + 2 for column in list(zip(*cells))[:-1]]
        for number, row in enumerate(cells):
            start = _INDENT + ''.join(cell.ljust(width) for cell, width in zip(row, widths))
            line = Text(f'{start}{self._wrapped(row[-1], len(start))}'.rstrip())
            if not has_heading or number == 0:
                line.stylize('dim', 0, None if has_heading else len(start))
            self._print(self._output, line)

    def _wrapped(self, text: str, column: int, hanging: str = '') -> str:
        """A path stays in one piece, so that it can be copied."""
        width = max(self._output.width - column, _NARROWEST_COLUMN)
        options: Any = dict(subsequent_indent=hanging, break_long_words=False, break_on_hyphens=False)
        return f'\n{" " * column}'.join(textwrap.wrap(printable(text), width, **options))

    def _print(self, console: Console, text: Text | str) -> None:
        with self._activity.paused():
            console.print(text, soft_wrap=True)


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
        with terminal.showing_activity():
            yield terminal
