"""Repair an RKNN build: apply, build, seek further causes, search what int8 allows, and drop what is idle."""

from __future__ import annotations

import traceback
from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from mmdeploy_parity.errors import RunnerError
from mmdeploy_parity.explain.causes import general as causes
from mmdeploy_parity.repair.budget import Budget
from mmdeploy_parity.runtimes.rknn.explain.case import BuildCase, Judgement
from mmdeploy_parity.runtimes.rknn.explain.experiments import NOT_RUN, BuildExperiments
from mmdeploy_parity.runtimes.rknn.explain.search import explain_case
from mmdeploy_parity.runtimes.rknn.repair.edits import FP16_CAUSES, BuildEditor, EditedBuild
from mmdeploy_parity.runtimes.rknn.repair.search import search_quantisation
from mmdeploy_parity.runtimes.rknn.repair.suspects import rank_layers
from mmdeploy_parity.runtimes.rknn.toolkit.client import Worker
from mmdeploy_parity.runtimes.rknn.toolkit.simulator import Simulator

# Where either of two repairs would do, the one that comes first here is kept: it spends no test samples.
_REPAIRED_DIRECTLY = (
    causes.CalibrationRangeMismatch.id,
    causes.CalibrationChannelOrder.id,
    causes.SharedQuantScale.id,
    *FP16_CAUSES,
    causes.CalibrationTooSmall.id,
)
BUILD_CAUSES = (*_REPAIRED_DIRECTLY, causes.QuantSensitiveLayer.id)
_SEARCHED = (causes.SharedQuantScale.id, causes.QuantSensitiveLayer.id)


@dataclass(frozen=True)
class Mended:
    """The best conversion that was found. It is fitted to the case's samples, so other samples must judge it.

    Attributes:
        passes: Whether it passes on the samples that it was fitted to.
        repaired: The causes whose repairs it has.
        remaining: The causes that it is known to have still.
    """

    edited_build: EditedBuild
    passes: bool
    repaired: list[str]
    remaining: list[str]


def mend(
    case: BuildCase,
    proven: Collection[str],
    scratch: Path,
    budget: Budget,
    *,
    may_split: bool,
    python: Path | None = None,
) -> Mended:
    """Repair the proven causes of a build, and those that surface once they are gone.

    Args:
        scratch: Holds the result's files. It must outlive the result.
        may_split: Whether the repaired model may have other outputs.
    """
    with closing(_Mender(case, scratch, budget, BuildEditor(case, scratch, may_split=may_split), python)) as mender:
        return mender.run([cause for cause in proven if cause in BUILD_CAUSES or cause == causes.OperatorMismatch.id])


class _Mender:
    def __init__(self, case: BuildCase, scratch: Path, budget: Budget, editor: BuildEditor, python: Path | None):
        self._case, self._scratch, self._budget, self._editor, self._python = case, scratch, budget, editor, python
        self._worker: Worker | None = None
        self._judged: list[tuple[EditedBuild, Judgement]] = []

    def close(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = None

    def run(self, proven: list[str]) -> Mended:
        chosen: list[str] = []
        edited_build = self._editor.convert(chosen)
        while not self._budget.exhausted:
            wanted = [cause for cause in _REPAIRED_DIRECTLY if cause in (*chosen, *proven)]
            if self._editor.convert(wanted).changes == edited_build.changes:
                break
            chosen, edited_build = wanted, self._editor.convert(wanted)
            if self._judge(edited_build).passes:
                chosen, edited_build = self._drop_idle(chosen)
                return Mended(edited_build, True, chosen, [])
            proven = self._diagnose(edited_build, proven)
        chosen = [cause for cause in chosen if cause not in proven]
        if edited_build.build.quantises and causes.OperatorMismatch.id not in proven:
            searched = self._search(edited_build)
            if searched:
                return Mended(searched, True, [*chosen, *(cause for cause in proven if cause in _SEARCHED)], [])
        return Mended(edited_build, False, chosen, proven)

    def _judge(self, edited_build: EditedBuild) -> Judgement:
        known = next((judgement for other, judgement in self._judged if other.changes == edited_build.changes), None)
        if known or self._budget.exhausted:
            return known or NOT_RUN
        judgement, case = NOT_RUN, edited_build.as_case(self._case)
        with self._budget.spending():
            try:
                self._worker = self._worker or Worker(self._python)
                judgement = _simulate(case, Simulator(self._worker, edited_build.build))
            except RunnerError:
                traceback.print_exc()
                self.close()
        self._judged.append((edited_build, judgement))
        return judgement

    def _diagnose(self, edited_build: EditedBuild, earlier: list[str]) -> list[str]:
        if self._budget.exhausted or self._judge(edited_build) is NOT_RUN:
            return earlier
        with self._budget.spending():
            explanation = explain_case(edited_build.as_case(self._case), self._scratch, python=self._python)
        return [finding.id for finding in explanation.findings if finding.status == 'proven']

    def _drop_idle(self, chosen: Sequence[str]) -> tuple[list[str], EditedBuild]:
        """Leave each change out in turn. With none left the build is the user's, which is known to fail."""
        kept, convert = list(chosen), self._editor.convert
        without: set[str] = set()

        def does_as_well(edited_build: EditedBuild) -> bool:
            return bool(edited_build.changes) and self._judge(edited_build).passes

        for cause in reversed(chosen):
            others = [other for other in kept if other != cause]
            if cause not in FP16_CAUSES and does_as_well(convert(others)):
                kept = others
        for edit in convert(kept).fp16_edits:
            if does_as_well(convert(kept, without | {edit})):
                without.add(edit)
        return kept, convert(kept, without)

    def _search(self, edited_build: EditedBuild) -> EditedBuild | None:
        """Return the conversion with the toolkit's settings and the mixed precision at which it passes."""
        self.close()
        case = edited_build.as_case(self._case)
        with closing(BuildExperiments(case, self._scratch, self._python)) as experiments:
            layers = [] if experiments.refuses_fp16 else rank_layers(experiments, self._budget)

        def judge(simulator: Simulator) -> tuple[bool, float]:
            judgement = _simulate(case, simulator)
            return judgement.passes, judgement.gap

        found = search_quantisation(edited_build.build, judge, self._budget, layers=layers, python=self._python)
        if not (found and found.best.passed and found.best.changes):
            return None
        changes = [f'The search chose {change}.' for change in found.best.changes]
        return replace(edited_build, build=found.build, changes=[*edited_build.changes, *changes])


def _simulate(case: BuildCase, simulator: Simulator) -> Judgement:
    return case.judge([case.model.infer(simulator, fed) for fed in case.fed])
