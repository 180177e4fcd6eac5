"""The detections that a program in any language, on any device, has written to a file."""

from __future__ import annotations

from typing import Any

import numpy as np

from mmdeploy_parity.check.interfaces import ConvertedModel, Rung, Task
from mmdeploy_parity.explain.programs.readings import LABEL_SLIPS
from mmdeploy_parity.explain.programs.slips import Slip
from mmdeploy_parity.runners.deployment import Deployment
from mmdeploy_parity.runtimes.programs.base import UsersProgram
from mmdeploy_parity.samples.results import Results

RUNTIME = 'results'


class ResultsModel(UsersProgram):
    """A results file.

    Args:
        gaps: What the file leaves out, in sentences.
    """

    def __init__(self, results: Results, gaps: list[str], shipped: ConvertedModel, deployment: Deployment, module: Any):
        super().__init__(RUNTIME, shipped, deployment, module)
        self._results = results
        self._gaps = gaps
        self.labelings = [*LABEL_SLIPS, self._written_as_id(0), self._written_as_id(1)]

    def open(self, task: Task) -> Rung:
        return Rung(lambda sample: self._results.detections[sample.name])

    def not_checked(self) -> list[str]:
        return [*self._gaps, f'That {self._results.file.name} comes from the model of this run: it does not say.']

    def _written_as_id(self, start: int) -> Slip:
        """Category ids can have holes, as COCO's own do, and then this is no plain offset."""

        def relabel(labels: np.ndarray) -> np.ndarray:
            return np.array([self._results.label_of(label + start) for label in labels.tolist()], np.int64)

        evidence = f"It writes the label, counted from {start}, where the annotation file's category id is due."
        return Slip('app_label_offset', evidence, reading=dict(relabel=relabel))
