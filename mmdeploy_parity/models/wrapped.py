"""mmdeploy's Python wrapper of a segmentor, a pose estimator or a classifier, around any engine."""

from __future__ import annotations

from typing import Any

import numpy as np

from mmdeploy_parity.compare.final.base import NOT_FINITE
from mmdeploy_parity.compare.raw import are_finite
from mmdeploy_parity.errors import MalformedOutputError, describe
from mmdeploy_parity.models.codebase import Codebase, step_name
from mmdeploy_parity.models.engine import Arrays, Engine
from mmdeploy_parity.models.host import HostModel
from mmdeploy_parity.models.preprocessing import Pipelines
from mmdeploy_parity.samples.images import ImageSample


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

    def preprocess(self, sample: ImageSample) -> dict[str, Any]:
        """Return what the converted model is fed, under "inputs", with its "data_samples"."""
        return self.host.preprocess(self._pipelines.run(self.steps, sample))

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
