"""What the programs that go from an image to detections by themselves have in common."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from mmdeploy_parity.check.interfaces import ConvertedModel, Evidence, ModelResults
from mmdeploy_parity.errors import UnwritableError
from mmdeploy_parity.explain.causes.catalogue import find_cause
from mmdeploy_parity.explain.explanation import Explanation, Search
from mmdeploy_parity.explain.status import carried_over
from mmdeploy_parity.models.onnx import OnnxEngine
from mmdeploy_parity.programs.explain.application import (
    ApplicationSearch,
    ObservedCall,
    ProgramDiagnosis,
    place_without_imitation,
)
from mmdeploy_parity.programs.explain.case import ProgramCase
from mmdeploy_parity.programs.explain.faults import PREPROCESSING, ProgramFault, with_faults
from mmdeploy_parity.programs.explain.readings import LABEL_FAULTS
from mmdeploy_parity.programs.program import CorrectPrograms, Program, read_otherwise
from mmdeploy_parity.programs.reading import clipped
from mmdeploy_parity.results.explanation import Finding
from mmdeploy_parity.samples.images import ImageSample


class ProgramModel(ConvertedModel):
    """A program around a converted model, which is its source.

    Args:
        programs: Returns the programs that have no fault, or raises `UnwritableError`.

    Attributes:
        failed: The names of the samples for which it gave no result.
    """

    processes_images = True

    def __init__(self, runtime: str, source: ConvertedModel, programs: Callable[[], CorrectPrograms]):
        super().__init__(runtime, source.precision, [], source)
        self._programs = programs
        self.failed: set[str] = set()
        # The steps of mmdeploy's wrapper that it is known to do without.
        self._bypassed = {'host post-processing'}
        self._mends_the_export = False
        self._is_understood = False

    def inherited(self, explanation: Explanation) -> Explanation:
        if self._mends_the_export:
            return Explanation(unexplained=False)
        findings = [
            one for one in explanation.findings if getattr(find_cause(one.id), 'step', '') not in self._bypassed
        ]
        if not self._is_understood:  # What is unexplained in the program may as well undo them.
            findings = [carried_over(one, 'what is unexplained in the program') for one in findings]
        ladder = [step for step in explanation.ladder if step.step not in self._bypassed]
        return replace(explanation, findings=findings, ladder=ladder)

    def open_case(self, evidence: Evidence, source: ModelResults, search: Search) -> ProgramCase | None:
        """Return the means to imitate it, unless there is no ONNX model to do that with."""
        engine = source.runner.engine
        if not isinstance(engine, OnnxEngine) and self.onnx_file:
            engine = OnnxEngine(self.onnx_file, evidence.task.output_names)
        samples = [sample for sample in evidence.samples if sample.name not in self.failed]
        if engine is None or not samples:
            return None
        target, is_users = evidence.converted.predictions, isinstance(self, UsersProgram)
        accept = () if self.failed else search.accept
        return ProgramCase(samples, target, engine, evidence.comparator, search.progress, {}, accept, is_users)

    def correct_programs(self, case: ProgramCase, evidence: Evidence) -> CorrectPrograms:
        """Return the NumPy programs, once they are seen to give the task's own results. Raises `UnwritableError`."""
        programs = self._programs()
        for sample in case.samples[:2]:
            ours, theirs = case.run(programs.deployed, sample), evidence.task.predict(sample, case.engine)
            if case.differences(*(clipped(found, case.image(sample)) for found in (ours, theirs))):
                raise UnwritableError('one of the steps around this model')
        return programs

    def apply_accepted(
        self, case: ProgramCase, diagnosis: ProgramDiagnosis, evidence: Evidence, source: ModelResults, search: Search
    ) -> None:
        """Remove the accepted faults from the imitated program, and judge its results instead."""
        explanation = search.explanation
        if self.failed:
            explanation.unexplained = True
            return
        self._is_understood = True
        if evidence.judge(evidence.reference, source.predictions).fails:
            mended = case.predictions(diagnosis.right, case.samples)
            self._mends_the_export = not evidence.judge(evidence.reference, mended).fails
        accepted = [finding for finding in explanation.findings if finding.status == 'accepted']
        remaining = [fault for fault in diagnosis.faults if fault.id not in {finding.id for finding in accepted}]
        right = diagnosis.right
        if evidence.task.imitated() and (clip := self._programs().accepted_clip):
            right = read_otherwise(right, clip)
        if accepted or right != diagnosis.right:
            explanation.accepted_converted = case.predictions(with_faults(right, remaining), case.samples)


class UsersProgram(ProgramModel):
    """A program of the user's, whose faults are sought among the usual ones."""

    labelings: Sequence[ProgramFault] = LABEL_FAULTS

    def watcher(self, case: ProgramCase) -> Callable[[ImageSample], ObservedCall | None]:
        return lambda sample: None

    def locate(self, finding: Finding) -> None:
        """Say more exactly where in the program a cause lies, if that is known."""

    def explain(self, evidence: Evidence, source: ModelResults, search: Search) -> None:
        explanation, case = search.explanation, self.open_case(evidence, source, search)
        if case is None or (self.failed and not any(_differs(case, source, sample) for sample in case.samples)):
            return
        search.progress.plan("your program's faults")
        watch = self.watcher(case)
        try:
            programs = self.correct_programs(case, evidence)
        except UnwritableError as error:
            explanation.notes.append(
                f'Your program was not searched for faults: there is no NumPy code here for {error}.'
            )
            task = evidence.task
            steps = place_without_imitation(case, source.predictions, watch, task.feed, task.decode)
            explanation.ladder = steps or explanation.ladder
            return
        rights = _feasible(programs, case)
        diagnosis = ApplicationSearch(case, rights, watch, self.labelings, explanation).run(source.predictions)
        for finding in explanation.findings:
            self.locate(finding)
        if diagnosis is None:
            return
        if diagnosis.right.feed != programs.deployed.feed:
            self._bypassed.add(PREPROCESSING)
        self.apply_accepted(case, diagnosis, evidence, source, search)


def _feasible(programs: CorrectPrograms, case: ProgramCase) -> list[Program]:
    """Return the correct programs whose input the model takes."""
    rights = [programs.deployed]
    if programs.other_feed:
        other = replace(programs.deployed, feed=programs.other_feed)
        if all(case.run(other, sample).finite for sample in case.samples[:2]):
            rights.append(other)
    return programs.with_each_reading(rights)


def _differs(case: ProgramCase, source: ModelResults, sample: ImageSample) -> bool:
    return bool(case.differences(source.predictions[sample.name], case.target[sample.name]))
