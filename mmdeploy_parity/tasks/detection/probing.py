"""What bears on a detector's verdict beside its boxes: the probes of every task, its masks and its checkpoint."""

from __future__ import annotations

import numpy as np

from mmdeploy_parity.check.interfaces import Probing
from mmdeploy_parity.compare.comparator import Comparator, Judgement
from mmdeploy_parity.explain.case import EveryBox
from mmdeploy_parity.explain.causes.graph import CheckpointMismatch
from mmdeploy_parity.results.report import Limit
from mmdeploy_parity.samples.images import ImageSample
from mmdeploy_parity.tasks.probing import Prober


class DetectorProber(Prober):
    def run(self, judgement: Judgement) -> Probing:
        super().run(judgement)
        self._look_for_masks()
        if self._subject.model.lacks_weights:
            self._doubt_checkpoint()
        return self._probing

    def _busyness(self, sample: ImageSample) -> float:
        return len(self._boxes(sample))

    def _contrast(self, sample: ImageSample) -> float:
        """A pyramid finds a large object on other levels."""
        boxes = self._boxes(sample)
        return float(np.prod(boxes[:, 2:] - boxes[:, :2], axis=1).max(initial=0))

    def _boxes(self, sample: ImageSample) -> np.ndarray:
        found = self._evidence.converted.predictions[sample.name]
        return found.boxes[found.scores >= self._evidence.comparator.criteria.score_threshold]

    def _exact_comparator(self) -> Comparator:
        return EveryBox(self._evidence.comparator.criteria)

    def _look_for_masks(self) -> None:
        evidence = self._evidence
        pairs = ((evidence.reference[name], evidence.converted.predictions[name]) for name in evidence.names)
        if not any(ours.masks and len(theirs) and not theirs.masks for ours, theirs in pairs):
            return
        if self._is_program:
            self._probing.not_checked.append('Masks: only boxes were compared.')
        else:
            self._subject.run.notice('The model predicts masks, but the export has none, so only boxes are compared.')
            self._probing.not_checked.append('Masks: the export has none.')

    def _doubt_checkpoint(self) -> None:
        """Agreeing with a reference whose own weights are partly untrained is no pass, unless the user says so."""
        cause, evidence = CheckpointMismatch(), str(self._subject.model.mismatch)
        accepted = cause.id in self._subject.settings.accept
        if self._agrees:
            self._probing.findings.append(
                cause.finding('accepted' if accepted else 'suspected', 'checkpoint', evidence=evidence)
            )
        if not accepted:
            lead = 'The two agree here, but neither' if self._agrees else 'Neither'
            self._probing.limits.append(
                Limit(verdict='inconclusive', reason=f'{lead} is the trained model. {evidence}')
            )
