"""The raw outputs of a model of any codebase, against PyTorch under mmdeploy's rewriters."""

from __future__ import annotations

import copy
from contextlib import AbstractContextManager
from functools import cached_property, partial
from typing import Any

import torch

from mmdeploy_parity.check.interfaces import Evidence
from mmdeploy_parity.errors import InputError, log_error
from mmdeploy_parity.explain.trace.tracer import Forward
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.models.host import HostModel, input_arrays
from mmdeploy_parity.models.module import evaluating, run_module
from mmdeploy_parity.models.preprocessing import pipeline_error
from mmdeploy_parity.models.rewritten import RewrittenModel
from mmdeploy_parity.samples.images import ImageSample
from mmdeploy_parity.store.spool import SpoolByName
from mmdeploy_parity.tasks.codebases.dangers import known_dangers
from mmdeploy_parity.tasks.deployed import DeployedTask
from mmdeploy_parity.tasks.module import TorchTask


class RewrittenTask(DeployedTask, TorchTask):
    scope = 'Only the graph was compared, not the pre- and post-processing.'

    def prepare(self) -> None:
        deployment = self.subject.deployment
        if deployment.is_partitioned and not (deployment.is_detector and deployment.decodes_on_host):
            raise InputError("Of partitioned models, TensorParity serves a detector's raw heads (type='rknn') only.")
        for cause_id, warning in known_dangers(deployment):
            if cause_id not in self.subject.settings.accept:
                self.subject.run.notice(f'{cause_id}: {warning}. Comparing tensors cannot show that.')

    @property
    def module(self) -> torch.nn.Module:
        return self._rewritten.model

    def running(self) -> AbstractContextManager:
        return self._rewritten.active()

    def reference_outputs(self, sample: ImageSample) -> Arrays:
        if sample.name in self._known_outputs:
            return self._known_outputs[sample.name]
        forward, inputs = self.call(sample)
        with self.running():
            return forward(inputs)

    def feed(self, sample: ImageSample) -> Arrays:
        return self._prepare(sample)[0]

    def raw_feed(self, sample: ImageSample) -> Arrays:
        return self._raw_host.feed(sample)

    def call(self, sample: ImageSample) -> tuple[Forward, Arrays]:
        inputs, data_samples = self._prepare(sample)
        return partial(self._forward, data_samples), inputs

    def not_checked(self, evidence: Evidence) -> list[str]:
        rewriters = "What mmdeploy's rewriters change: the reference is PyTorch under them."
        return [rewriters, *super().not_checked(evidence)]

    @cached_property
    def _rewritten(self) -> RewrittenModel:
        return RewrittenModel(self.subject.deployment, self.subject.model.module, keeps_shapes=True)

    @cached_property
    def _raw_host(self) -> HostModel:
        return HostModel(self.subject.deployment, normalises=False)

    @cached_property
    def _known_outputs(self) -> SpoolByName:
        """Run every sample at once: switching the rewriters on is slow, and they would change a backend's torch too."""
        outputs = SpoolByName()
        with self.running():
            for sample in self.subject.run.terminal.track(self.subject.samples, 'Running PyTorch'):
                try:
                    forward, inputs = self.call(sample)
                    outputs[sample.name] = forward(inputs)
                except Exception as error:  # It is raised again when that sample's turn comes.
                    log_error(error)
        return outputs

    def _prepare(self, sample: ImageSample) -> tuple[Arrays, Any]:
        """Return an image as the exporter would be given it, with its metadata."""
        deployment = self.subject.deployment
        preprocessor = getattr(self.subject.model.module, 'data_preprocessor', None)
        try:
            data, tensors = deployment.task.create_input(
                str(sample.path), deployment.input_shape, data_preprocessor=preprocessor
            )
        except Exception as error:  # A transform is code, and can raise anything.
            raise pipeline_error(sample, error) from error
        return input_arrays(tensors), data.get('data_samples')

    def _forward(self, data_samples: Any, inputs: Arrays) -> Arrays:
        if self.subject.deployment.is_partitioned:
            return self._rewritten.forward(inputs, data_samples)
        # Other codebases have several inputs, or no metadata.
        with evaluating(self.module):
            return run_module(self.module, inputs, data_samples=copy.deepcopy(data_samples), mode='predict')
