"""A converted detector under investigation."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mmdeploy_parity.compare.comparator import Criteria, Judgement
from mmdeploy_parity.compare.detections import DetectionComparator, summarise
from mmdeploy_parity.compare.matching import ImageComparison, compare_image
from mmdeploy_parity.detections import Detections
from mmdeploy_parity.errors import MalformedOutputError, RunnerError
from mmdeploy_parity.explain.causes.detector import DetectorCause
from mmdeploy_parity.explain.causes.export import ExportedDetector
from mmdeploy_parity.explain.progress import Progress
from mmdeploy_parity.explain.status import Contrast
from mmdeploy_parity.models.engine import Arrays, Engine
from mmdeploy_parity.models.host import DeployedDetector
from mmdeploy_parity.models.reference import Imitation, ReferenceDetector
from mmdeploy_parity.results.detections import DetectionSummary
from mmdeploy_parity.samples.images import ImageSample

# Detections by sample name.
Outputs = Mapping[str, Detections]


class EveryBox(DetectionComparator):
    """Judges experiments in PyTorch, which close a gap only if every box agrees."""

    def judge_experiment(self, names: Sequence[str], reference: Outputs, converted: Outputs) -> Judgement:
        comparisons = (compare_image(reference[name], converted[name], self.criteria) for name in names)
        return _judged_exactly(summarise(comparisons, self.criteria))

    def nothing(self) -> Detections:
        return Detections(finite=False)


@dataclass(frozen=True)
class DetectorCase:
    """Both models, ready to run, and the rules by which they are compared.

    Attributes:
        accepted: The causes that are already part of the reference.
        engine: Runs the converted model on any tensors, where its runtime allows that.
        onnx_file: The file behind ``engine``, if it is an fp32 ONNX model.
        accept: The ids of all the causes that the user can live with.
        export_image: The image that the model was traced with, where it is known.
        scratch: A folder for derived images.
    """

    export: ExportedDetector
    reference: ReferenceDetector
    accepted: Sequence[DetectorCause]
    detector: DeployedDetector
    engine: Engine | None
    onnx_file: Path | None
    criteria: Criteria
    export_image: ImageSample | None
    scratch: Path
    progress: Progress
    accept: Collection[str] = ()

    @property
    def accepted_imitations(self) -> list[Imitation]:
        return [cause.imitate(self.export) for cause in self.accepted]

    @property
    def comparator(self) -> EveryBox:
        return EveryBox(self.criteria)

    def run_converted(self, inputs: Arrays) -> list[np.ndarray]:
        if self.engine is None:
            raise RunnerError('This runtime runs only whole images.')
        return self.engine(inputs)

    def compare(self, ours: Detections, theirs: Detections) -> ImageComparison:
        return compare_image(ours, theirs, self.criteria)

    def gap(self, ours: Outputs, theirs: Outputs, samples: Iterable[ImageSample] | None = None) -> DetectionSummary:
        """Summarise the difference on ``samples``, which by default are those of ``ours``."""
        names = ours if samples is None else [sample.name for sample in samples]
        return summarise((self.compare(ours[name], theirs[name]) for name in names), self.criteria)

    def run_reference(self, samples: Iterable[ImageSample], imitations: Sequence[Imitation]) -> Outputs:
        return {sample.name: self.reference.run(sample, imitations) for sample in samples}

    def run_deployed(self, samples: Iterable[ImageSample], engine: Engine) -> Outputs:
        return {sample.name: self.detector.run(sample, engine) for sample in samples}

    def decode(self, sample: ImageSample, outputs: Sequence[np.ndarray]) -> Detections:
        """Post-process raw outputs on the host. Outputs that it cannot read give no detections."""
        try:
            return self.detector.run(sample, lambda _: list(outputs))
        except MalformedOutputError:
            return Detections()


def contrast_of(method: str, with_cause: DetectionSummary, without_cause: DetectionSummary) -> Contrast:
    """Return an experiment in PyTorch, where a gap is closed only if every box agrees."""
    return Contrast(method, _judged_exactly(with_cause), _judged_exactly(without_cause))


def _judged_exactly(gap: DetectionSummary) -> Judgement:
    # Half a box, so that two runs without a fault have a ratio.
    size = (gap.disagreeing + 0.5) / max(gap.matched + gap.disagreeing, 1)
    return Judgement('fail' if differs(gap) else 'pass', '', gap, math.inf if gap.non_finite_samples else size)


def differs(gap: DetectionSummary) -> bool:
    return bool(gap.disagreeing or gap.non_finite_samples)
