"""Repair an RKNN build: apply, build, seek further causes, search what int8 allows, and drop what is idle."""

from __future__ import annotations

import traceback
from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from mmdeploy_parity.errors import RunnerError
from mmdeploy_parity.explain.rknn import causes
from mmdeploy_parity.explain.rknn.case import Case, Judgement
from mmdeploy_parity.explain.rknn.lab import NOT_RUN, Lab
from mmdeploy_parity.explain.rknn.search import explain_case
from mmdeploy_parity.repair.rknn.budget import Budget
from mmdeploy_parity.repair.rknn.conversion import FP16_CAUSES, Conversion, Workshop
from mmdeploy_parity.repair.rknn.search import search_quantisation
from mmdeploy_parity.repair.rknn.suspects import rank_layers
from mmdeploy_parity.runners.rknn.client import Worker
from mmdeploy_parity.runners.rknn.simulator import Simulator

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

    conversion: Conversion
    passes: bool
    repaired: list[str]
    remaining: list[str]


def mend(
    case: Case, proven: Collection[str], scratch: Path, budget: Budget, *, may_split: bool, python: Path | None = None
) -> Mended:
    """Repair the proven causes of a build, and those that surface once they are gone.

    Args:
        scratch: Holds the result's files. It must outlive the result.
        may_split: Whether the repaired model may have other outputs.
    """
    with closing(_Mender(case, scratch, budget, Workshop(case, scratch, may_split=may_split), python)) as mender:
        return mender.run([cause for cause in proven if cause in BUILD_CAUSES or cause == causes.OperatorMismatch.id])


class _Mender:
    def __init__(self, case: Case, scratch: Path, budget: Budget, workshop: Workshop, python: Path | None):
        self._case, self._scratch, self._budget, self._workshop, self._python = case, scratch, budget, workshop, python
        self._worker: Worker | None = None
        self._judged: list[tuple[Conversion, Judgement]] = []

    def close(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = None

    def run(self, proven: list[str]) -> Mended:
        chosen: list[str] = []
        conversion = self._workshop.convert(chosen)
        while not self._budget.exhausted:
            wanted = [cause for cause in _REPAIRED_DIRECTLY if cause in (*chosen, *proven)]
            if self._workshop.convert(wanted).changes == conversion.changes:
                break
            chosen, conversion = wanted, self._workshop.convert(wanted)
            if self._judge(conversion).passes:
                chosen, conversion = self._drop_idle(chosen)
                return Mended(conversion, True, chosen, [])
            proven = self._diagnose(conversion, proven)
        chosen = [cause for cause in chosen if cause not in proven]
        if conversion.build.quantises and causes.OperatorMismatch.id not in proven:
            searched = self._search(conversion)
            if searched:
                return Mended(searched, True, [*chosen, *(cause for cause in proven if cause in _SEARCHED)], [])
        return Mended(conversion, False, chosen, proven)

    def _judge(self, conversion: Conversion) -> Judgement:
        known = next((judgement for other, judgement in self._judged if other.changes == conversion.changes), None)
        if known or self._budget.exhausted:
            return known or NOT_RUN
        judgement, case = NOT_RUN, conversion.as_case(self._case)
        with self._budget.spending():
            try:
                self._worker = self._worker or Worker(self._python)
                judgement = _simulate(case, Simulator(self._worker, conversion.build))
            except RunnerError:
                traceback.print_exc()
                self.close()
        self._judged.append((conversion, judgement))
        return judgement

    def _diagnose(self, conversion: Conversion, earlier: list[str]) -> list[str]:
        if self._budget.exhausted or self._judge(conversion) is NOT_RUN:
            return earlier
        with self._budget.spending():
            explanation = explain_case(conversion.as_case(self._case), self._scratch, python=self._python)
        return [finding.id for finding in explanation.findings if finding.status == 'proven']

    def _drop_idle(self, chosen: Sequence[str]) -> tuple[list[str], Conversion]:
        """Leave each change out in turn. With none left the build is the user's, which is known to fail."""
        kept, convert = list(chosen), self._workshop.convert
        without: set[str] = set()

        def does_as_well(conversion: Conversion) -> bool:
            return bool(conversion.changes) and self._judge(conversion).passes

        for cause in reversed(chosen):
            others = [other for other in kept if other != cause]
            if cause not in FP16_CAUSES and does_as_well(convert(others)):
                kept = others
        for edit in convert(kept).fp16_edits:
            if does_as_well(convert(kept, without | {edit})):
                without.add(edit)
        return kept, convert(kept, without)

    def _search(self, conversion: Conversion) -> Conversion | None:
        """Return the conversion with the toolkit's settings and the mixed precision at which it passes."""
        self.close()
        case = conversion.as_case(self._case)
        with closing(Lab(case, self._scratch, self._python)) as lab:
            layers = [] if lab.refuses_fp16 else rank_layers(lab, self._budget)

        def judge(simulator: Simulator) -> tuple[bool, float]:
            judgement = _simulate(case, simulator)
            return judgement.passes, judgement.gap

        found = search_quantisation(conversion.build, judge, self._budget, layers=layers, python=self._python)
        if not (found and found.best.passed and found.best.changes):
            return None
        changes = [f'The search chose {change}.' for change in found.best.changes]
        return replace(conversion, build=found.build, changes=[*conversion.changes, *changes])


def _simulate(case: Case, simulator: Simulator) -> Judgement:
    return case.judge([case.model.infer(simulator, fed) for fed in case.fed])
