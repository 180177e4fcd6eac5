"""The probes of a segmentor, a pose estimator or a classifier."""

from __future__ import annotations

from collections.abc import Sequence

from mmdeploy_parity.check.interfaces import Evidence
from mmdeploy_parity.compare.final.base import is_result
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.samples.images import ImageSample
from mmdeploy_parity.tasks.probing import Prober
from mmdeploy_parity.tasks.wrapper import WrapperTask


class CodebaseProber(Prober):
    def __init__(self, task: WrapperTask, evidence: Evidence[Arrays], *, has_one_size: bool, picks_peaks: bool):
        super().__init__(task, evidence)
        self.has_one_size, self.picks_peaks = has_one_size, picks_peaks

    def _usable(self) -> Sequence[ImageSample]:
        """An image on which the model fails alone says nothing about a batch."""
        return [
            sample for sample in self._evidence.samples if is_result(self._evidence.converted.predictions[sample.name])
        ]

    def _busyness(self, sample: ImageSample) -> float:
        """A stored result grows with the edges in a label map, and with the people who are found."""
        return self._evidence.converted.predictions[sample.name][0].size
