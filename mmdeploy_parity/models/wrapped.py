"""The two sides of a comparison: the codebase's own inference, and mmdeploy's wrapper around any engine."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from mmdeploy_parity.compare.final.base import NOT_FINITE
from mmdeploy_parity.compare.raw import are_finite
from mmdeploy_parity.errors import MalformedOutputError, describe
from mmdeploy_parity.models.codebase import Codebase, step_name
from mmdeploy_parity.models.engine import Arrays, Engine
from mmdeploy_parity.models.host import HostModel, input_arrays
from mmdeploy_parity.models.module import full_precision
from mmdeploy_parity.models.preprocessing import Pipelines, Steps
from mmdeploy_parity.models.reference import Imitation
from mmdeploy_parity.samples.images import ImageSample


class ReferenceModel:
    """Runs the model as its codebase does, or with imitations that last for one call."""

    def __init__(self, codebase: Codebase, model: torch.nn.Module, steps: Steps, pipelines: Pipelines):
        self.model = model
        self._codebase = codebase
        self._steps = steps
        self._pipelines = pipelines

    def steps(self, imitations: Sequence[Imitation] = ()) -> Steps:
        steps = self._steps
        for imitation in imitations:
            if imitation.edit_steps:
                steps = imitation.edit_steps(steps)
        return steps

    def run(self, sample: ImageSample, imitations: Sequence[Imitation] = ()) -> Arrays:
        batch = self._pipelines.run(self.steps(imitations), sample)
        with ExitStack() as stack, torch.no_grad(), full_precision():
            for imitation in imitations:
                if imitation.patch:
                    stack.enter_context(imitation.patch(self.model))
            return self._codebase.read(self.model.test_step(batch)[0], sample)


class WrappedModel:
    """Runs a converted model the way mmdeploy's Python API would."""

    def __init__(self, codebase: Codebase, pipelines: Pipelines, *, normalises: bool = True):
        self.host = HostModel(codebase.deployment, normalises=normalises)
        self.steps = codebase.fit_steps(codebase.wrapper_steps())
        self._codebase = codebase
        self._pipelines = pipelines

    @property
    def has_one_size(self) -> bool:
        """Whether every image becomes an input of the same size."""
        sizing = [step for step in self.steps if 'Resize' in step_name(step) or 'Crop' in step_name(step)]
        if any(step_name(step) == 'TopdownAffine' for step in self.steps):
            return True
        return bool(sizing) and ('Crop' in step_name(sizing[-1]) or _stretches(sizing[-1]))

    def prepare(self, sample: ImageSample) -> tuple[Arrays, Any]:
        """Return the converted model's inputs, and their metadata."""
        data = self.host.preprocess(self._pipelines.run(self.steps, sample))
        return input_arrays(data['inputs']), data['data_samples']

    def run(self, sample: ImageSample, engine: Engine) -> Arrays:
        outputs: list[np.ndarray] = []

        def run_and_keep(inputs: Arrays) -> list[np.ndarray]:
            outputs.extend(engine(inputs))
            return outputs

        batch = self._pipelines.run(self.steps, sample)
        try:
            prediction = self._codebase.read(self.host.predict(batch, run_and_keep)[0], sample)
        except (AssertionError, LookupError, RuntimeError, TypeError, ValueError) as error:
            if not outputs:
                raise
            if not are_finite(*outputs):
                return NOT_FINITE
            shapes = ', '.join(str(output.shape) for output in outputs)
            raise MalformedOutputError(
                f"mmdeploy's post-processing cannot read outputs of the shapes {shapes} ({describe(error)}). "
                'Check that output_names in the deploy config names each output.'
            ) from error
        return prediction if are_finite(*outputs) else NOT_FINITE


def _stretches(step: dict[str, Any]) -> bool:
    return step_name(step) == 'Resize' and bool(step.get('scale')) and not step.get('keep_ratio')
