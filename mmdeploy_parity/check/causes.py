"""Split a gap at the model that the converted one was made from, and have each step's owner explain its part."""

from __future__ import annotations

import math
import shutil
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from mmdeploy_parity.check.checker import Checker
from mmdeploy_parity.check.interfaces import Evidence, ModelResults
from mmdeploy_parity.errors import PlaceholderError
from mmdeploy_parity.explain.causes.base import Cause
from mmdeploy_parity.explain.causes.catalogue import all_causes, find_cause
from mmdeploy_parity.explain.explanation import Explanation, Search, joined
from mmdeploy_parity.explain.progress import OutOfTime, Progress
from mmdeploy_parity.results.explanation import LadderStep
from mmdeploy_parity.settings import DEFAULT_EXPLAIN_SECONDS, ParitySettings


def awaited_causes(settings: ParitySettings) -> list[str]:
    """Return the accepted causes that only an experiment finds. They cannot be set aside without running it."""
    return [cause_id for cause_id in settings.accept if find_cause(cause_id).family != 'imitated']


def with_remedies(explanation: Explanation, why_no_repair: Callable[[Cause], str | None]) -> Explanation:
    """Return a copy in which each proven or accepted finding says whether ``--fix`` repairs it, or what to do."""
    findings = [finding.model_copy() for finding in explanation.findings]
    catalogue = {cause.id: cause for cause in all_causes()} if findings else {}
    for finding in (one for one in findings if one.status != 'suspected' and one.can_fix):
        reason = why_no_repair(catalogue[finding.id]) if finding.id in catalogue else finding.advice
        if reason is not None:
            finding.can_fix = False
            finding.advice = reason if '--fix' in finding.advice else finding.advice
    return replace(explanation, findings=findings)


def _as_far_as_possible(explain: Callable[[Search], None], search: Search) -> None:
    try:
        explain(search)
    except PlaceholderError as error:  # That is a known limit, and no crash.
        search.explanation.notes.append(str(error))


class CauseSearch:
    """The search for one stage's causes.

    Args:
        save: Called whenever `explanation` has grown.

    Attributes:
        finished: Whether it has ended, and not for lack of time.
    """

    def __init__(self, checker: Checker, evidence: Evidence, save: Callable[[], None]):
        self._checker = checker
        self._evidence = evidence
        self._save = save
        self._before = Explanation()
        self._own = Explanation(unexplained=False)
        self._in_time = True
        self.finished = False

    @property
    def explanation(self) -> Explanation:
        task, model = self._evidence.task, self._evidence.converted.model
        before = with_remedies(self._before, task.why_no_repair)
        return joined([before, with_remedies(self._own, lambda cause: model.why_no_repair(cause, task))])

    def run(self) -> None:
        evidence, source = self._evidence, self._evidence.source
        if source is None:
            self._search(self._before, lambda search: evidence.task.explain(evidence, search))
        else:
            self._split_at(source)
        self.finished = self._in_time
        self._checker.explanations[evidence.converted.model.made_by] = self.explanation

    def seek_hidden_faults(self) -> None:
        evidence, source = self._evidence, self._evidence.source
        self._before.unexplained = False
        if source:
            self._search(self._own, partial(evidence.converted.model.seek_hidden_faults, evidence, source))

    def _split_at(self, source: ModelResults) -> None:
        """Explain the gap in two parts: what the source model had already, and what the last step adds."""
        evidence, model = self._evidence, self._evidence.converted.model
        own_gap = evidence.judge(source.predictions, evidence.converted.predictions)
        departs = own_gap.fails or own_gap.leans_to_fail
        starts_before = self._starts_before(source, departs=departs)
        explains_own = departs or not starts_before
        self._before.unexplained, self._own.unexplained = starts_before, explains_own
        if source.model.is_onnx_export and evidence.task.has_ladder:
            self._own.ladder = [LadderStep(step=model.runtime, differs=departs, gap=own_gap.summary)]
        elif source.model.is_onnx_export and not explains_own:
            self._own.notes = [f'{model.runtime} agrees with the ONNX model, so the gap starts before this step.']
        # Only a program's own explanation shows which of the wrapper's causes it shares.
        if explains_own and model.processes_images:
            self._search(self._own, partial(model.explain, evidence, source))
        if starts_before:
            self._explain_source(source)
            if departs:  # The source's outputs, put right, can stand only for a model that agrees with them.
                self._before = model.inherited(replace(self._before, accepted_converted=None))
        if explains_own and not model.processes_images:
            self._search(self._own, partial(model.explain, evidence, source))

    def _starts_before(self, source: ModelResults, *, departs: bool) -> bool:
        """Whether the source model has a gap too. It must have one if the last step adds none."""
        evidence = self._evidence
        if source.predictions is evidence.reference:
            return False
        return not departs or evidence.judge(evidence.reference, source.predictions).fails

    def _explain_source(self, source: ModelResults) -> None:
        earlier = self._earlier_explanation(source)
        if earlier:
            self._before = replace(earlier, layers=[], notes=[], attachments=[])
            return
        if not source.model.is_onnx_export:
            return
        evidence = self._evidence
        exact = evidence.task.comparator(source.model, None, evidence.comparator.criteria.score_threshold)
        export = replace(evidence, comparator=exact, converted=source, source=None)
        if export.judge(export.reference, source.predictions).fails:
            self._search(self._before, lambda search: export.task.explain(export, search))

    def _earlier_explanation(self, source: ModelResults) -> Explanation | None:
        """Return what the stage after the source's own step has found, in this process or an earlier one."""
        checker, step = self._checker, source.model.made_by
        if step in checker.explanations:
            return checker.explanations[step]
        if awaited_causes(checker.settings):  # The report does not hold the outputs with those causes set aside.
            return None
        for stage in checker.run.report.stages:
            is_its_stage = (stage.after, stage.runtime) == (step, source.model.runtime)
            if is_its_stage and stage.summary.kind == self._evidence.comparator.kind and stage.verdict == 'fail':
                findings = [finding for finding in stage.causes if finding.status != 'accepted']
                if findings or stage.ladder or stage.layers:
                    return Explanation(findings, list(stage.ladder), unexplained=stage.unexplained)
        return None

    def _search(self, explanation: Explanation, explain: Callable[[Search], None]) -> None:
        """Run one explainer. Nothing that goes wrong in it loses the verdict, or what it has found so far."""
        run, seconds, start = self._checker.run, self._seconds(), time.monotonic()
        progress = Progress(run.terminal, seconds - run.seconds_searched)
        with tempfile.TemporaryDirectory(prefix='mmdeploy_parity_') as scratch:
            search = Search(Path(scratch), explanation, progress, self._checker.settings.accept, self._save, self._keep)
            try:
                with run.guarding('The search for causes', explanation.notes):
                    _as_far_as_possible(explain, search)
            except OutOfTime:
                self._in_time = False
                explanation.notes.append(
                    f'The search for causes had {seconds:g} s, and no time for: {"; ".join(progress.ahead)}. '
                    'Raise --explain-seconds.'
                )
        run.seconds_searched += time.monotonic() - start

    def _seconds(self) -> float:
        settings = self._checker.settings
        if settings.explain_seconds is not None:
            return settings.explain_seconds
        # A default must not cut short a search that the exit code depends on.
        return math.inf if self._checker.run.will_repair or awaited_causes(settings) else DEFAULT_EXPLAIN_SECONDS

    def _keep(self, file: Path) -> str:
        run = self._checker.run
        name = f'run/rknn/{run.prefix}{file.name}'
        with run.files.writing(name) as partial:
            shutil.copyfile(file, partial)
        return name
