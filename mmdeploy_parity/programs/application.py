"""The user's own function, from an image's path to detections."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from mmdeploy_parity.check.interfaces import ConvertedModel, Evidence, ModelResults, Runner, Task
from mmdeploy_parity.detections import Detections
from mmdeploy_parity.errors import RunnerError
from mmdeploy_parity.explain.explanation import Search
from mmdeploy_parity.files import file_digest
from mmdeploy_parity.programs.explain.application import ObservedCall
from mmdeploy_parity.programs.explain.case import ProgramCase
from mmdeploy_parity.programs.explain.faults import PREPROCESSING
from mmdeploy_parity.programs.model import UsersProgram
from mmdeploy_parity.programs.process import Entry, ProgramAnswer, ProgramProcess, SessionCall
from mmdeploy_parity.programs.program import CorrectPrograms
from mmdeploy_parity.results.explanation import Finding
from mmdeploy_parity.samples.images import ImageSample

RUNTIME = 'application'


class Application:
    """The function in its process. It is called once for each image, since a first call can differ from later ones."""

    def __init__(self, process: ProgramProcess):
        self.process = process
        self._outcomes: dict[str, ProgramAnswer | RunnerError] = {}

    def answer(self, sample: ImageSample) -> ProgramAnswer:
        outcome = self._outcome(sample)
        if isinstance(outcome, RunnerError):
            raise outcome
        return outcome

    def first_call(self, sample: ImageSample) -> SessionCall | None:
        """Return its first call of a model on an image, if one was seen."""
        outcome = self._outcome(sample)
        return None if isinstance(outcome, RunnerError) else next(iter(outcome.calls), None)

    def detections(self, samples: Iterable[ImageSample]) -> dict[str, Detections]:
        """Return its results by name, for the samples on which it gives any."""
        outcomes = {sample.name: self._outcome(sample) for sample in samples}
        return {name: one.detections for name, one in outcomes.items() if isinstance(one, ProgramAnswer)}

    def _outcome(self, sample: ImageSample) -> ProgramAnswer | RunnerError:
        if sample.name not in self._outcomes:
            try:
                self._outcomes[sample.name] = self.process.call(sample.path)
            except RunnerError as error:
                self._outcomes[sample.name] = error
        return self._outcomes[sample.name]


class ApplicationModel(UsersProgram):
    """Its first call shows which model it loads, and so which precision it is held to.

    Args:
        shipped: The last model of the conversion.
    """

    def __init__(
        self,
        application: Application,
        first: ImageSample,
        shipped: ConvertedModel,
        programs: Callable[[], CorrectPrograms],
    ):
        self._application = application
        self._process = application.process
        self._call = application.first_call(first)
        self._loaded = model_with_file(shipped, self._call.model) if self._call and self._call.model else None
        super().__init__(RUNTIME, self._loaded or shipped, programs)
        if self._call and self._call.precision:
            self.precision = self._call.precision

    def open(self, task: Task) -> Runner:
        def run(sample: ImageSample) -> Detections:
            try:
                return self._application.answer(sample).detections
            except RunnerError:
                self.failed.add(sample.name)
                raise

        return Runner(run)

    def not_checked(self) -> list[str]:
        return not_checked(self._process.entry, self._call and self._call.model, is_known=self._loaded is not None)

    def explain(self, evidence: Evidence, source: ModelResults, search: Search) -> None:
        super().explain(evidence, source, search)
        if search.explanation.unexplained and self._varies(evidence):
            search.explanation.notes.append('Your program gives other results when it is called again on an image.')

    def watcher(self, case: ProgramCase) -> Callable[[ImageSample], ObservedCall | None]:
        names = getattr(case.engine, 'output_names', [])

        def watch(sample: ImageSample) -> ObservedCall | None:
            calls = self._process.call(sample.path, tensors=True).calls
            if len(calls) != 1 or len(calls[0].inputs) != 1:
                return None
            (tensor,), outputs = calls[0].inputs.values(), calls[0].outputs
            wanted = [name for name in names if name != 'masks' or name in outputs]
            if tensor.ndim != 4 or tensor.shape[:2] != (1, 3) or not wanted or not outputs.keys() >= set(wanted):
                return None
            arrays = [outputs[name] for name in wanted]
            return ObservedCall(tensor.astype(np.float32), [_widened(array) for array in arrays])

        return watch

    def locate(self, finding: Finding) -> None:
        if self._call and self._call.line:
            side = 'before' if finding.where == PREPROCESSING else 'after'
            name = self._process.entry.file.name
            finding.evidence += (
                f' Look at what happens {side} the call of the model, in line {self._call.line} of {name}.'
            )

    def _varies(self, evidence: Evidence) -> bool:
        samples = [sample for sample in evidence.samples if sample.name not in self.failed][:4]
        again = {sample.name: self._process.call(sample.path).detections for sample in samples}
        return evidence.comparator.judge(list(again), evidence.converted.predictions, again).fails


def not_checked(entry: Entry, file: Path | None, *, is_known: bool) -> list[str]:
    """``file`` is the model that the program was seen to load, and ``is_known`` whether it is one of this run's."""
    sentences = [f'What your program does outside {entry}, and on any other machine.']
    if file and not is_known:
        sentences.append(f'Your program with the model of this run: it loads another file, {file}.')
    elif not is_known:
        sentences.append('That your program runs the model of this run: it was not seen to load the file.')
    return sentences


def _widened(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float32) if array.dtype == np.float16 else array


def model_with_file(model: ConvertedModel | None, file: Path) -> ConvertedModel | None:
    digest = file_digest(file) if file.is_file() else None
    while model and not any(own.is_file() and file_digest(own) == digest for own in model.files):
        model = model.source
    return model
