"""What a detector's last stage hands over: the contract, and an ``infer.py`` that has been run."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from mmdeploy_parity.check.interfaces import ConvertedModel, Evidence
from mmdeploy_parity.compare.comparator import Criteria
from mmdeploy_parity.compare.detections import summarise
from mmdeploy_parity.compare.matching import compare_image
from mmdeploy_parity.detections import Detections
from mmdeploy_parity.errors import InputError, RunnerError, UnwritableError, log_error
from mmdeploy_parity.files import write_text
from mmdeploy_parity.models.onnx import OnnxEngine, load_graph, mmdeploy_operators, operator_library
from mmdeploy_parity.models.preprocessing import deployed_steps
from mmdeploy_parity.programs.from_configs.detector import last_clip, read_program
from mmdeploy_parity.programs.handout.script import Interface, contract, script
from mmdeploy_parity.programs.process import Entry, ProgramProcess, ProgramStoppedError
from mmdeploy_parity.programs.program import Program
from mmdeploy_parity.programs.reading import clipped
from mmdeploy_parity.report.text import plural
from mmdeploy_parity.results.explanation import Attachment
from mmdeploy_parity.runtimes.onnxruntime import OnnxModel
from mmdeploy_parity.runtimes.rknn.simulated import HostedModel
from mmdeploy_parity.samples.images import ImageSample
from mmdeploy_parity.samples.names import seeded_subset
from mmdeploy_parity.stages.job import Job
from mmdeploy_parity.store.cache import Receipt
from mmdeploy_parity.store.owner import OwnedFolder
from mmdeploy_parity.tasks.detection.task import DetectionTask

SCRIPT = 'infer.py'
CONTRACT_TITLE = 'Input and output contract'

_IMAGES_CHECKED = 8
_SECONDS = 600


class _WithheldError(Exception):
    """Says why there is no script."""


def hand_out(job: Job, evidence: Evidence[Detections]) -> list[Attachment]:
    model, deployment = evidence.converted.model, job.deployment
    try:
        program = read_program(deployment, job.model.module)
    except UnwritableError as error:
        withdraw_script(job)
        steps = [f'  {dict(step)}' for step in (*deployed_steps(deployment), _preprocessor(job))]
        text = '\n'.join(['Input, as mmdeploy makes it:', *steps, f'Outputs: {", ".join(_output_names(job, model))}'])
        withheld = f'Not written: there is no NumPy code here for {error}.'
        return [Attachment(title=CONTRACT_TITLE, text=text), Attachment(title=SCRIPT, text=withheld)]
    interface = _interface(job, model, program)
    try:
        handed = _Script(job, evidence, program, interface).hand_over(_folder_beside(job))
    except _WithheldError as error:
        withdraw_script(job)
        handed = Attachment(title=SCRIPT, text=f'Not written: {error}')
    return [Attachment(title=CONTRACT_TITLE, text=contract(program, interface)), handed]


def _preprocessor(job: Job) -> Mapping:
    return job.deployment.model_cfg.model.get('data_preprocessor') or {}


def _output_names(job: Job, model: ConvertedModel) -> list[str]:
    return list(model.output_names() or job.deployment.ir_config.get('output_names') or ())


def _interface(job: Job, model: ConvertedModel, program: Program) -> Interface:
    deployment = job.deployment
    port = model.built.ports[0] if isinstance(model, HostedModel) else None
    operators = mmdeploy_operators(load_graph(model.files[0], weights=False)) if isinstance(model, OnnxModel) else []
    clips_candidates = program.head is not None and program.head.clips
    return Interface(
        input=port.name if port else (deployment.ir_config.get('input_names') or ['input'])[0],
        outputs=_output_names(job, model),
        shape=(port.shape[3], port.shape[2]) if port else _fixed_shape(job, program),
        is_rknn=port is not None,
        chip_normalises=bool(port and port.normalises and program.feed.normalises),
        clip='canvas' if clips_candidates else last_clip(deployment, job.model.module, job.settings.accept),
        operators=operators,
        operator_library=operator_library() if operators else None,
    )


def _fixed_shape(job: Job, program: Program) -> tuple[int, int] | None:
    return program.feed.place(job.samples[0].read()).tensor if job.deployment.input_shape else None


def _folder_beside(job: Job) -> OwnedFolder | None:
    if job.work_dir is None:
        return None
    return OwnedFolder(job.work_dir.path, job.work_dir.private / 'script_written', job.run.files.inputs)


def withdraw_script(job: Job) -> None:
    """Take an earlier conversion's script away, which would load the new model and feed it as it fed the old."""
    folder = _folder_beside(job)
    if folder and folder.path / SCRIPT not in folder.inputs:
        folder.clear()


