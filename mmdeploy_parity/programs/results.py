"""The detections that a program in any language, on any device, has written to a file."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mmdeploy_parity.check.interfaces import ConvertedModel, Evidence, Runner, Task
from mmdeploy_parity.detections import Detections
from mmdeploy_parity.models.deployment import Deployment
from mmdeploy_parity.programs.explain.faults import ProgramFault
from mmdeploy_parity.programs.explain.readings import LABEL_FAULTS
from mmdeploy_parity.programs.model import UsersProgram
from mmdeploy_parity.report.text import plural
from mmdeploy_parity.results.report import Limit
from mmdeploy_parity.samples.results import Results

RUNTIME = 'results'

# A verdict that starts at a file's cut-off must cover this share of the objects.
_LEAST_COVERED = 0.25


class Coverage(NamedTuple):
    """What a file is held against, to tell how much it leaves out.

    Attributes:
        absent: The names of the test images for which it has no entry.
        reference: The reference's detections, as far as earlier stages have made them.
        threshold: The score at which the verdict would start, were it not for the file's cut-off.
    """

    absent: Sequence[str]
    reference: Mapping[str, Detections]
    threshold: float


class ResultsModel(UsersProgram):
    """A results file.

    Args:
        gaps: What the file leaves out, in sentences.
    """

    def __init__(
        self,
        results: Results,
        gaps: list[str],
        coverage: Coverage,
        shipped: ConvertedModel,
        deployment: Deployment,
        module: Any,
    ):
        super().__init__(RUNTIME, shipped, deployment, module)
        self._results = results
        self._gaps = gaps
        self._coverage = coverage
        self.labelings = [*LABEL_FAULTS, self._written_as_id(0), self._written_as_id(1)]

    def open(self, task: Task) -> Runner:
        return Runner(lambda sample: self._results.detections[sample.name])

    def not_checked(self) -> list[str]:
        return [*self._gaps, f'That {self._results.file.name} comes from the model of this run: it does not say.']

    def limits(self, evidence: Evidence) -> list[Limit]:
        """A program that finds nothing writes no entry, and one whose scores are too low writes few."""
        reasons = [self._doubt_absent_images(evidence), self._doubt_cut_off(evidence)]
        return [Limit(verdict='inconclusive', reason=reason) for reason in reasons if reason]

    def _doubt_absent_images(self, evidence: Evidence) -> str | None:
        criteria, (absent, reference, _) = evidence.comparator.criteria, self._coverage
        lacking = f'{self._results.file.name} has no entry for {plural(len(absent), "image")}'
        advice = 'If your program skipped them, leave them out of --test-img.'
        if any(name not in reference for name in absent):
            return f'{lacking}. {advice}'
        lowest = criteria.score_threshold + criteria.tolerance.max_score_delta
        missed = _count((reference[name] for name in absent), lowest)
        objects = missed + _count((evidence.reference[name] for name in evidence.names), lowest)
        if missed <= criteria.allowed_loss * objects:
            return None
        return f'{lacking}, in which PyTorch finds {missed} of its {objects} objects. {advice}'

    def _doubt_cut_off(self, evidence: Evidence) -> str | None:
        cut_off = evidence.comparator.criteria.score_threshold
        absent, reference, threshold = self._coverage
        found = [evidence.reference[name] for name in evidence.names]
        found += [reference[name] for name in absent if name in reference]
        covered, objects = _count(found, cut_off), _count(found, threshold)
        if covered >= _LEAST_COVERED * objects:
            return None
        return (
            f"{self._results.file.name} has no score below {cut_off:g}, which leaves {covered} of PyTorch's {objects} "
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
