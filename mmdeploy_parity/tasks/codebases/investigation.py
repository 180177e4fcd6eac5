"""Explain the gap between a codebase's own inference and a deployed model."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from mmdeploy_parity.check.interfaces import Evidence
from mmdeploy_parity.explain.causes.codebase import ExportedModel
from mmdeploy_parity.explain.causes.imitated import LadderStepName, Suspect
from mmdeploy_parity.explain.explanation import Search
from mmdeploy_parity.explain.imitating import Hypothesis, ListedTrials, hypotheses, with_faults
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.models.reference import ReferenceModel
from mmdeploy_parity.models.wrapped import WrappedModel
from mmdeploy_parity.report.text import plural
from mmdeploy_parity.results.explanation import LadderStep
from mmdeploy_parity.samples.images import ImageSample
from mmdeploy_parity.tasks.codebases.exported_file import ExportedFile
from mmdeploy_parity.tasks.deployed import Subject

Predictions = Mapping[str, Arrays]

_KNOWN, _FILE, _STEP = 'the known causes', 'faults of the exported file', 'the step that brings the gap'


@dataclass(frozen=True)
class Case:
    """Both models, ready to run, and what may lie between them.

    Attributes:
        suspects: In the order in which their imitations are applied. Those of ``faults`` come after them.
    """

    subject: Subject
    export: ExportedModel
    reference: ReferenceModel
    wrapped: WrappedModel
    suspects: Sequence[Suspect]
    faults: Sequence[Suspect]


class CodebaseInvestigation:
    """Tries the known causes first. Only for what they leave does it look inside the file and the rewriters."""

    def __init__(self, case: Case, evidence: Evidence[Arrays], search: Search | None = None):
        self._case, self._evidence = case, evidence
        self._search = search or Search(case.subject.run.folder.path)
        self._everything = [*case.suspects, *case.faults]
        self._accept = case.subject.settings.accept
        self._converted = evidence.converted.predictions
        self._samples = [sample for sample in evidence.samples if self._converted[sample.name]]
        tolerance = evidence.comparator.criteria.tolerance
        self._is_exact = tolerance.max_loss is None and tolerance.min_share == 1

    def settle(self) -> tuple[Predictions, list[str]]:
        """Return other predictions of the reference that are as right as its own and agree better, and notes."""
        accepted = [suspect for suspect in self._case.suspects if suspect.cause.id in self._accept]
        may_tie = self._case.export.codebase.picks_peaks and self._is_fp32_engine
        if not (self._is_exact and self._samples and (accepted or may_tie)):
            return {}, []
        if not self._evidence.judge(self._evidence.reference, self._converted).fails:
            return {}, []
        # A model can be free of an accepted cause, and the file can show another form of one than was assumed.
        if accepted:
            trials = self._trials(self._converted, kept=Hypothesis(accepted))
            found = trials.find(hypotheses(accepted))
            if found is not None:
                absent = {one.cause.id for one in accepted} - {one.cause.id for one in found}
                notes = [f'This model does not have the accepted {cause_id}.' for cause_id in sorted(absent)]
                return trials.predictions(found, self._samples), notes
        return self._settle_peaks() if may_tie else ({}, [])

    def run(self) -> None:
        explanation = self._search.explanation
        differs = bool(self._samples) and self._differs(self._evidence.reference, self._converted, self._samples)
        if differs:
            self._explain_gap()
        refused = [sample for sample in self._evidence.samples if not self._converted[sample.name]]
        if not refused:
            return
        is_rest_explained = not (differs and explanation.unexplained)
        explanation.unexplained = True
        if self._has_file:
            self._search.save()
            findings, covers_all = self._file.explain_refusals(refused, self._search)
            known = {finding.id for finding in explanation.findings}
            explanation.findings += [finding for finding in findings if finding.id not in known]
            explanation.unexplained = not (is_rest_explained and covers_all)

    def _explain_gap(self) -> None:
        case, search, explanation, has_file = self._case, self._search, self._search.explanation, self._has_file
        search.progress.plan(_KNOWN, *([_FILE, _STEP] if has_file else []))
        trials, known = self._trials(self._converted), hypotheses(case.suspects)
        with search.progress.step(f'Trying {plural(len(self._everything), "possible cause")}'):
            # Nearly always the model has every cause that applies, so the file is examined before the other sets.
            needed = trials.find([one for one in known if len(one) == len(known[0])])
            departs = needed is None and has_file and self._file.departs(trials.witnesses)
            if departs:
                trials = self._trials(self._file.expected(self._samples))
            if needed is None:
                needed = trials.find(*with_faults(known, case.faults))
        self._conclude(trials, needed)
        search.save()
        if departs:
            search.progress.plan(_FILE, _STEP)
            self._explain_file()
        if has_file:
            search.progress.plan(_STEP)
            explanation.ladder = self._ladder(trials, needed, departs)

    @property
    def _has_file(self) -> bool:
        return self._is_fp32_engine and self._evidence.converted.model.is_onnx_export

    @property
    def _is_fp32_engine(self) -> bool:
        converted = self._evidence.converted
        return converted.model.rounding == 'fp32' and converted.runner.outputs is not None

    @cached_property
    def _file(self) -> ExportedFile:
        return ExportedFile(self._case.export, self._case.wrapped, self._evidence, self._search.progress)

    def _trials(self, target: Predictions, kept: Hypothesis = frozenset()) -> ListedTrials:
        def run(sample: ImageSample, hypothesis: Hypothesis) -> Arrays:
            return self._case.reference.run(sample, [one.imitation for one in self._everything if one in hypothesis])

        comparator, baseline, progress = self._evidence.comparator, self._evidence.reference, self._search.progress
        return ListedTrials(
            run, comparator, self._samples, baseline, target, progress, is_exact=self._is_exact, kept=kept
        )

    def _differs(self, ours: Predictions, theirs: Predictions, samples: Sequence[ImageSample]) -> bool:
        return self._evidence.comparator.judge_experiment([sample.name for sample in samples], ours, theirs).fails

    def _has_moved(self, sample: ImageSample) -> bool:
        alone = self._evidence.comparator.judge([sample.name], self._evidence.reference, self._converted)
        return alone.fails or bool(getattr(alone.summary, 'tied', 0))

    def _settle_peaks(self) -> tuple[Predictions, list[str]]:
        """Take the converted model's peaks where the raw outputs differ by rounding alone, since those are ties."""
        reference = self._evidence.reference
        settled: dict[str, Arrays] = {}
        differing = list(filter(self._has_moved, self._samples))
        # Once one sample truly differs the verdict is decided, so the first is tried alone.
        for samples in filter(None, (differing[:1], differing[1:])):
            if self._differs(reference, self._file.expected(samples), samples) or not self._file.is_exact(samples):
                return {}, []
            settled.update((sample.name, self._converted[sample.name]) for sample in samples)
        objects = plural(len(settled), self._evidence.comparator.sample_noun)
        return settled, [f'Peaks tie in {objects}. Each tie was decided as in the converted model.'] if settled else []

    def _conclude(self, trials: ListedTrials, needed: Hypothesis | None) -> None:
        explanation = self._search.explanation
        imitated = {finding.id for finding in self._evidence.task.imitated()}
        suspects = [suspect for suspect in self._everything if suspect.cause.id not in imitated]
        if needed is None:
            explanation.findings += trials.partial_findings(suspects, self._rivals_of_a_guess)
            explanation.notes += [f'Some experiments could not run: {min(trials.errors)}'] if trials.errors else []
            return
        explanation.findings += trials.findings(needed, suspects, partial(self._rivals, trials, needed), self._accept)
        explanation.unexplained = any(finding.status == 'suspected' for finding in explanation.findings)
        of_program = {fault.cause.id for fault in self._case.faults}
        for finding in explanation.findings:
            finding.in_program = finding.id in of_program
        if any(finding.status == 'accepted' for finding in explanation.findings):
            accepted = Hypothesis(suspect for suspect in needed if suspect.cause.id in self._accept)
            explanation.accepted_reference = trials.predictions(accepted, self._samples)

    def _rivals_of_a_guess(self, suspect: Suspect) -> list[str]:
        return ['whatever else the program does'] if suspect in self._case.faults else []

    def _rivals(self, trials: ListedTrials, needed: Hypothesis, suspect: Suspect) -> list[str]:
        """Name the other faults of a program that give the same results. Any such rival leaves a fault unproven."""
        if suspect not in self._case.faults:
            return []
        others = [other for other in self._case.faults if other.cause.id != suspect.cause.id and other not in needed]
        rivals = sorted({other.cause.id for other in others if trials.closes(needed - {suspect} | {other})})
        alone = self._evidence.judge(self._converted, self._converted).summary
        return rivals or (['many faults'] if getattr(alone, 'unmeasurable', None) else [])

    def _explain_file(self) -> None:
        if self._file.is_exact(self._samples):
            return
        explanation = self._search.explanation
        own = self._file.explain(self._samples, self._search)
        explanation.findings += own.findings
        explanation.layers = own.layers
        explanation.notes += own.notes
        explanation.unexplained |= own.unexplained
        if not own.unexplained and all(finding.status == 'accepted' for finding in own.findings):
            explanation.accepted_converted = self._file.expected(self._samples)

    def _ladder(self, trials: ListedTrials, needed: Hypothesis | None, departs: bool) -> list[LadderStep]:
        """Measure each step. While a gap is unexplained, every known cause outside the graph is taken to be there."""
        samples, present = trials.witnesses, hypotheses(self._case.suspects)[0] if needed is None else needed

        def up_to(*steps: str) -> Predictions:
            chosen = (
                one for one in present if getattr(one.cause, 'step', None) in steps or one.cause.id in self._accept
            )
            return trials.predictions(Hypothesis(chosen), samples)

        fed, hosted = up_to('preprocessing'), up_to('preprocessing', 'host post-processing')
        is_imitated = needed is not None and not departs
        rewritten = trials.predictions(present, samples) if is_imitated else self._file.expected(samples)
        pairs: dict[LadderStepName, tuple[Predictions, Predictions]] = {
            'preprocessing': (up_to(), fed),
            'rewritten functions': (hosted, rewritten),
            'exporter or runtime': (rewritten, self._converted),
            'host post-processing': (fed, hosted),
        }
        steps = self._file.measure(samples, pairs)
        departing = (layer.module for layer in self._search.explanation.layers if layer.departs)
        steps['exporter or runtime'].places = list(itertools.islice(departing, 3))
        if needed is None and steps['rewritten functions'].differs:
            steps['rewritten functions'].places = self._file.changing_rewriters(samples)
        return list(steps.values())
