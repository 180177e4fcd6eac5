"""The base of the tasks for models with mmdeploy configs."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mmdeploy_parity.check.interfaces import Task
from mmdeploy_parity.check.run import Run
from mmdeploy_parity.compare.comparator import P
from mmdeploy_parity.explain.causes.base import Cause, MendedByExporting, NoRepair
from mmdeploy_parity.explain.causes.export import ExportedDetector
from mmdeploy_parity.models.checkpoint import LoadedModel
from mmdeploy_parity.models.deployment import Deployment
from mmdeploy_parity.samples.datasets import Annotations, Box, Labels
from mmdeploy_parity.samples.images import ImageSample
from mmdeploy_parity.settings import ParitySettings

# Each codebase's data preprocessor has its own name for swapping the channels.
SWAP_FLAGS = ('_channel_conversion', 'channel_conversion', 'to_rgb')


@dataclass(frozen=True)
class Subject:
    """A deployment under test.

    Attributes:
        original: The deployment whose pipeline the reference runs. It is another one when a repair is checked.
        export_image: The image that the model was traced with, where it is known.
    """

    deployment: Deployment
    original: Deployment
    model: LoadedModel
    samples: Sequence[ImageSample]
    annotations: Annotations | None
    export_image: ImageSample | None
    settings: ParitySettings
    run: Run
    labels: Labels | None
    boxes: Mapping[str, Box]


class DeployedTask(Task[P]):
    """A model with mmdeploy configs, on images."""

    def __init__(self, subject: Subject):
        self.subject = subject
        self.export_sample = subject.export_image

    def prepare(self) -> None:
        """Run before the export: refuse what cannot be checked, and warn of what the configs alone show."""

    def why_no_repair(self, cause: Cause) -> str | None:
        subject = self.subject
        # A run that has an export image has just made the export that this repair would make.
        if isinstance(cause, MendedByExporting) and (subject.export_image or subject.model.lacks_weights):
            return cause.advice
        repair = cause.repair(ExportedDetector(subject.deployment, subject.model.module, subject.original))
        return repair.reason if isinstance(repair, NoRepair) else None

    def picture(self, sample: ImageSample) -> np.ndarray:
        return sample.read()

    @property
    def module_paths(self) -> Collection[str]:
        return dict(self.subject.model.module.named_modules()).keys()

    @property
    def takes_bgr(self) -> bool | None:
        """Tell the colour order from the data preprocessor. mmcv reads images as BGR."""
        preprocessor = getattr(self.subject.model.module, 'data_preprocessor', None)
        swaps = [getattr(preprocessor, name, None) for name in SWAP_FLAGS]
        loads_rgb = "'rgb'" in repr(self.subject.deployment.model_cfg.get('test_pipeline')).lower()
        return None if loads_rgb or all(flag is None for flag in swaps) else not any(swaps)
