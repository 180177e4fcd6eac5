"""Choose a job's stages, and run those that follow a step."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from mmdeploy.apis.core import PIPELINE_MANAGER

from mmdeploy_parity.check.conclude import without_outputs
from mmdeploy_parity.check.interfaces import ConvertedModel, Evidence
from mmdeploy_parity.errors import ConversionError, InputError, ToolkitError, suggest
from mmdeploy_parity.registry import STAGES
from mmdeploy_parity.results.report import StageResult
from mmdeploy_parity.runtimes.backend import Backend
from mmdeploy_parity.runtimes.rknn.simulated import HostedModel
from mmdeploy_parity.settings import StageSettings, Step
from mmdeploy_parity.stages import board, sdk
from mmdeploy_parity.stages.base import Stage
from mmdeploy_parity.stages.handout import hand_out
from mmdeploy_parity.stages.job import Job
from mmdeploy_parity.stages.parity import ParityStage, default_stage
from mmdeploy_parity.stages.shipped import ApplicationStage, ResultsStage, ShippedStage

# The stages for what ships, by the setting that asks for each.
_SHIPPED: dict[str, type[ShippedStage]] = dict(
    recorded=board.RecordedStage, sdk=sdk.SdkStage, app=ApplicationStage, results=ResultsStage
)


@PIPELINE_MANAGER.register_pipeline(is_multiprocess_available=False)
def run_parity_stage(stage: Stage, job: Job, model: ConvertedModel) -> StageResult:
    """Run one stage. As a pipeline of mmdeploy's, it takes input and output hooks like any other."""
    try:
        return stage.run(job, model)
    except InputError:
        raise
    except Exception as error:
        message, published = job.run.explain_error(error), job.run.open_result
        if published and published.verdict == 'fail':
            return published.model_copy(update=dict(notes=[*published.notes, f'The stage stopped early: {message}']))
        return without_outputs(stage.unjudged(model), message, crashed=True)


class Plan:
    """The stages of a job."""

    def __init__(self, job: Job, backend: Backend, steps: Sequence[Step] | None = None):
        """Take the stages from ``parity_config``, or else one after each of ``steps``."""
        self.job = job
        self.backend = backend
        deployment = job.deployment
        kind = default_stage(job)
        defaults = [StageSettings(type=kind.__name__, after=step) for step in steps or backend.default_steps]
        possible = {'to_backend', backend.step}
        if deployment.ir_config.get('type', 'onnx') == 'onnx':
            possible.add('torch2onnx')
        self.stages: list[Stage] = []
        for stage in map(_build_stage, job.settings.stages or defaults):
            if stage.after in possible:
                self.stages.append(stage)
            else:
                job.run.notice(f'The stage after {stage.after} is left out: {deployment.backend} has no such step.')
        if not self.stages:
            raise InputError(f"No stage of parity_config fits {deployment.backend}. Add one with after='to_backend'.")
        built_in = [stage for stage in self.stages if isinstance(stage, ParityStage)]
        for setting, shipped in _SHIPPED.items():
            if getattr(job.settings, setting):
                self.stages.append(shipped(built_in, kind(after='to_backend')))

    @property
    def steps(self) -> list[Step]:
        return list(dict.fromkeys(stage.after for stage in self.stages))

    @property
    def backend_steps(self) -> list[Step]:
        """The steps that follow the backend's conversion. For RKNN, both names mean that one step."""
        return [step for step in self.steps if step != 'torch2onnx']

    def keep_to(self, *, onnx: bool, backend: bool) -> None:
        """Leave out the stages whose model was not given."""
        steps = dict.fromkeys(stage.after for stage in self.stages if not isinstance(stage, ShippedStage))
        absent = [step for step in steps if not (onnx if step == 'torch2onnx' else backend)]
        self.stages = [stage for stage in self.stages if stage.after not in absent or isinstance(stage, ShippedStage)]
        if not self.stages:
            raise InputError(f'parity_config has stages only after {", ".join(absent)}, and --model has no such file.')
        for step in absent:
            self.job.run.notice(f'The stage after {step} is left out: --model has no file from that step.')

    def prepare(self) -> None:
        """Refuse bad input and give the warnings that need no export."""
        if self.job.settings.bundle:
            board.open_bundle(self.job)
            if not any(stage.after != 'torch2onnx' for stage in self._built_in):
                raise InputError('--bundle needs a stage after onnx2rknn. With check, give --model the .rknn file too.')
        with self.job.run.terminal.step('Loading the PyTorch model'):
            for stage in self.stages:
                stage.prepare(self.job)

    def run_after(self, steps: Sequence[Step], model: ConvertedModel) -> None:
        for file in model.files:
            self.job.run.depend_on('converted model', file, is_input=False)
        for stage in self._begin(steps):
            self.job.evidence = None if isinstance(stage, ParityStage) else self.job.evidence
            result = run_parity_stage(stage, self.job, model)
            if isinstance(stage, ParityStage) and self.job.evidence:
                result = self._with_handouts(result, stage, self.job.evidence)
            self.job.run.finish(result)

    def give_up(self, steps: Sequence[Step], model: ConvertedModel, reason: str, *, crashed: bool) -> None:
        """Record that the stages after ``steps`` have no model to run."""
        for stage in self._begin(steps):
            if isinstance(stage, ShippedStage) and not crashed:  # Its outputs come from elsewhere.
                self.job.run.finish(run_parity_stage(stage, self.job, model))
            else:
                self.job.run.finish(without_outputs(stage.unjudged(model), reason, crashed=crashed))

    @contextmanager
    def recording_a_crash(self, steps: Sequence[Step], model: ConvertedModel) -> Iterator[None]:
        """Make the stages after a conversion step inconclusive if that step crashes."""
        try:
            yield
        except (ConversionError, ToolkitError) as error:
            self.give_up(steps, model, self.job.run.explain_error(error), crashed=True)
            raise

    @property
    def _built_in(self) -> list[ParityStage]:
        """The built-in stages of the conversion, in the order of its steps."""
        stages = [stage for stage in self.stages if isinstance(stage, ParityStage)]
        return sorted(stages, key=lambda stage: stage.after != 'torch2onnx')

    def _with_handouts(self, result: StageResult, stage: ParityStage, evidence: Evidence) -> StageResult:
        """Add what the user needs to know, and to have, to call the model that ships."""
        job, model, result = self.job, evidence.converted.model, result.model_copy(deep=True)
        if job.dumps_info and not job.settings.sdk:
            result.not_checked.append(sdk.NOT_CHECKED)
        if job.support and [stage] == [other for other in self._built_in if other.task is job.support.task][-1:]:
            with job.run.guarding('The writing of infer.py', result.notes):
                result.attachments += [item.as_handout() for item in hand_out(job, evidence)]
        if job.settings.bundle and stage is self._built_in[-1] and isinstance(model, HostedModel):
            result.attachments.append(board.write_bundle(job, model, evidence).as_handout())
        return result

    def _begin(self, steps: Sequence[Step]) -> list[Stage]:
        stages = [stage for step in steps for stage in self.stages if stage.after == step]
        stages.sort(key=lambda stage: isinstance(stage, ShippedStage))
        self.job.run.begin_stages(stage.after for stage in stages)
        return stages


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
