"""mAP beside parity: score every runner of a stage against the annotations."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from mmdeploy_parity.compare.bootstrap import drop_interval
from mmdeploy_parity.detections import Detections
from mmdeploy_parity.results.accuracy import Accuracy, Metric
from mmdeploy_parity.samples.datasets import Annotations
from mmdeploy_parity.samples.images import ImageSample
from mmdeploy_parity.tasks.detection.evaluator import Evaluation, Evaluator

PredictionsByModel = Mapping[str, Mapping[str, Detections]]


class Scorer:
    """Scores a job's runners, and each set of outputs only once however many stages show it."""

    def __init__(self, annotations: Annotations, class_names: Sequence[str]):
        self.evaluator = Evaluator(annotations, class_names)
        self._image_ids = annotations.image_ids
        # The outputs are held with their evaluation, so that their ids stay theirs.
        self._known: dict[tuple, tuple[Evaluation | None, list[Detections]]] = {}

    def measure(self, runners: PredictionsByModel, samples: Sequence[ImageSample]) -> list[Accuracy]:
        """Score outputs by sample name, under each model's name, from PyTorch to the converted model."""
        samples = [sample for sample in samples if sample.path in self._image_ids]
        sides = [[outputs[sample.name] for sample in samples] for outputs in runners.values()]
        metrics: list[Metric] = []
        # SOLO and its kin fill their boxes with zeros.
        if any(found.boxes.any() for found in sides[0]) or not any(found.masks for found in sides[0]):
            metrics.append('bbox')
        if self.evaluator.has_masks and all(any(found.masks for found in side) for side in (sides[0], sides[-1])):
            metrics.append('segm')
        results = []
        for metric in metrics if samples else ():
            found = [self._evaluate(name, side, samples, metric) for name, side in zip(runners, sides)]
            first, last = found[0], found[-1]
            if first and last:
                results.append(
                    Accuracy(
                        metric=metric,
                        images=len(samples),
                        models=[
                            row.scores.model_copy(update={'model': name}) for name, row in zip(runners, found) if row
                        ],
                        drop=first.scores.map - last.scores.map,
                        drop_interval=drop_interval(first.matches, last.matches),
                    )
                )
        return results

    def _evaluate(
        self, name: str, outputs: list[Detections], samples: Sequence[ImageSample], metric: Metric
    ) -> Evaluation | None:
        ids = [self._image_ids[sample.path] for sample in samples]
        key = metric, tuple(ids), tuple(map(id, outputs))
        if key not in self._known:
            self._known[key] = self.evaluator.evaluate(name, dict(zip(ids, outputs)), metric), outputs
        return self._known[key][0]
