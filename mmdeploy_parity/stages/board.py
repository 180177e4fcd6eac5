"""The round trip to a board, for a conversion to RKNN."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import Any

from mmdeploy_parity.check.interfaces import ConvertedModel, Evidence
from mmdeploy_parity.errors import InputError, RunnerError
from mmdeploy_parity.files import absolute
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.models.onnx import OnnxEngine
from mmdeploy_parity.results.explanation import Attachment
from mmdeploy_parity.runtimes import recorded
from mmdeploy_parity.runtimes.rknn.bundle import Bundle
from mmdeploy_parity.runtimes.rknn.simulated import HostedModel
from mmdeploy_parity.stages.job import Job
from mmdeploy_parity.stages.shipped import ShippedStage
from mmdeploy_parity.store.spool import Mapped


def require_rknn(job: Job, flag: str) -> None:
    if job.deployment.backend != 'rknn':
        raise InputError(f'{flag} is for RKNN, and this deploy config is for {job.deployment.backend}. Try --results.')


def open_bundle(job: Job) -> Bundle:
    """Raises `InputError` if no bundle can be written."""
    require_rknn(job, '--bundle')
    return Bundle(absolute(job.settings.bundle or ''), job.run.files.inputs)


def write_bundle(job: Job, model: HostedModel, evidence: Evidence) -> Attachment:
    fed = Mapped(partial(model.feed, evidence.task), job.samples)
    return open_bundle(job).write(model.files[0], model.built, [sample.name for sample in job.samples], fed)


class RecordedStage(ShippedStage):
    runtime = recorded.RUNTIME
    flag = '--recorded'

    def refuse(self, job: Job) -> None:
        require_rknn(job, self.flag)
        self._folder = absolute(job.settings.recorded or '')
        recorded.require_folder(self._folder)

    def open(self, job: Job, model: ConvertedModel, stack: ExitStack) -> ConvertedModel:
        if not isinstance(model, HostedModel):
            raise RunnerError('Recorded outputs are tied to a build through its ONNX file. Give --model both files.')
        task, engine = job.task(self.task), OnnxEngine(model.built.onnx)

        def like(sample: Any) -> Arrays:
            return engine(task.feed(sample))

        built, fed = model.built, partial(model.feed, task)
        recording = recorded.Recording(self._folder, built.digest(), job.samples, fed, like, built.output_names)
        if not recording.is_tied:
            job.run.notice(recorded.UNTIED)
        return recorded.RecordedModel(recording, model.precision, model)
