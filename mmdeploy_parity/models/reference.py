"""The reference: the PyTorch model with its own test pipeline."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any, Generic

import torch

from mmdeploy_parity.compare.comparator import P
from mmdeploy_parity.detections import Detections
from mmdeploy_parity.models.instances import NmsWatcher, to_detections
from mmdeploy_parity.models.module import full_precision
from mmdeploy_parity.models.preprocessing import Pipelines, Steps
from mmdeploy_parity.results.detections import SelectionRules
from mmdeploy_parity.samples.images import ImageSample


@dataclass(frozen=True)
class Imitation:
    """A change that makes the reference behave like the converted model in one respect.

    Attributes:
        edit_steps: Returns a changed copy of the test pipeline.
        patch: Changes the model for the length of a ``with`` block.
        changes_features: Whether the patch reaches the backbone or the neck.
    """

    id: str
    edit_steps: Callable[[Steps], Steps] | None = None
    patch: Callable[[torch.nn.Module], AbstractContextManager] | None = None
    changes_features: bool = False


class ReferenceModel(Generic[P]):
    """Runs the model as its codebase does, or with imitations that last for one call.

    Args:
        read: Returns the prediction in one of the codebase's data samples.
    """

    def __init__(
        self, model: torch.nn.Module, steps: Steps, pipelines: Pipelines, read: Callable[[Any, ImageSample], P]
    ):
        self.model = model
        self._steps = steps
        self._pipelines = pipelines
        self._read = read

    def steps(self, imitations: Sequence[Imitation] = ()) -> Steps:
        steps = self._steps
        for imitation in imitations:
            if imitation.edit_steps:
                steps = imitation.edit_steps(steps)
        return steps

    def preprocess(self, sample: ImageSample, imitations: Sequence[Imitation] = ()) -> dict:
        """Return the tensor that the network is fed, under "inputs", with its "data_samples"."""
        return self.model.data_preprocessor(self._pipelines.run(self.steps(imitations), sample), False)

    def run(self, sample: ImageSample, imitations: Sequence[Imitation] = ()) -> P:
        batch = self._pipelines.run(self.steps(imitations), sample)
        with ExitStack() as stack, torch.no_grad(), full_precision():
            for imitation in imitations:
                if imitation.patch:
                    stack.enter_context(imitation.patch(self.model))
            return self._read(self.model.test_step(batch)[0], sample)


class ReferenceDetector(ReferenceModel[Detections]):
    """A reference that also records the boxes that NMS suppressed."""

    def __init__(self, model: torch.nn.Module, steps: Steps, pipelines: Pipelines):
        self._watcher = watcher = NmsWatcher()
        super().__init__(model, steps, pipelines, lambda predicted, _: to_detections(predicted, watcher))

    def run(self, sample: ImageSample, imitations: Sequence[Imitation] = ()) -> Detections:
        with self._watcher.watching():
            return super().run(sample, imitations)

    @property
    def selection_rules(self) -> SelectionRules:
        """The cuts that the model's last stage makes, read from its ``test_cfg``."""
        test_cfg = getattr(self.model, 'test_cfg', None) or {}
        test_cfg = test_cfg.get('rcnn', test_cfg)
        nms = test_cfg.get('nms') or {}
        return SelectionRules(
            score_floor=test_cfg.get('score_thr', 0),
            max_count=test_cfg.get('max_per_img'),
            nms_iou=nms.get('iou_threshold') if nms.get('type', 'nms') == 'nms' else None,
            class_agnostic=nms.get('class_agnostic', False),
            knows_runners_up='max_per_img' in test_cfg,
        )
