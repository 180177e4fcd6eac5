"""Repair the proven causes, convert again, check again, and repeat while that brings news.

One rule serves every kind of model. A repair must pass on all samples, and only those that it was not fitted to are
evidence. Each cause counts as repaired by the stage that had it, whatever a later stage says. A known fault that is
only warned of is repaired too.
"""

from __future__ import annotations

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path

from mmdeploy_parity.check.run import Run
from mmdeploy_parity.errors import ConversionError, InputError, RunnerError
from mmdeploy_parity.explain.causes.catalogue import find_cause
from mmdeploy_parity.repair.budget import Budget
from mmdeploy_parity.report.headlines import subject
from mmdeploy_parity.report.wording import describe_gap
from mmdeploy_parity.results.report import RepairResult, Report, StageResult
from mmdeploy_parity.store.fixed_dir import FixedDir

OUT_OF_BUDGET = 'The repair has spent its budget. Raise --fix-builds or --fix-seconds.'
NOTHING_TRIED = 'No repair was found for what is proven, so nothing was converted again.'
NOTHING_PROVEN = 'No cause was proven, so there was nothing to repair.'
NO_CURE = 'No repair is known for this crash. Its message is above, and its traceback in the log.'
UNDECIDED = 'Nothing was converted again: the verdict is open, and no repair was found. Settle it first, as it says.'
TOO_FEW_TO_SPEND = 'It passes. More calibration data would have to come from the test samples, which are too few.'
UNCONFIRMED = 'Its repair was tried, and the recheck does not confirm it.'

# The faults of these families show in the settings and the data, and are named whatever the verdict.
_WARNED_FAMILIES = ('feed', 'calibration')
# With fewer, a repair that calibrates on test samples has too few to gain from, or none left to be judged on.
_SAMPLES_TO_SPEND = 3


class Recheck(Run):
    """A repaired conversion's run. It shares the folder and the log, and its results go into the first report."""

    prefix = 'repaired_'

    def __init__(self, first: Run):
        super().__init__(first.files, first.terminal, Report(skipped_samples=list(first.report.skipped_samples)))
        self.cleanup = first.cleanup
        self.will_repair = True

    def save(self) -> None:
        pass

    def notice(self, text: str) -> None:
        self.report.notices.append(text)


class Conversion(ABC):
    """What ``--fix`` can change: two configs, the toolkit's settings, or the export of a module.

    Attributes:
        causes: The causes that it is meant to be rid of, as proposed so far.
        reasons: Why it cannot be rid of others, by id.
    """

    causes: list[str]
    reasons: dict[str, str]

    @abstractmethod
    def propose(self, latest: Report, repair: Repairing) -> bool:
        """Take on the repairs that the latest check calls for, and return whether there are any.

        The folder is emptied next, so what is still needed from it must be copied to the scratch folder.
        """

    @abstractmethod
    def save_and_check(self, recheck: Run, folder: FixedDir) -> None:
        """Save the repaired files, convert from those, which shows that they reproduce the result, and check."""

    @abstractmethod
    def describe(self, result: RepairResult) -> None:
        """Add the files, the changes and the price of what was last saved."""


