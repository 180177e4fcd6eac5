"""What the programs that go from an image to detections by themselves have in common."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from mmdeploy_parity.check.interfaces import ConvertedModel, Evidence, ModelResults
from mmdeploy_parity.errors import UnwritableError
from mmdeploy_parity.explain.causes.catalogue import find_cause
from mmdeploy_parity.explain.explanation import Explanation, Search
from mmdeploy_parity.explain.status import carried_over
from mmdeploy_parity.models.deployment import Deployment
from mmdeploy_parity.models.onnx import OnnxEngine
from mmdeploy_parity.models.preprocessing import reference_steps
from mmdeploy_parity.programs.explain.application import (
    ApplicationSearch,
    ObservedCall,
    ProgramDiagnosis,
    place_without_imitation,
)
from mmdeploy_parity.programs.explain.case import ProgramCase
from mmdeploy_parity.programs.explain.faults import PREPROCESSING, ProgramFault, with_faults
from mmdeploy_parity.programs.explain.readings import LABEL_FAULTS
from mmdeploy_parity.programs.from_configs.detector import last_clip, read_program
from mmdeploy_parity.programs.from_configs.pipeline import read_feed
from mmdeploy_parity.programs.program import Program
from mmdeploy_parity.programs.reading import clipped
from mmdeploy_parity.results.explanation import Finding
from mmdeploy_parity.samples.images import ImageSample


class ProgramModel(ConvertedModel):
    """A program around a converted model, which is its source.

    Attributes:
        failed: The names of the samples for which it gave no result.
    """

    processes_images = True

    def __init__(self, runtime: str, source: ConvertedModel, deployment: Deployment, module: Any):
        super().__init__(runtime, source.precision, [], source)
        self.deployment = deployment
        self.module = module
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

    def right_program(self, case: ProgramCase, evidence: Evidence) -> Program:
        """Return the NumPy program, once it is seen to do what mmdeploy's wrapper does. Raises `UnwritableError`."""
        program = read_program(self.deployment, self.module)
        for sample in case.samples[:2]:
            ours, theirs = case.run(program, sample), evidence.task.predict(sample, case.engine)
            if case.differences(*(clipped(found, case.image(sample)) for found in (ours, theirs))):
                raise UnwritableError('whatever else this pipeline does')
        return program

    def with_clipping(self, rights: Sequence[Program]) -> list[Program]:
        """Add the programs that clip as PyTorch does. Where that makes no difference, the export's clip is no cause."""
        clips = [last_clip(self.deployment, self.module, accepted) for accepted in ((), ['boxes_not_clipped'])]
        clipping = [_with_clip(right, clip) for clip in clips if clip for right in rights]
        programs = {(one.feed, one.reading): one for one in (*clipping, *rights)}
        return list(programs.values())

    def settle(
        self, case: ProgramCase, diagnosis: ProgramDiagnosis, evidence: Evidence, source: ModelResults, search: Search
    ) -> None:
        """Let the verdict rest on the imitation without the accepted faults, which is known to be exact with them."""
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
        clip = last_clip(self.deployment, self.module, search.accept)
        if evidence.task.imitated() and clip != last_clip(self.deployment, self.module):
            right = _with_clip(right, clip)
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
            deployed = self.right_program(case, evidence)
        except UnwritableError as error:
            explanation.notes.append(
                f"Your program's faults cannot be imitated, since NumPy code is lacking for {error}."
            )
            task = evidence.task
            steps = place_without_imitation(case, source.predictions, watch, task.feed, task.decode)
            explanation.ladder = steps or explanation.ladder
            return
        rights = self._rights(deployed, case)
        diagnosis = ApplicationSearch(case, rights, watch, self.labelings, explanation).run(source.predictions)
        for finding in explanation.findings:
            self.locate(finding)
        if diagnosis is None:
            return
        if diagnosis.right.feed != deployed.feed:
            self._bypassed.add(PREPROCESSING)
        self.settle(case, diagnosis, evidence, source, search)

    def _rights(self, deployed: Program, case: ProgramCase) -> list[Program]:
        """Where mmdeploy departs from PyTorch, a program that sides with PyTorch has made no fault."""
        rights = [deployed]
        with suppress(UnwritableError):
            own = replace(deployed, feed=read_feed(reference_steps(self.deployment), self.deployment))
            if own.feed != deployed.feed and all(case.run(own, sample).finite for sample in case.samples[:2]):
                rights.append(own)
        return self.with_clipping(rights)


def _with_clip(program: Program, clip: str | None) -> Program:
    if clip == 'canvas' and program.feed.colour is None:
        clip = 'image'
    return replace(program, reading=replace(program.reading, clip=clip))


def _differs(case: ProgramCase, source: ModelResults, sample: ImageSample) -> bool:
    return bool(case.differences(source.predictions[sample.name], case.target[sample.name]))
