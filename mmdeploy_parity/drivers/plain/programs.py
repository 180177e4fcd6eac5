"""The stages for ``--app`` and ``--results``, around a detector that has no configs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

from mmdeploy_parity.check.checker import Checker
from mmdeploy_parity.check.conclude import without_outputs
from mmdeploy_parity.check.interfaces import ConvertedModel, Evidence
from mmdeploy_parity.check.run import Run
from mmdeploy_parity.detections import Detections
from mmdeploy_parity.drivers.handout import hand_out
from mmdeploy_parity.drivers.plain.model import PlainModel
from mmdeploy_parity.drivers.simulate import STAGE_TYPE, LaterStage, judge_model
from mmdeploy_parity.errors import InputError
from mmdeploy_parity.explain.progress import Progress
from mmdeploy_parity.programs import application, results
from mmdeploy_parity.programs.choices import describe_choices, ways_back, with_own_choices
from mmdeploy_parity.programs.explain.case import ProgramCase
from mmdeploy_parity.programs.from_description import decoder_program
from mmdeploy_parity.programs.process import Entry, ProgramProcess, ProgramStoppedError
from mmdeploy_parity.programs.program import CorrectPrograms, Program
from mmdeploy_parity.runtimes.rknn.stand_in.application import RknnStandIn
from mmdeploy_parity.settings import ParitySettings
from mmdeploy_parity.tasks.tensors import TensorSample

_SAMPLES_FOR_A_DECODER = 16
_MOST_CLASSES = 10_000
_NEEDS_PICTURES = '--app and --results serve a detector on images. Give --task detection, and images as the samples.'


class ProgramStages:
    """Refuses bad input when it is made, and so before the build.

    Args:
        may_change_nms: Whether the user has left the IoU of NMS open.
    """

    def __init__(self, run: Run, settings: ParitySettings, plain: PlainModel, *, may_change_nms: bool):
        self._run, self._settings, self._plain, self._may_change_nms = run, settings, plain, may_change_nms
        self.stages: list[LaterStage] = []
        if (settings.app or settings.results) and not (plain.meaning.task == 'detection' and plain.meaning.feed):
            raise InputError(_NEEDS_PICTURES)
        if settings.app:
            entry = Entry.parse(settings.app)
            run.depend_on('application', entry.file)
            self.stages.append(partial(self._check_application, entry))
        if settings.results:
            samples, inputs = run.usable(plain.files.samples), plain.inputs
            classes = run.report.class_names or _class_count(plain.meaning.program)
            file = results.ResultsFile(run, settings.results, samples, inputs.annotations, inputs.sources, classes)  # type: ignore[arg-type]
            self.stages.append(partial(self._check_results, file))

    def hand_out_for(self, model: ConvertedModel, checker: Checker) -> None:
        """Give the last stage the contract and ``infer.py`` of an ONNX model that has no stage of its own."""
        comparator = checker.task.comparator(model, None)
        known = checker.measure_source(model, comparator)
        if known:
            evidence = Evidence(checker.task, comparator, checker.samples, known.predictions, known)
            hand_out(self._run, None, self._run.report.stages[-1], evidence)
            self._run.save()

    def _check_application(self, entry: Entry, checker: Checker, shipped: ConvertedModel) -> None:
        stand_in = RknnStandIn(self._run, self._settings.rknn_python, shipped)
        with ProgramProcess(entry, str(entry), self._settings.app_seconds, stand_in=stand_in) as process:
            program = application.Application(process)
            try:
                found = program.detections(self._run.terminal.track(checker.samples, 'Running your program'))
            except ProgramStoppedError as error:
                blank = ConvertedModel(application.RUNTIME, shipped.precision, []).blank_result(
                    STAGE_TYPE, 'to_backend'
                )
                self._run.finish(without_outputs(blank, self._run.explain_error(error), crashed=True))
                return
            fitted, programs, notes = self._fit(checker, found)
            model = application.ApplicationModel(program, checker.samples[0], shipped, programs)
            judge_model(fitted.branch(model.runtime, fitted.samples), model, 'to_backend', notes=notes)

    def _check_results(self, file: results.ResultsFile, checker: Checker, shipped: ConvertedModel) -> None:
        usual = self._settings.score_threshold
        fitted, programs, notes = self._fit(checker, file.results.detections, file.score_threshold(usual))
        covered = [sample for sample in fitted.samples if sample.name not in file.absent]
        reference = fitted.task.reference()
        absent = {sample.name: reference.run(sample) for sample in fitted.samples if sample.name in file.absent}
        model = results.ResultsModel(file, absent, usual, shipped, programs)
        branch = fitted.branch(model.runtime, covered)
        judge_model(branch, model, 'to_backend', notes=notes, score_threshold=file.score_threshold(usual))

    def _fit(
        self, checker: Checker, found: Mapping[str, Detections], threshold: float | None = None
    ) -> tuple[Checker, Callable[[], CorrectPrograms], list[str]]:
        """Return the checker whose reference has the program's own choices, its correct programs, and notes."""
        usual = self._plain.meaning.program
        if usual is None:  # The user's decoder has made those choices.
            return checker, partial(self._around_own_decoder, checker), []
        chosen = with_own_choices(usual, self._case(checker, found, threshold), may_change_nms=self._may_change_nms)
        programs = partial(CorrectPrograms, chosen, other_readings=[{}, *ways_back(chosen)])
        return checker if chosen == usual else _checker_for(chosen, checker), programs, describe_choices(usual, chosen)

    def _around_own_decoder(self, checker: Checker) -> CorrectPrograms:
        meaning, samples = self._plain.meaning, checker.samples[:_SAMPLES_FOR_A_DECODER]
        assert meaning.feed
        shape = meaning.feed.place(samples[0].read()).tensor[::-1]
        program = decoder_program(lambda outputs: meaning.own_detections(outputs, shape), meaning.feed)
        decoded = {sample.name: checker.task.predict(sample, self._plain.engine) for sample in samples}
        return CorrectPrograms(with_own_choices(program, self._case(checker, decoded), may_change_nms=False))

    def _case(self, checker: Checker, found: Mapping[str, Detections], threshold: float | None = None) -> ProgramCase:
        comparator = checker.task.comparator(ConvertedModel('', 'fp32', []), None, threshold)
        samples = [sample for sample in checker.samples if sample.name in found]
        return ProgramCase(samples, found, self._plain.engine, comparator, Progress())


def _checker_for(program: Program, checker: Checker) -> Checker:
    task: Any = copy(checker.task)
    task.meaning = copy(task.meaning)
    samples = checker.samples
    if program.feed != task.meaning.feed:
        samples = [replace(sample, inputs=partial(_inputs, program, sample)) for sample in samples]
    task.meaning.program, task.meaning.feed = program, program.feed
    fitted = Checker(task, samples, checker.run, checker.settings)
    fitted.explanations = checker.explanations
    return fitted


def _inputs(program: Program, sample: TensorSample) -> Sequence[Any]:
    return [program.feed.tensor(sample.read())]


def _class_count(program: Program | None) -> int:
    """Without names or a head that counts them, every label that a detector can have is taken for one."""
    return program.head.settings.get('classes', _MOST_CLASSES) if program and program.head else _MOST_CLASSES