class Repairing:
    """One ``--fix``.

    Args:
        parent: The folder that gets ``fixed/``.
        names: The files that a repair is known to write. `InputError` is raised at once if one is in the way.
    """

    def __init__(self, run: Run, parent: Path, budget: Budget, names: Iterable[str]):
        self.run = run
        self.budget = budget
        self.folder = FixedDir(parent, run.files.inputs)
        self.folder.require_usable(names)
        self.scratch = Path(run.cleanup.enter_context(tempfile.TemporaryDirectory(prefix='mmdeploy_parity_')))
        run.will_repair = True

    def repair(self, conversion: Conversion) -> None:
        """Repair what the run's stages have found, and put the outcome into its report."""
        run, first = self.run, self.run.report
        self.folder.empty()
        if first.verdict == 'pass' and not found_causes(first.stages):
            last = first.stages[-1]
            first.repair = RepairResult(
                verdict='pass',
                reason=TOO_FEW_TO_SPEND if _warnings(first.stages) else 'There is nothing to repair.',
                model_files=last.model_files,
                not_checked=last.not_checked,
            )
            return
        first.repair = RepairResult()  # A run that is stopped from here on leaves no pass.
        run.save()
        latest = first
        while not (self.budget.exhausted or _is_mended(first, latest)) and conversion.propose(latest, self):
            with self.budget.spending():
                latest = self._recheck(conversion)
        first.repair = _outcome(conversion, first, latest)
        if self.budget.exhausted and first.repair.verdict != 'pass':
            run.notice(OUT_OF_BUDGET)

    def _recheck(self, conversion: Conversion) -> Report:
        recheck = Recheck(self.run)
        self.folder.empty()
        self.folder.create()
        try:
            conversion.save_and_check(recheck, self.folder)
        except (ConversionError, InputError, RunnerError) as error:  # The original's verdict stands either way.
            recheck.report.error = recheck.explain_error(error)
        return recheck.report


def mention_earlier_repair(run: Run, parent: Path) -> None:
    """Say that ``fixed/`` is not from this run. Only ``--fix`` replaces it: the user may be shipping it."""
    folder = FixedDir(parent, run.files.inputs)
    files = [folder.path / name for name in folder.own_files()]
    if files and not any(file in run.files.inputs for file in files):
        run.notice(f'{folder.path} holds the repair of an earlier run, which this run has neither checked nor changed.')


def found_causes(stages: Sequence[StageResult], *statuses: str) -> list[str]:
    """Return the causes to repair: those of a gap that are proven or have one of ``statuses``, and the warnings."""
    found = []
    for stage in stages:
        # An inconclusive stage's suspected causes are its warnings, which follow.
        wanted = {'proven', *statuses} - ({'suspected'} if stage.verdict != 'fail' else set())
        found += [finding.id for finding in stage.causes if stage.has_gap and finding.status in wanted]
    for stage in stages:
        can_spend = stage.summary.samples >= _SAMPLES_TO_SPEND
        found += [cause for cause in _warnings([stage]) if can_spend or not find_cause(cause).spends_samples]
    return list(dict.fromkeys(found))


def _warnings(stages: Sequence[StageResult]) -> list[str]:
    findings = (finding for stage in stages if stage.verdict != 'fail' for finding in stage.causes)
    suspected = (finding.id for finding in findings if finding.status == 'suspected')
    return [cause for cause in suspected if find_cause(cause).family in _WARNED_FAMILIES]


def _is_mended(first: Report, latest: Report) -> bool:
    """Whether a model that failed now passes. No test samples are spent on a mere warning then: they are its proof."""
    is_idle = all(find_cause(cause).spends_samples for cause in _warnings(latest.stages))
    return first.verdict == 'fail' and latest.verdict == 'pass' and is_idle


def _outcome(conversion: Conversion, first: Report, latest: Report) -> RepairResult:
    """Sum up the repair. ``latest`` is the last recheck, or ``first`` itself if nothing was converted again."""
    result = RepairResult(verdict=latest.verdict, reason=_why_untried(first))
    if not _is_mended(first, latest):
        result.remaining = list(dict.fromkeys(found_causes(latest.stages, 'suspected') + _warnings(latest.stages)))
    if latest.stages:
        result.not_checked = latest.stages[-1].not_checked
    tried = []
    if latest is not first:
        tried = conversion.causes
        _sort_causes(result, tried, first, latest)
        _add_recheck(result, conversion, first, latest)
    for cause in result.remaining:
        result.reasons[cause] = conversion.reasons.get(cause, UNCONFIRMED if cause in tried else 'It was not repaired.')
    losses = [stage.loss for stage in latest.stages if stage.has_gap and stage.loss is not None]
    result.loss = max(losses, default=None)
    result.unacceptable = [cause for cause in result.remaining if not _can_accept(cause, first, latest)]
    return result


