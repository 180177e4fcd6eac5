"""The stage that compares a converted model's raw outputs, whatever its codebase."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mmdeploy_parity.errors import InputError, RunnerError
from mmdeploy_parity.explain.tensor_export import TracedModel
from mmdeploy_parity.registry import STAGES
from mmdeploy_parity.results.report import StageResult
from mmdeploy_parity.runners.host import HostModel
from mmdeploy_parity.runners.module import evaluating, run_module
from mmdeploy_parity.runners.onnx import OnnxEngine, load_graph
from mmdeploy_parity.runners.rewritten import RewrittenModel
from mmdeploy_parity.runtimes.rknn.explain.contract import input_contract
from mmdeploy_parity.runtimes.rknn.toolkit.model import Arrays, RknnModel
from mmdeploy_parity.runtimes.rknn.toolkit.simulator import Simulator
from mmdeploy_parity.samples.arrays import is_array_file
from mmdeploy_parity.samples.images import ImageSample, UnreadableImageError, content_digest
from mmdeploy_parity.stages.base import ONNX_RUNTIME, ConvertedModel, Stage
from mmdeploy_parity.stages.job import Job
from mmdeploy_parity.stages.rknn_causes import takes_bgr
from mmdeploy_parity.stages.tensor_export import export_stage
from mmdeploy_parity.stages.tensor_judge import Outputs, RknnRun, TensorJudge

_SCOPE = "The reference is PyTorch under mmdeploy's rewriters. Pre- and post-processing on the host are not compared."


@dataclass(frozen=True)
class _Prepared:
    """An image as the exporter would be given it."""

    sample: ImageSample
    inputs: Arrays
    data_samples: Any


@STAGES.register_module()
class TensorParity(Stage):
    """Compares the converted model's output tensors with those of the PyTorch model that was exported."""

    def prepare(self, job: Job) -> None:
        deployment = job.deployment
        if deployment.is_partitioned and not (deployment.is_detector and deployment.decodes_on_host):
            raise InputError("Of partitioned models, TensorParity serves a detector's raw heads (type='rknn') only.")
        job.model  # noqa: B018 - a wrong checkpoint is refused before the export

    def run(self, job: Job, model: ConvertedModel) -> StageResult:
        prepared = _prepare(job)
        inputs = [one.inputs for one in prepared]
        rewritten = RewrittenModel(job.deployment, job.model.module)
        calls = [(partial(_forward, job, rewritten, one.data_samples), one.inputs) for one in prepared]
        with rewritten.active():
            reference = [forward(arrays) for forward, arrays in job.run.terminal.track(calls, 'Running PyTorch')]
        names, onnx_outputs = _run_onnx(job, model, inputs, len(reference[0]))
        judge = TensorJudge(
            job.run, job.settings, [one.sample.name for one in prepared], names, reference, self.tolerance
        )
        if model.onnx_file and onnx_outputs and (model.is_onnx_export or job.settings.accept):
            traced = TracedModel(rewritten.model, load_graph(model.onnx_file), calls)
            step = self.after if model.is_onnx_export else 'torch2onnx'
            result, judge = export_stage(judge, traced, onnx_outputs, step, rewritten.active)
        if model.simulator and onnx_outputs:
            result = self._judge_rknn(job, model, model.simulator, judge, prepared, onnx_outputs)
        elif not model.is_onnx_export:
            engine = (
                OnnxEngine(model.files[0]) if model.runtime == ONNX_RUNTIME else model.open(HostModel(job.deployment))
            )
            outputs = [engine(arrays) for arrays in job.run.terminal.track(inputs, f'Running {model.runtime}')]
            result = judge.stage(self.after, model.runtime, model.precision, outputs)
            if onnx_outputs:
                result.versus_onnx = judge.against(onnx_outputs, model.precision)(outputs).summary
        result.type, result.rebuilt, result.model_files = (
            type(self).__name__,
            model.rebuilt,
            list(map(str, model.files)),
        )
        result.notes.append(_SCOPE)
        return result

    def _judge_rknn(
        self,
        job: Job,
        model: ConvertedModel,
        simulator: Simulator,
        judge: TensorJudge,
        prepared: Sequence[_Prepared],
        onnx_outputs: Outputs,
    ) -> StageResult:
        built, inputs = RknnModel(simulator.build), [one.inputs for one in prepared]
        given: Outputs = inputs
        if not model.host_normalises:
            host = HostModel(job.deployment, normalises=False)
            batches = (host.task.create_input(str(one.sample.path), job.deployment.input_shape)[0] for one in prepared)
            given = [_arrays(host.preprocess(batch)['inputs']) for batch in batches]
        fed = [[port.feed(array) for port, array in zip(built.ports, arrays)] for arrays in given]
        outputs = [built.infer(simulator, arrays) for arrays in job.run.terminal.track(fed, 'Running the simulator')]
        modules = dict(job.model.module.named_modules()).keys()
        rknn = RknnRun(built, simulator, inputs, onnx_outputs, fed, outputs, takes_bgr(job), modules)
        judge = judge.for_build(rknn, _calibrating_images(built, prepared))
        result = judge.rknn_stage(self.after, rknn)
        job.rknn_case = lambda samples: judge.case(rknn, [judge.samples.index(sample.name) for sample in samples])
        result.attachments += input_contract(built, inputs, takes_bgr=rknn.takes_bgr)
        return result


