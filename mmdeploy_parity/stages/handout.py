"""What a conversion's last stage hands over: the contract, and an ``infer.py`` that has been run."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from mmdeploy_parity.check.interfaces import ConvertedModel, Evidence
from mmdeploy_parity.errors import UnwritableError
from mmdeploy_parity.models.preprocessing import Steps, deployed_steps
from mmdeploy_parity.programs.feed import Feed
from mmdeploy_parity.programs.from_configs.codebases import PROGRAM_READERS
from mmdeploy_parity.programs.from_configs.detector import last_clip, mask_threshold, read_program
from mmdeploy_parity.programs.handout.contract import CONTRACT_TITLE, contract
from mmdeploy_parity.programs.handout.detection_check import check_detections, onnx_predictions
from mmdeploy_parity.programs.handout.interface import Interface
from mmdeploy_parity.programs.handout.script import Script
from mmdeploy_parity.programs.handout.writer import IMAGES_CHECKED, SCRIPT, Call, WithheldError, hand_over, withheld
from mmdeploy_parity.programs.program import Program
from mmdeploy_parity.programs.task_program import TaskProgram
from mmdeploy_parity.report.text import plural
from mmdeploy_parity.results.explanation import Attachment
from mmdeploy_parity.runtimes.interface import interface_of, scripted_files
from mmdeploy_parity.runtimes.rknn.stand_in.application import stand_in_for_script
from mmdeploy_parity.samples.names import seeded_subset
from mmdeploy_parity.stages.job import Job
from mmdeploy_parity.store.owner import OwnedFolder
from mmdeploy_parity.tasks.codebases.steps import Normalisation
from mmdeploy_parity.tasks.codebases.task import CodebaseTask
from mmdeploy_parity.tasks.detection.task import DetectionTask

_WRAPPER = "mmdeploy's wrapper"


def hand_out(job: Job, evidence: Evidence) -> list[Attachment]:
    model, task = evidence.converted.model, evidence.task
    try:
        program = _program(job)
    except UnwritableError as error:
        withdraw_script(job)
        return [_pipeline_as_contract(job, model), withheld(error)]
    interface = _interface(job, evidence, program)
    try:
        if not job.has_lasting_model:
            raise WithheldError('give --model the partition that ships, not the whole export.')
        script = Script(program, interface, *scripted_files(model, program.feed), job.model.class_names)
        if isinstance(task, DetectionTask):
            handed = _hand_over_detector(job, task, evidence, script)
        else:
            check, stand_in = partial(_check_results, script, evidence), stand_in_for_script(job.run, model)
            handed = hand_over(script, check, job.run, _folder_beside(job), stand_in=stand_in)
    except WithheldError as error:
        withdraw_script(job)
        handed = withheld(error)
    return [contract(program, interface), handed]


def withdraw_script(job: Job) -> None:
    """Take an earlier conversion's script away, which would load the new model and feed it as it fed the old."""
    folder = _folder_beside(job)
    if folder and folder.path / SCRIPT not in folder.inputs:
        folder.clear()


def _folder_beside(job: Job) -> OwnedFolder | None:
    if job.work_dir is None:
        return None
    return OwnedFolder(job.work_dir.path, job.work_dir.private / 'script_written', job.run.files.inputs)


def _steps(job: Job) -> Steps:
    task = job.codebase_task
    return task.codebase.fit_steps(task.codebase.wrapper_steps()) if task else deployed_steps(job.deployment)


def _program(job: Job) -> Program | TaskProgram:
    model = job.model.module
    if job.codebase_task is None:
        return read_program(job.deployment, model)
    own = Normalisation.of_preprocessor(model.data_preprocessor)
    read = PROGRAM_READERS[job.codebase_task.kind]
    return read(
        _steps(job), Feed(rgb=own.swaps, mean=own.mean, std=own.std), job.deployment.deploy_cfg.codebase_config, model
    )


def _pipeline_as_contract(job: Job, model: ConvertedModel) -> Attachment:
    preprocessor = job.deployment.model_cfg.model.get('data_preprocessor') or {}
    outputs = model.output_names() or _configured_interface(job).outputs
    lines = ['Input, as mmdeploy makes it:', *(f'  {dict(step)}' for step in (*_steps(job), preprocessor))]
    return Attachment(title=CONTRACT_TITLE, text='\n'.join([*lines, f'Outputs: {", ".join(outputs)}']))


def _configured_interface(job: Job) -> Interface:
    config = job.deployment.ir_config
    return Interface((config.get('input_names') or ['input'])[0], list(config.get('output_names') or ()), None)


def _interface(job: Job, evidence: Evidence, program: Program | TaskProgram) -> Interface:
    deployment, model = job.deployment, job.model.module
    height, width = evidence.task.feed(evidence.samples[0])[0].shape[2:]
    shape = (width, height) if deployment.input_shape else None
    interface = interface_of(evidence.converted.model, program.feed, shape, _configured_interface(job))
    if isinstance(program, TaskProgram):
        return interface
    clip = 'canvas' if program.head and program.head.clips else last_clip(deployment, model, job.settings.accept)
    has_masks = 'masks' in interface.outputs
    return replace(interface, clip=clip, mask_threshold=mask_threshold(deployment) if has_masks else None)


def _hand_over_detector(job: Job, task: DetectionTask, evidence: Evidence, script: Script) -> Attachment:
    """A script whose masks are not the wrapper's is still of use for its boxes."""
    script = replace(script, score_threshold=evidence.comparator.criteria.score_threshold)
    check = partial(check_detections, script, evidence, _WRAPPER)
    receipt, stand_in = partial(task.receipt, evidence), stand_in_for_script(job.run, evidence.converted.model)
    try:
        return hand_over(script, check, job.run, _folder_beside(job), receipt, stand_in=stand_in)
    except WithheldError:
        if script.interface.mask_threshold is None:
            raise
    boxes_only = replace(script, interface=replace(script.interface, mask_threshold=None))
    handed = _hand_over_detector(job, task, evidence, boxes_only)
    handed.text += '\nIt gives boxes, and no masks.'
    return handed


def _check_results(script: Script, evidence: Evidence, call: Call) -> str:
    task, samples = evidence.task, seeded_subset(evidence.samples, IMAGES_CHECKED)
    assert isinstance(task, CodebaseTask)
    found = {}
    for sample in samples:
        box = [task.codebase.boxes.get(sample.name)] if script.kind == 'keypoints' else []
        try:
            found[sample.name] = task.codebase.read_program(call(sample, box, []), sample)
        except ValueError as error:
            raise WithheldError(f'its result cannot be read, since {error}.') from error
    comparator = task.comparator(ConvertedModel(SCRIPT, 'fp32', []), None)
    if comparator.judge_experiment(list(found), onnx_predictions(script, evidence, samples), found).fails:
        raise WithheldError(f'it does not give the results of {_WRAPPER}, so it lacks a step of this pipeline.')
    return f'Checked as an application: it agrees with {_WRAPPER} on {plural(len(samples), comparator.sample_noun)}.'
