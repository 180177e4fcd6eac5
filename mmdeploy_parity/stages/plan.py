"""Choose a job's stages, and run those that follow a step."""

from __future__ import annotations

import inspect
from collections.abc import Sequence

from mmdeploy.apis.core import PIPELINE_MANAGER

from mmdeploy_parity.errors import InputError, suggest
from mmdeploy_parity.registry import STAGES
from mmdeploy_parity.results.report import StageResult
from mmdeploy_parity.runners.deployment import Deployment
from mmdeploy_parity.settings import StageSettings, Step
from mmdeploy_parity.stages import detection, tensor_parity  # noqa: F401 - they register their stages
from mmdeploy_parity.stages.base import ONNX_RUNTIME, ConvertedModel, Stage
from mmdeploy_parity.stages.job import Job

# The other backends' rewriters put operators into the graph that ONNX Runtime does not have.
_STANDARD_ONNX_BACKENDS = (ONNX_RUNTIME, 'rknn')


@PIPELINE_MANAGER.register_pipeline(is_multiprocess_available=False)
def run_parity_stage(stage: Stage, job: Job, model: ConvertedModel) -> StageResult:
    """Run one stage. As a pipeline of mmdeploy's, it takes input and output hooks like any other."""
    try:
        return stage.run(job, model)
    except InputError:
        raise
    except Exception as error:
        message = job.run.explain_error(error)
        return stage.result(model, 'inconclusive', message, error=message)


class Plan:
    """The stages of a job."""

    def __init__(self, job: Job, steps: Sequence[Step] | None = None):
        """Take the stages from ``parity_config``, or else one after each of ``steps``."""
        self.job = job
        deployment = job.deployment
        kind = 'DetectionParity' if deployment.is_detector else 'TensorParity'
        entries = job.settings.stages or [
            StageSettings(type=kind, after=step) for step in steps or _default_steps(deployment)
        ]
        self.stages = []
        for stage in map(_build_stage, entries):
            if stage.after in _possible_steps(deployment):
                self.stages.append(stage)
            else:
                job.run.notice(f'The stage after {stage.after} is left out: {deployment.backend} has no such step.')
        if not self.stages:
            raise InputError(f"No stage of parity_config fits {deployment.backend}. Add one with after='to_backend'.")

    @property
    def steps(self) -> list[Step]:
        return list(dict.fromkeys(stage.after for stage in self.stages))

    @property
    def backend_steps(self) -> list[Step]:
        """The steps that follow the backend's conversion. For RKNN, both names mean that one step."""
        return [step for step in self.steps if step != 'torch2onnx']

    def keep_to(self, *, onnx: bool, backend: bool) -> None:
        """Leave out the stages whose model was not given."""
        absent = [step for step in self.steps if not (onnx if step == 'torch2onnx' else backend)]
        self.stages = [stage for stage in self.stages if stage.after not in absent]
        if not self.stages:
            raise InputError(f'parity_config has stages only after {", ".join(absent)}, and --model has no such file.')
        for step in absent:
            self.job.run.notice(f'The stage after {step} is left out: --model has no file from that step.')

    def prepare(self) -> None:
        """Refuse bad input and give the warnings that need no export."""
        with self.job.run.terminal.step('Loading the PyTorch model'):
            for stage in self.stages:
                stage.prepare(self.job)

    def run_after(self, steps: Sequence[Step], model: ConvertedModel) -> None:
        for file in model.files:
            self.job.run.depend_on('converted model', file)
        for step in steps:
            stages = [stage for stage in self.stages if stage.after == step]
            self.job.run.finish(step, [run_parity_stage(stage, self.job, model) for stage in stages])

    def give_up(self, steps: Sequence[Step], model: ConvertedModel, reason: str, *, crashed: bool) -> None:
        """Record that the stages after ``steps`` have no model to run."""
        for step in steps:
            results = [
                stage.result(model, 'inconclusive', reason, error=reason if crashed else None)
                for stage in self.stages
                if stage.after == step
            ]
            self.job.run.finish(step, results)


def _possible_steps(deployment: Deployment) -> list[Step]:
    steps: list[Step] = ['to_backend']
    if deployment.ir_config.get('type', 'onnx') == 'onnx':
        steps.append('torch2onnx')
    if deployment.backend == 'rknn':
        steps.append('onnx2rknn')
    return steps


def _default_steps(deployment: Deployment) -> list[Step]:
    steps: list[Step] = ['torch2onnx'] if deployment.backend in _STANDARD_ONNX_BACKENDS else []
    if deployment.backend == 'rknn':
        steps.append('onnx2rknn')
    elif deployment.backend != ONNX_RUNTIME or deployment.backend_precision != 'fp32':
        steps.append('to_backend')
    return steps


def _build_stage(entry: StageSettings) -> Stage:
    kind = STAGES.module_dict.get(entry.type)
    if kind is None:
        raise InputError(
            f'parity_config.stages: there is no stage {entry.type!r}. {suggest(entry.type, STAGES.module_dict)}'
        )
    options = entry.model_extra or {}
    parameters = inspect.signature(kind).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for key in options.keys() - parameters.keys():
            raise InputError(f'parity_config.stages: {entry.type} has no setting {key!r}. {suggest(key, parameters)}')
    return kind(after=entry.after, tolerance=entry.tolerance, **options)
