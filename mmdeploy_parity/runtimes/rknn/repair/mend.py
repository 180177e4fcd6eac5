"""Repair an RKNN build: apply, build, seek further causes, and drop what is idle."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from mmdeploy_parity.compare.comparator import Judgement
from mmdeploy_parity.errors import RunnerError, log_error
from mmdeploy_parity.explain.causes.catalogue import GENERAL_CAUSES, find_cause
from mmdeploy_parity.explain.explanation import Search
from mmdeploy_parity.graph.parts import FixedGraph
from mmdeploy_parity.repair.budget import Budget
from mmdeploy_parity.runtimes.rknn.explain.case import BuildCase
from mmdeploy_parity.runtimes.rknn.explain.experiments import NOT_RUN
from mmdeploy_parity.runtimes.rknn.explain.fp16 import emulate
from mmdeploy_parity.runtimes.rknn.explain.search import explain_case
from mmdeploy_parity.runtimes.rknn.repair.edits import BuildEditor, EditedBuild
from mmdeploy_parity.runtimes.rknn.toolkit.client import SpareWorker
from mmdeploy_parity.runtimes.rknn.toolkit.simulator import Simulator
from mmdeploy_parity.store.spool import Mapped

# Where either of two repairs would do, the one that comes first here is kept: it spends no test samples.
_REPAIRED_DIRECTLY = [
    cause.id
    for cause in sorted(
        GENERAL_CAUSES.values(), key=lambda cause: (cause.spends_samples, cause.family != 'calibration')
    )
    if set(cause.build_repairs) - {'search'} or cause.family == 'operator'
]


@dataclass(frozen=True)
class Mended:
    """The best conversion that was found. It is fitted to the case's samples, so other samples must judge it.

    Attributes:
        passes: Whether it passes on the samples that it was fitted to.
        repaired: The causes whose repairs it has.
        open: The proven causes that it still has.
    """

    edited_build: EditedBuild
    passes: bool
    repaired: list[str]
    open: Sequence[str] = ()


def mend(
    case: BuildCase,
    proven: Collection[str],
    scratch: Path,
    budget: Budget,
    *,
    python: Path | None = None,
) -> Mended:
    """Repair the proven causes of a build, and those that surface once they are gone.

    Args:
        scratch: Holds the result's files. It must outlive the result.
    """
    editor = BuildEditor(case, scratch)
    with closing(_Mender(case, scratch, budget, editor, python)) as mender:
        return mender.run(list(proven))


class _Mender:
    def __init__(
        self,
        case: BuildCase,
        scratch: Path,
        budget: Budget,
        editor: BuildEditor,
        python: Path | None,
    ):
        self._case, self._scratch, self._budget, self._editor, self._python = case, scratch, budget, editor, python
        self._worker = SpareWorker(python)
        self._judged: list[tuple[EditedBuild, Judgement]] = []

    def close(self) -> None:
        self._worker.close()

    def run(self, proven: list[str]) -> Mended:
        chosen: list[str] = []
        edited_build = self._editor.convert(chosen)
        while not self._budget.exhausted:
            wanted = [cause for cause in _REPAIRED_DIRECTLY if cause in (*chosen, *proven)]
            if self._editor.convert(wanted).changes == edited_build.changes:
                break
            chosen, edited_build = wanted, self._editor.convert(wanted)
            idle = self._idle_by_emulation(chosen)
            if idle is not None or self._judge(edited_build).passes:
                chosen, edited_build = self._drop_idle(chosen, idle)
                return Mended(edited_build, True, chosen)
            proven = self._diagnose(edited_build, proven)
        return Mended(edited_build, False, [cause for cause in chosen if cause not in proven], proven)

    def _judge(self, edited_build: EditedBuild) -> Judgement:
        known = next((judgement for other, judgement in self._judged if other.changes == edited_build.changes), None)
        if known or self._budget.exhausted:
            return known or NOT_RUN
        judgement, case = NOT_RUN, edited_build.as_case(self._case)
        with self._budget.spending():
            try:
                judgement = _simulate(case, Simulator(self._worker.take(), edited_build.build))
            except RunnerError as error:
                log_error(error)
                self.close()
        self._judged.append((edited_build, judgement))
        return judgement

    def _diagnose(self, edited_build: EditedBuild, earlier: list[str]) -> list[str]:
        if self._budget.exhausted or self._judge(edited_build) is NOT_RUN:
            return earlier
        search = Search(self._scratch)
        with self._budget.spending():
            explain_case(edited_build.as_case(self._case), search, self._python)
        return [finding.id for finding in search.explanation.findings if finding.status == 'proven']

    def _idle_by_emulation(self, chosen: Sequence[str]) -> set[str] | None:
        """Return the fp16 edits that an emulation passes without, if a build confirms that they are idle."""
        whole = self._editor.convert(chosen)
        if len(whole.fp16_edits) < 2:
            return None
        idle = self._idle_edits(chosen, self._passes_emulation)
        if not idle and not self._passes_emulation(whole):
            return None
        return idle if self._passes(self._editor.convert(chosen, idle)) else None

    def _passes_emulation(self, edited_build: EditedBuild) -> bool:
        if not edited_build.fp16_edits:
            return False
        case = edited_build.as_case(self._case)
        try:
            return case.judge(emulate(FixedGraph(case.model.onnx, case.inputs[0]), case.inputs)).passes
        except RunnerError as error:
            log_error(error)
            return False

    def _passes(self, edited_build: EditedBuild) -> bool:
        """With no change the build is the user's, which is known to fail."""
        return bool(edited_build.changes) and self._judge(edited_build).passes

    def _idle_edits(self, chosen: Sequence[str], passes: Callable[[EditedBuild], bool]) -> set[str]:
        idle: set[str] = set()
        # From the last, since a build without it has been measured on the way to the whole.
        for edit in reversed(self._editor.convert(chosen).fp16_edits):
            if passes(self._editor.convert(chosen, idle | {edit})):
                idle.add(edit)
        return idle

    def _drop_idle(self, chosen: Sequence[str], idle: set[str] | None) -> tuple[list[str], EditedBuild]:
        """Leave each cause's repair out in turn, and then each kind of fp16 edit, unless ``idle`` names those."""
        kept, convert = list(chosen), self._editor.convert
        for cause in reversed(chosen):
            others = [other for other in kept if other != cause]
            if find_cause(cause).family != 'fp16' and self._passes(convert(others, idle or ())):
                kept = others
        return kept, convert(kept, self._idle_edits(kept, self._passes) if idle is None else idle)


def _simulate(case: BuildCase, simulator: Simulator) -> Judgement:
    return case.judge(Mapped(lambda fed: case.model.infer(simulator, fed), case.fed))
