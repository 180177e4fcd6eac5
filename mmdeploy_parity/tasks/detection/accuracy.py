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
        results = []
        for metric in self._metrics(sides[0], sides[-1]) if samples else ():
            found = {name: self._evaluate(name, side, samples, metric) for name, side in zip(runners, sides)}
            first, *_, last = found.values()
            if first and last:
                models = [row.scores.model_copy(update={'model': name}) for name, row in found.items() if row]
                drop, interval = first.scores.map - last.scores.map, drop_interval(first.matches, last.matches)
                results.append(
                    Accuracy(metric=metric, images=len(samples), models=models, drop=drop, drop_interval=interval)
                )
        return results

    def _metrics(self, reference: Sequence[Detections], converted: Sequence[Detections]) -> list[Metric]:
        has_masks = [any(found.masks for found in side) for side in (reference, converted)]
        # SOLO and its kin fill their boxes with zeros.
        has_boxes = any(found.boxes.any() for found in reference) or not has_masks[0]
        metrics: list[Metric] = ['bbox'] if has_boxes else []
        return [*metrics, 'segm'] if self.evaluator.has_masks and all(has_masks) else metrics

    def _evaluate(
        self, name: str, outputs: list[Detections], samples: Sequence[ImageSample], metric: Metric
    ) -> Evaluation | None:
        ids = [self._image_ids[sample.path] for sample in samples]
        key = metric, tuple(ids), tuple(map(id, outputs))
        if key not in self._known:
            self._known[key] = self.evaluator.evaluate(name, dict(zip(ids, outputs)), metric), outputs
        return self._known[key][0]