def _prepare(job: Job) -> list[_Prepared]:
    prepared, deployment = [], job.deployment
    preprocessor = getattr(job.model.module, 'data_preprocessor', None)
    for sample in job.run.terminal.track(job.samples, 'Preparing the images'):
        try:
            sample.read()
        except UnreadableImageError as error:
            job.skip(sample, error)
            continue
        data, tensors = deployment.task.create_input(
            str(sample.path), deployment.input_shape, data_preprocessor=preprocessor
        )
        prepared.append(_Prepared(sample, _arrays(tensors), data.get('data_samples')))
    return prepared


def _arrays(tensors: Any) -> list[np.ndarray]:
    return [tensor.cpu().numpy() for tensor in ([tensors] if isinstance(tensors, torch.Tensor) else tensors)]


def _forward(job: Job, rewritten: RewrittenModel, data_samples: Any, inputs: Arrays) -> list[np.ndarray]:
    if job.deployment.is_partitioned:
        return rewritten.forward(inputs, data_samples)
    # Other codebases have several inputs, or no metadata.
    with evaluating(rewritten.model):
        return run_module(rewritten.model, inputs, data_samples=copy.deepcopy(data_samples), mode='predict')


def _run_onnx(job: Job, model: ConvertedModel, inputs: Outputs, count: int) -> tuple[list[str], Outputs | None]:
    """Return the outputs' names, and the ONNX model's outputs where ONNX Runtime can run it."""
    names = job.deployment.ir_config.get('output_names') or []
    if model.onnx_file:
        try:
            engine = OnnxEngine(model.onnx_file)
            return engine.output_names, [engine(arrays) for arrays in job.run.terminal.track(inputs, 'Running ONNX')]
        except RunnerError as error:  # A graph for another backend can hold its own operators.
            if model.is_onnx_export or model.simulator:
                raise
            job.run.notice(f'There is no comparison with the ONNX model. {error}')
    return list(names) if len(names) == count else [f'output {index}' for index in range(count)], None


def _calibrating_images(built: RknnModel, prepared: Sequence[_Prepared]) -> set[int]:
    """Return the samples whose very picture is a calibration file, which the toolkit preprocesses in its own way."""
    files: list[Path] = [file for row in built.build.calibration for file in row if not is_array_file(file)]
    digests = {content_digest(ImageSample(file, file.name).read()) for file in files}
    return {index for index, one in enumerate(prepared) if digests and content_digest(one.sample.read()) in digests}
