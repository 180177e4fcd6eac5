"""The contract and ``infer.py`` for a model that has no configs."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from mmdeploy_parity.check.interfaces import Evidence
from mmdeploy_parity.check.run import Run
from mmdeploy_parity.errors import UnwritableError
from mmdeploy_parity.models.onnx import OnnxEngine
from mmdeploy_parity.programs.feed import Feed
from mmdeploy_parity.programs.from_description import task_program
from mmdeploy_parity.programs.handout.contract import contract
from mmdeploy_parity.programs.handout.detection_check import check_detections
from mmdeploy_parity.programs.handout.script import Script
from mmdeploy_parity.programs.handout.writer import IMAGES_CHECKED, Call, WithheldError, hand_over, withheld
from mmdeploy_parity.programs.program import Program
from mmdeploy_parity.programs.task_program import TaskProgram
from mmdeploy_parity.report.text import plural
from mmdeploy_parity.results.explanation import Attachment
from mmdeploy_parity.results.report import StageResult
from mmdeploy_parity.runtimes.interface import interface_of, scripted_files
from mmdeploy_parity.runtimes.rknn.stand_in.application import stand_in_for_script
from mmdeploy_parity.samples.names import seeded_subset
from mmdeploy_parity.store.owner import OwnedFolder
from mmdeploy_parity.tasks.tensors import TensorTask

_OTHER = 'the checked ONNX model'


def hand_out(run: Run, beside: OwnedFolder | None, result: StageResult, evidence: Evidence) -> None:
    """Add them to a stage's result, if its samples are images and it has a task."""
    task = evidence.task
    if isinstance(task, TensorTask) and task.meaning.task and task.meaning.feed:
        with run.guarding('The writing of infer.py', result.notes):
            result.attachments += _attachments(run, beside, task, task.meaning.feed, evidence)


def _attachments(
    run: Run, beside: OwnedFolder | None, task: TensorTask, feed: Feed, evidence: Evidence
) -> list[Attachment]:
    model, first = evidence.converted.model, evidence.samples[0]
    try:
        if task.meaning.has_decoder:
            raise UnwritableError('your own decoder')
        program = task.meaning.program or task_program(
            str(task.meaning.task), feed, task.reference_outputs(first), task.view(first)
        )
    except UnwritableError as error:
        return [withheld(error)]
    interface = replace(interface_of(model, feed, feed.place(first.read()).tensor), clip=_clip_of(program))
    try:
        script = Script(program, interface, *scripted_files(model, feed), run.report.class_names)
        check = partial(_check_arrays, script, evidence)
        if isinstance(program, Program):
            script = replace(script, score_threshold=evidence.comparator.criteria.score_threshold)
            check = partial(check_detections, script, evidence, _OTHER)
        handed = hand_over(script, check, run, beside, stand_in=stand_in_for_script(run, model))
    except WithheldError as error:
        handed = withheld(error)
    return [contract(program, interface), handed]


def _clip_of(program: Program | TaskProgram) -> str | None:
    return program.reading.clip if isinstance(program, Program) else None


def _check_arrays(script: Script, evidence: Evidence, call: Call) -> str:
    """The script must give what its reader makes of the outputs for the inputs that were checked."""
    program, samples = script.program, seeded_subset(evidence.samples, IMAGES_CHECKED)
    assert isinstance(program, TaskProgram)
    engine = OnnxEngine(script.onnx_file, script.interface.onnx_outputs)
    for sample in samples:
        place, settings = program.feed.place(sample.read()), dict(program.settings, score_threshold=0)
        due = program.read(engine(evidence.task.feed(sample)), settings, place.input_area, place.image)
        found = call(sample, [None] if script.kind == 'keypoints' else [], [])
        for key, array in (due if isinstance(due, dict) else dict(result=due)).items():
            # A tie can tip a few pixels of a label map.
            if found[key].shape != array.shape or np.isclose(found[key], array, 1e-3, 1e-3).mean() < 0.999:
                raise WithheldError(f'it does not give the results of {_OTHER}.')
    return f'Checked as an application: it agrees with {_OTHER} on {plural(len(samples), "image")}.'
