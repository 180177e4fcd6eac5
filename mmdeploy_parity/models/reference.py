"""The reference: the PyTorch detector with its own test pipeline."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass

import torch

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


class ReferenceDetector:
    """Runs the model as mmdet does, or with imitations that last for one call."""

    def __init__(self, model: torch.nn.Module, steps: Steps, pipelines: Pipelines):
        self.model = model
        self._steps = steps
        self._pipelines = pipelines
        self._watcher = NmsWatcher()

    def steps(self, imitations: Sequence[Imitation] = ()) -> Steps:
        steps = self._steps
        for imitation in imitations:
            if imitation.edit_steps:
                steps = imitation.edit_steps(steps)
        return steps

    def preprocess(self, sample: ImageSample, imitations: Sequence[Imitation] = ()) -> dict:
        """Return the tensor that the network is fed, under "inputs", with its "data_samples"."""
        return self.model.data_preprocessor(self._pipelines.run(self.steps(imitations), sample), False)

    def run(self, sample: ImageSample, imitations: Sequence[Imitation] = ()) -> Detections:
        batch = self._pipelines.run(self.steps(imitations), sample)
        with ExitStack() as stack, torch.no_grad(), full_precision(), self._watcher.watching():
            for imitation in imitations:
                if imitation.patch:
                    stack.enter_context(imitation.patch(self.model))
            return to_detections(self.model.test_step(batch)[0], self._watcher)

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
