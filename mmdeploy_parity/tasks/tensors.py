"""Any model, judged on its raw outputs. Needs neither torch nor an OpenMMLab package."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mmdeploy_parity.check.interfaces import ConvertedModel, Evidence, Rung, Task
from mmdeploy_parity.compare.comparator import Comparator, Criteria
from mmdeploy_parity.compare.tensors import TensorComparator
from mmdeploy_parity.runners.engine import Arrays, Engine
from mmdeploy_parity.samples.images import ImageSample
from mmdeploy_parity.settings import Tolerance
from mmdeploy_parity.tasks.meaning import Meaning


@dataclass(frozen=True)
class TensorSample:
    """A sample whose arrays are read each time that they are needed, so that only one is ever in memory.

    Attributes:
        inputs: Gives what the model takes.
        image: The file that those are made from, if it is one picture.
        letterbox: The share of the input's height and width that the picture fills, at the top left. None if all.
    """

    name: str
    inputs: Callable[[], Arrays] = field(compare=False)
    image: ImageSample | None = field(default=None, compare=False)
    letterbox: tuple[float, float] | None = field(default=None, compare=False)


class TensorTask(Task):
    """A task whose reference gives raw outputs, as the converted model does."""

    meaning = Meaning()

    @abstractmethod
    def reference_outputs(self, sample: Any) -> Arrays: ...

    def comparator(
        self, model: ConvertedModel, tolerance: Tolerance | None, score_threshold: float | None = None
    ) -> Comparator:
        return TensorComparator(Criteria(Tolerance.for_precision(model.precision, tolerance)), model.output_names())

    def reference(self) -> Rung:
        return Rung(lambda sample: self.decode(sample, self.reference_outputs(sample)), is_reference=True)

    def feed(self, sample: Any) -> Arrays:
        return sample.inputs()

    def decode(self, sample: Any, outputs: Arrays) -> Any:
        return outputs

    def picture(self, sample: Any) -> np.ndarray | None:
        return sample.image and sample.image.read()

    def not_checked(self, evidence: Evidence) -> list[str]:
        return ['What the outputs mean: only raw tensors were compared, with no pre- or post-processing.']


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
