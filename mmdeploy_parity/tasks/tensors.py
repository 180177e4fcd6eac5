"""Any model, judged on its raw outputs or on what they mean. Needs neither torch nor an OpenMMLab package."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from mmdeploy_parity.check.interfaces import ConvertedModel, Evidence, Probing, Runner, Task
from mmdeploy_parity.compare.comparator import Comparator, Criteria, Judgement
from mmdeploy_parity.compare.control import altered
from mmdeploy_parity.compare.measures.base import View
from mmdeploy_parity.compare.tensors import TensorComparator, relative_l2
from mmdeploy_parity.compare.weighing import TENTH
from mmdeploy_parity.errors import InputError, MalformedOutputError, RunnerError, log_error
from mmdeploy_parity.graph.probabilities import squashing_operators
from mmdeploy_parity.models.engine import Arrays, Engine
from mmdeploy_parity.models.onnx import load_graph
from mmdeploy_parity.programs.feed import Placement
from mmdeploy_parity.results.accuracy import Accuracy
from mmdeploy_parity.results.report import Limit
from mmdeploy_parity.samples.images import ImageSample
from mmdeploy_parity.settings import Tolerance
from mmdeploy_parity.tasks.meaning import Meaning


@dataclass(frozen=True)
class TensorSample:
    """A sample whose arrays are read each time that they are needed, so that only one is ever in memory.

    Attributes:
        inputs: Gives what the model takes.
        image: The file that those are made from, if it is one picture.
        placement: Where that picture lies in the input. None if it fills all of it.
    """

    name: str
    inputs: Callable[[], Arrays] = field(compare=False)
    image: ImageSample | None = field(default=None, compare=False)
    placement: Placement | None = field(default=None, compare=False)

    @property
    def path(self) -> Path:
        """With `read`, it lets a picture's sample stand in for its `ImageSample`."""
        assert self.image
        return self.image.path

    def read(self) -> np.ndarray:
        assert self.image
        return self.image.read()