def _sort_causes(result: RepairResult, tried: Sequence[str], first: Report, latest: Report) -> None:
    """Count a cause whose repair was tried as applied only if the recheck confirms it, and otherwise as remaining."""
    unconfirmed = [cause for cause in tried if not _confirms(first, latest, cause)]
    result.remaining = list(dict.fromkeys([*unconfirmed, *result.remaining]))
    still_there = {*result.remaining, *_warnings(latest.stages)}
    result.applied = [cause for cause in tried if cause not in still_there]
    result.effects = _effects(first, latest, result.applied)


def _add_recheck(result: RepairResult, conversion: Conversion, first: Report, latest: Report) -> None:
    """Add the repaired model's stages, its files and the reason for its verdict."""
    failed = [stage for stage in latest.stages if stage.verdict != 'pass']
    result.stages = latest.stages
    result.reason = latest.error or (failed or latest.stages)[-1].reason
    result.model_files = list(dict.fromkeys(file for stage in latest.stages[::-1] for file in stage.model_files))
    conversion.describe(result)
    result.changes_model = bool(result.changes or result.builds) or not _all_in_program(first, conversion.causes)
    if result.verdict == 'pass' and _has_gap_beyond(first, latest):
        result.verdict = 'inconclusive'
        result.reason = 'The repaired model passes in the simulator, but this board departs from the simulator.'


def _why_untried(first: Report) -> str:
    if first.verdict == 'inconclusive' and not first.crashed:
        return UNDECIDED
    if found_causes(first.stages):
        return NOTHING_TRIED
    return NO_CURE if first.crashed else NOTHING_PROVEN


def _can_accept(cause: str, first: Report, latest: Report) -> bool:
    """Whether the cause is proven in stages that have no other gap, and the reference can take it on."""
    for report in (latest, first):
        found = [(stage, one) for stage in report.stages for one in stage.causes if one.id == cause]
        if found:
            return all(one.can_accept and one.status != 'suspected' and not stage.unexplained for stage, one in found)
    return False


def _own_stages(first: Report, latest: Report, cause: str) -> tuple[StageResult, StageResult] | None:
    """Return the first stage that had a cause, and the same stage of the recheck."""
    having = [stage for stage in first.stages if any(finding.id == cause for finding in stage.causes)]
    for before in having:
        for after in latest.stages:
            if (after.type, after.after, after.runtime) == (before.type, before.after, before.runtime):
                return before, after
    return None


def _confirms(first: Report, latest: Report, cause: str) -> bool:
    """Whether a recheck that does not name a cause shows that it is gone. One that surfaced later has no own stage."""
    if pair := _own_stages(first, latest, cause):
        return _is_rid_of(pair[1], cause)
    return not latest.crashed and all(_is_rid_of(stage, cause) for stage in latest.stages)


def _is_rid_of(stage: StageResult, cause: str) -> bool:
    if stage.verdict != 'inconclusive':
        return not stage.unexplained
    if stage.error or not stage.summary.samples:
        return False
    # A fault of the feed or of the calibration data would show whatever the verdict.
    return find_cause(cause).family in _WARNED_FAMILIES or not (stage.leans_to_fail or stage.limits)


def _effects(first: Report, latest: Report, applied: Sequence[str]) -> dict[str, str]:
    effects = {}
    for cause in applied:
        if pair := _own_stages(first, latest, cause):
            before, after = (describe_gap(stage.shipped_summary) for stage in pair)
            effects[cause] = f'{subject(pair[1])} went from "{before}" to "{after}".'
    return effects


def _all_in_program(first: Report, causes: Sequence[str]) -> bool:
    in_program = {finding.id for stage in first.stages for finding in stage.causes if finding.in_program}
    return bool(causes) and in_program.issuperset(causes)


def _has_gap_beyond(first: Report, latest: Report) -> bool:
    """Whether a stage that the recheck cannot repeat, such as a board's, had a gap of its own."""
    repeated = {stage.runtime for stage in latest.stages}
    beyond = [stage for stage in first.stages if stage.runtime not in repeated and not stage.model_files]
    return any(stage.ladder and stage.ladder[-1].differs for stage in beyond)
