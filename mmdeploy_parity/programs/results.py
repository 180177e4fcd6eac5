"""The results that a program in any language, on any device, has written to a file."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from mmdeploy_parity.check.interfaces import ConvertedModel, Evidence, Runner, Task
from mmdeploy_parity.check.run import Run
from mmdeploy_parity.detections import Detections
from mmdeploy_parity.files import require_file
from mmdeploy_parity.programs.explain.faults import ProgramFault
from mmdeploy_parity.programs.explain.readings import LABEL_FAULTS
from mmdeploy_parity.programs.model import UsersProgram
from mmdeploy_parity.programs.program import CorrectPrograms
from mmdeploy_parity.report.text import plural
from mmdeploy_parity.results.report import Limit
from mmdeploy_parity.samples.datasets import Annotations
from mmdeploy_parity.samples.images import ImageSample
from mmdeploy_parity.samples.result_ids import read_tied_results

RUNTIME = 'results'

# A verdict that starts at a file's cut-off must cover this share of the objects.
_LEAST_COVERED = 0.25


class Coverage:
    """Which of a run's samples a results file has. The user is told at once of those that only one side has.

    Args:
        covered: The names of those that it has.
        foreign: Its image ids that are none of the run's.

    Attributes:
        samples: Those for which the file has an entry.
        absent: The names of the others.
    """

    def __init__(
        self, run: Run, file: Path, samples: Sequence[ImageSample], covered: Collection[str], foreign: Sequence[str]
    ):
        self.name = file.name
        self.samples = [sample for sample in samples if sample.name in covered]
        self.absent = [sample.name for sample in samples if sample.name not in covered]
        run.depend_on('results', file)
        if foreign:
            run.notice(f'{self.name} has {plural(len(foreign), "image")} that this run has not, such as {foreign[0]}.')
        if self.absent:
            run.notice(f'{self.name} has no entry for {self._describe_absent()}. The verdict on it leaves them out.')

    def not_checked(self) -> list[str]:
        origin = f'That {self.name} comes from the model of this run: it does not say.'
        if not self.absent:
            return [origin]
        absent = self._describe_absent()
        return [f'{absent}, for which the file has no entry: your program skipped them, or found nothing.', origin]

    def doubt(self, detail: str = '') -> str:
        """Return the reason for which the absent samples keep a stage from a pass."""
        lacking = f'{self.name} has no entry for {plural(len(self.absent), "image")}{detail}'
        return f'{lacking}. If your program skipped them, leave them out of the test images.'

    def _describe_absent(self) -> str:
        listed = ', '.join(self.absent[:3]) + (', ...' if self.absent[3:] else '')
        return f'{len(self.absent)} of {len(self.absent) + len(self.samples)} images ({listed})'


class ResultsFile(Coverage):
    """A file of detections, tied to a run's images and to its model's classes. Raises `InputError` if it cannot be.

    Args:
        sources: Where the images came from. A COCO file among them gives the ids.
        classes: The model's class names, or else their number.
    """

    def __init__(
        self,
        run: Run,
        file: Path,
        samples: Sequence[ImageSample],
        annotations: Annotations | None,
        sources: Sequence[str | Path],
        classes: Sequence[str] | int,
    ):
        self._run = run
        self.results = read_tied_results(require_file(file, 'results file'), samples, annotations, sources, classes)
        super().__init__(run, self.results.file, samples, self.results.detections, self.results.foreign_ids)

    def score_threshold(self, usual: float) -> float:
        """Return the score at which the verdict starts, which is the file's cut-off if that is higher."""
        lowest = self.results.cut_off
        if lowest <= usual or lowest > 1:
            return usual
        self._run.notice(
            f'{self.name} has no score below {lowest:g}. That is taken for its cut-off, and the verdict starts there.'
        )
        return lowest


class ResultsModel(UsersProgram):
    """The program behind a results file.

    Args:
        reference: The reference's detections, as far as earlier stages have made them.
        usual_threshold: The score at which the verdict would start, were it not for the file's cut-off.
    """

    def __init__(
        self,
        file: ResultsFile,
        reference: Mapping[str, Detections],
        usual_threshold: float,
        shipped: ConvertedModel,
        programs: Callable[[], CorrectPrograms],
    ):
        super().__init__(RUNTIME, shipped, programs)
        self._file = file
        self._results = file.results
        self._reference = reference
        self._usual_threshold = usual_threshold
        self.labelings = [*LABEL_FAULTS, self._written_as_id(0), self._written_as_id(1)]

    def open(self, task: Task) -> Runner:
        return Runner(lambda sample: self._results.detections[sample.name])

    def not_checked(self) -> list[str]:
        return self._file.not_checked()

    def limits(self, evidence: Evidence) -> list[Limit]:
        """A program that finds nothing writes no entry, and one whose scores are too low writes few."""
        reasons = [self._doubt_absent_images(evidence), self._doubt_cut_off(evidence)]
        return [Limit(verdict='inconclusive', reason=reason) for reason in reasons if reason]

    def _doubt_absent_images(self, evidence: Evidence) -> str | None:
        criteria, absent, reference = evidence.comparator.criteria, self._file.absent, self._reference
        if any(name not in reference for name in absent):
            return self._file.doubt()
        lowest = criteria.score_threshold + criteria.tolerance.max_score_delta
        missed = _count((reference[name] for name in absent), lowest)
        objects = missed + _count((evidence.reference[name] for name in evidence.names), lowest)
        if missed <= criteria.allowed_loss * objects:
            return None
        return self._file.doubt(f', in which the reference finds {missed} of its {objects} objects')

    def _doubt_cut_off(self, evidence: Evidence) -> str | None:
        cut_off = evidence.comparator.criteria.score_threshold
        absent, reference, threshold = self._file.absent, self._reference, self._usual_threshold
        found = [evidence.reference[name] for name in evidence.names]
        found += [reference[name] for name in absent if name in reference]
        covered, objects = _count(found, cut_off), _count(found, threshold)
        if covered >= _LEAST_COVERED * objects:
            return None
        return (
            f'{self._file.name} has no score below {cut_off:g}, which leaves {covered} of the {objects} '
            'objects. Let your program write lower scores too, or raise score_threshold.'
        )

    def _written_as_id(self, start: int) -> ProgramFault:
        """Category ids can have holes, as COCO's own do, and then this is no plain offset."""

        def relabel(labels: np.ndarray) -> np.ndarray:
            return np.array([self._results.label_of(label + start) for label in labels.tolist()], np.int64)

        evidence = f"It writes the label, counted from {start}, where the annotation file's category id is due."
        return ProgramFault('app_label_offset', evidence, reading=dict(relabel=relabel))


def _count(images: Iterable[Detections], lowest: float) -> int:
    return sum(np.count_nonzero(found.scores >= lowest) for found in images)