class _Script:
    def __init__(self, job: Job, evidence: Evidence[Detections], program: Program, interface: Interface):
        self._job = job
        self._evidence = evidence
        self._program = program
        self._interface = interface
        self._model = model = evidence.converted.model
        if not isinstance(model, (OnnxModel, HostedModel)):
            raise _WithheldError('there is code here only for ONNX Runtime and RKNN.')
        if not job.has_lasting_model:
            raise _WithheldError('give --model the partition that ships, not the whole export.')
        self._onnx_file = model.built.build.onnx_file if isinstance(model, HostedModel) else model.files[0]
        if isinstance(model, HostedModel):
            self._require_plain_build(model)

    def hand_over(self, beside: OwnedFolder | None) -> Attachment:
        """Check the script and write it, and return what the user should know about it."""
        files = self._job.run.files
        folder = beside if beside and self._can_hold(beside) else files
        if not self._can_hold(folder):
            raise _WithheldError(f'{folder.path / SCRIPT} is yours, or has been changed. Move it to get a new one.')
        source = self._source(folder.path)
        lines = [self._checked(source)]
        if folder.path / SCRIPT not in folder.inputs:
            folder.write_text(SCRIPT, source)
        if beside and folder is not beside:
            lines.append(f'The {SCRIPT} beside the model is yours, or is in use, and was left as it is.')
        if self._interface.is_rknn:
            lines.append("It ran with the ONNX model. Its call of the board's runtime has not been run.")
        if 'masks' in self._interface.outputs:
            lines.append('It gives boxes, and no masks.')
        path = str(folder.path / SCRIPT)
        return Attachment(title=SCRIPT, text='\n'.join([path, *lines]), path=path)

    def _can_hold(self, folder: OwnedFolder) -> bool:
        file = folder.path / SCRIPT
        if file in folder.inputs:  # As --app. It can stay if it is what would be written.
            return file.is_file() and file.read_bytes() == self._source(folder.path).encode('utf-8', 'replace')
        try:
            folder.require_free([SCRIPT])
        except InputError:
            return False
        return True

    def _source(self, folder: Path) -> str:
        models = [file.name if file.parent == folder else str(file) for file in (self._model.files[0], self._onnx_file)]
        threshold = self._evidence.comparator.criteria.score_threshold
        return script(self._program, self._interface, models, self._job.model.class_names, threshold)

    def _require_plain_build(self, model: HostedModel) -> None:
        port, feed = model.built.ports[0], self._program.feed
        if (model.built.build.build.get('rknn_batch_size') or 1) > 1:
            raise _WithheldError('there is no code here for a build with rknn_batch_size.')
        is_own = np.allclose(port.mean.ravel(), feed.mean) and np.allclose(port.std.ravel(), feed.std)
        if port.normalises and not is_own:
            raise _WithheldError("the build's mean_values and std_values are not the model's. Remove them.")

    def _checked(self, source: str) -> str:
        task = self._evidence.task
        receipt = task.receipt(self._evidence, source) if isinstance(task, DetectionTask) else Receipt(None)
        with self._job.run.terminal.step(f'Checking {SCRIPT}'):
            sentence = receipt.read() or self._check(source)
        receipt.write(sentence)
        return sentence

    def _check(self, source: str) -> str:
        """Run it as an application, in a process of its own, against mmdeploy's wrapper around the same file."""
        evidence = self._evidence
        threshold = evidence.comparator.criteria.score_threshold
        busy = [one for one in evidence.samples if (evidence.reference[one.name].scores >= threshold).any()]
        samples = seeded_subset(busy, _IMAGES_CHECKED)
        criteria = Criteria(score_threshold=threshold, rules=evidence.comparator.criteria.rules)
        with tempfile.TemporaryDirectory(prefix='mmdeploy_parity_') as scratch:
            file = Path(scratch, SCRIPT)
            write_text(file, source)
            try:
                with ProgramProcess(Entry(file, 'detect'), SCRIPT, _SECONDS, watches=False) as process:
                    found = [process.call(sample.path, str(self._onnx_file)).detections for sample in samples]
                expected = self._wrapped(samples)
            except (RunnerError, ProgramStoppedError) as error:
                log_error(error)
                raise _WithheldError(f'it could not be checked. {error}') from error
        pairs = zip(map(ImageSample.read, samples), expected, found)
        gap = summarise(
            (compare_image(clipped(a, image), clipped(b, image), criteria) for image, a, b in pairs), criteria
        )
        if gap.disagreeing or gap.non_finite_samples:
            raise _WithheldError(
                "it does not give the boxes of mmdeploy's wrapper, so it lacks a step of this pipeline."
            )
        if not gap.matched:
            raise _WithheldError('it cannot be checked on images without detections.')
        basis = f'{plural(gap.matched, "detection")} in {plural(len(samples), "image")}'
        return f"Checked as an application: it agrees with mmdeploy's wrapper on {basis}."

    def _wrapped(self, samples: list[ImageSample]) -> list[Detections]:
        evidence = self._evidence
        side = evidence.source if self._interface.is_rknn else evidence.converted
        if side:
            return [side.predictions[sample.name] for sample in samples]
        engine = OnnxEngine(self._onnx_file, evidence.task.output_names)
        return [evidence.task.predict(sample, engine) for sample in samples]