class TensorTask(Task):
    """A task whose reference gives raw outputs, as the converted model does."""

    meaning = Meaning()

    @abstractmethod
    def reference_outputs(self, sample: Any) -> Arrays: ...

    def comparator(
        self, model: ConvertedModel, tolerance: Tolerance | None, score_threshold: float | None = None
    ) -> Comparator:
        if self.meaning.task:
            return self.meaning.comparator(model.rounding, tolerance, score_threshold)
        criteria = Criteria(Tolerance.for_precision(model.rounding, tolerance))
        file = model.onnx_file
        squashed_by = squashing_operators(load_graph(file, weights=False).graph) if file else {}
        return TensorComparator(criteria, model.output_names(), squashed_by)

    @property
    def has_labels(self) -> bool:  # type: ignore[override]
        return self.meaning.scorer is not None

    def accuracy(self, predictions: Mapping[str, Mapping[str, Any]], samples: Sequence[Any]) -> list[Accuracy]:
        return self.meaning.scorer.measure(predictions, samples) if self.meaning.scorer else []

    def reference(self) -> Runner:
        return Runner(self._reference_prediction, is_reference=True)

    def feed(self, sample: Any) -> Arrays:
        return sample.inputs()

    def decode(self, sample: Any, outputs: Arrays) -> Any:
        return self.meaning.read(outputs, self.view(sample))

    def probe(self, evidence: Evidence, judgement: Judgement) -> Probing:
        return Probing(limits=[*self.meaning.control.limits(), *self._frozen_outputs(evidence)])

    def picture(self, sample: Any) -> np.ndarray | None:
        return sample.image and sample.image.read()

    def not_checked(self, evidence: Evidence) -> list[str]:
        if not self.meaning.task:
            return ['What the outputs mean: only raw tensors were compared, with no pre- or post-processing.']
        sentences = ["Your own program's pre- and post-processing: both models' outputs went through one decoder."]
        if evidence.converted.model.processes_images:
            has_more = any(found.masks or found.keypoints is not None for found in evidence.reference.values())
            sentences = ["Your program's masks and keypoints: only its boxes were compared."] if has_more else []
        if self.meaning.task == 'detection':
            threshold = evidence.comparator.criteria.score_threshold
            sentences.append(f'Scores below {threshold:g}{", except in mAP" * self.has_labels}.')
        names = evidence.converted.model.output_names()
        if unread := [names[n] if n < len(names) else f'output {n}' for n in self.meaning.unread]:
            sentences.append(f'The outputs that the task does not read: {", ".join(unread)}.')
        return sentences + self.meaning.not_checked()

    def _frozen_outputs(self, evidence: Evidence) -> list[Limit]:
        """An output that was traced as a constant is right on the export's sample, so try another input too."""
        engine, sample = evidence.converted.runner.engine, evidence.samples[0]
        if engine is None or evidence.comparator.criteria.samples_differ or not isinstance(sample, TensorSample):
            return []
        flipped = replace(sample, inputs=lambda: next(altered(sample.inputs())))
        try:
            expected = zip(self.reference_outputs(sample), self.reference_outputs(flipped))
            found = zip(engine(self.feed(sample)), engine(self.feed(flipped)))
        except (InputError, RunnerError) as error:  # Not every model takes its inputs in another order.
            log_error(error)
            return []
        for name, ours, theirs in zip(evidence.converted.model.output_names(), expected, found):
            if np.array_equal(*theirs) and relative_l2(*ours) > TENTH:
                reason = f"{name} stays the same on another input, and the reference's does not. Give more samples."
                return [Limit(verdict='inconclusive', reason=reason)]
        return []

    def _reference_prediction(self, sample: Any) -> Any:
        outputs = self.reference_outputs(sample)
        try:
            return self.meaning.read(outputs, self.view(sample), is_reference=True)
        except MalformedOutputError as error:
            raise InputError(f"Cannot decode the reference's outputs on {sample.name}. {error}") from error

    def view(self, sample: TensorSample) -> View:
        if not self.meaning.task:
            return View()
        if sample.name not in self._views:
            pixels = self.picture(sample)
            size = _picture_size(self.feed(sample))
            image = size if pixels is None else (pixels.shape[0], pixels.shape[1])
            self._views[sample.name] = View(image, size, *_shares(sample.placement))
        return self._views[sample.name]

    @cached_property
    def _views(self) -> dict[str, View]:
        return {}


def _shares(place: Placement | None) -> list[Any]:
    """Return how much of the input's height and width a picture fills, and where it starts."""
    return (
        [tuple(np.divide(pair, place.tensor)[::-1].tolist()) for pair in (place.resized, place.offset)] if place else []
    )


def _picture_size(inputs: Arrays) -> tuple[int, int] | None:
    """Return the height and width of the first input that is a batch of pictures."""
    for array in inputs:
        if array.ndim == 4:
            channels_last = array.shape[3] <= 4 < array.shape[1]
            height, width = array.shape[1:3] if channels_last else array.shape[2:]
            return height, width
    return None


class OnnxTask(TensorTask):
    """An ONNX model is the reference."""

    def __init__(self, model: ConvertedModel, engine: Engine, meaning: Meaning, *, takes_bgr: bool | None):
        self.meaning = meaning
        self._model = model
        self._engine = engine
        self._takes_bgr = takes_bgr

    def reference_outputs(self, sample: TensorSample) -> Arrays:
        return self._engine(self.feed(sample))

    def is_reference(self, model: ConvertedModel) -> bool:
        return model is self._model

    @property
    def takes_bgr(self) -> bool | None:
        return self._takes_bgr

    def not_checked(self, evidence: Evidence) -> list[str]:
        return ['The export: the ONNX model is the reference.', *super().not_checked(evidence)]
