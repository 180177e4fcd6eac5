"""The stage that judges a script: what it feeds its model, and the boxes that it draws."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from mmdeploy_parity.check.checker import Checker
from mmdeploy_parity.check.interfaces import ConvertedModel
from mmdeploy_parity.compare.raw import are_finite
from mmdeploy_parity.detections import Detections
from mmdeploy_parity.drivers.script.subject import Subject
from mmdeploy_parity.drivers.script.task import LOWEST_SCORE, Remarks, ScriptModel, ScriptTask
from mmdeploy_parity.drivers.simulate import judge_model
from mmdeploy_parity.explain.causes.application import AppResize
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.programs.feed import Feed, Placement
from mmdeploy_parity.programs.from_description import decoder_program
from mmdeploy_parity.programs.program import Program
from mmdeploy_parity.report.text import plural
from mmdeploy_parity.results.explanation import Attachment
from mmdeploy_parity.results.report import Limit
from mmdeploy_parity.runtimes.rknn.stand_in.served import ServedModel
from mmdeploy_parity.runtimes.script.boxes import DrawnBoxes
from mmdeploy_parity.runtimes.script.case import ScriptCase
from mmdeploy_parity.runtimes.script.drawings import Drawings, read_drawings
from mmdeploy_parity.runtimes.script.selection import FREE_SCORES, Scene
from mmdeploy_parity.tasks.tensors import OnnxTask, TensorSample

_OTHER_WAYS = 'Give its function as --app FILE.py:FUNCTION, or a COCO file of its results as --results.'


class ScriptStage:
    """Judges a script whose feed has been traced back to its images.

    Args:
        others: The names of the script's other models.
        is_cut_short: Whether it was stopped or has failed, so that it may not have drawn on its last image.
    """

    def __init__(
        self,
        subject: Subject,
        limits: Sequence[Limit],
        others: Sequence[str],
        attachments: Sequence[Attachment],
        *,
        is_cut_short: bool,
    ):
        assert subject.inputs and subject.inputs.first
        self._subject, self._inputs, self._origin = subject, subject.inputs, subject.inputs.first.origin
        self._attachments, self._is_cut_short = attachments, is_cut_short
        self._remarks = Remarks(list(limits), [f"The script's other models: {', '.join(others)}."] * bool(others))
        self._task_for = cache(self._task_with)

    def judge(self, checker: Checker, shipped: ConvertedModel) -> None:
        subject, samples = self._subject, self._subject.fed_samples
        read_lines = next(iter(self._origin.pictures.values())).lines
        run, is_own_model = self._engine()
        case = ScriptCase(subject.calls, subject.feeding, run, self._decode, self._candidates, read_lines)
        self._remark_on_feed()
        with subject.run.terminal.step('Reading the boxes that the script has drawn'):
            samples = self._add_boxes(case, samples) if is_own_model else samples
        self._remarks.not_checked += shipped.not_checked()[:1]
        fitted = Checker(
            ScriptTask(case, subject.task, subject.settings.accept), samples, subject.run, subject.settings
        )
        model = ScriptModel(case, shipped, self._remarks, self._attachments)
        judge_model(fitted.branch('script', samples), model, 'to_backend', notes=self._remarks.notes)

    def _engine(self) -> tuple[Callable[[Arrays], Arrays], bool]:
        """Return the model from fed arrays to outputs, and whether it is the one that the script has run."""
        model, inputs, plain = self._subject.model, self._inputs, self._subject.plain

        def in_onnx_runtime(fed: Arrays) -> Arrays:
            return plain.engine(inputs.seen(fed))

        def in_simulator(fed: Arrays) -> Arrays:
            assert isinstance(model, ServedModel)
            return plain.built.join(model.infer(fed, inputs.calls[0].options))

        if isinstance(model, Path):
            return in_onnx_runtime, True
        if all(are_finite(*in_simulator(self._subject.feeding.fed(call, ()))) for call in inputs.calls):
            return in_simulator, True
        self._remarks.notes.append(
            'The RKNN model gives NaN or infinity on the right feed, so the ONNX model stood in.'
        )
        self._remarks.not_checked.append("The script's post-processing: the model gives it no usable outputs.")
        return in_onnx_runtime, False

    def _task_with(self, resizing: Feed) -> OnnxTask:
        subject, meaning = self._subject, copy(self._subject.plain.meaning)
        meaning.program = meaning.program and replace(meaning.program, feed=resizing)
        return OnnxTask(subject.source, subject.plain.engine, meaning, takes_bgr=None)

    def _decode(self, sample: TensorSample, outputs: Arrays, resizing: Feed) -> Any:
        assert sample.placement
        placed = replace(sample, placement=resizing.place_size(sample.placement.image))
        return self._task_for(resizing).decode(placed, outputs)

    def _program(self) -> Program:
        meaning, feed = self._subject.plain.meaning, self._origin.feed
        if meaning.program is None:
            shape = self._inputs.ports[0].shape[2:]
            return decoder_program(lambda outputs: meaning.own_detections(outputs, (shape[0], shape[1])), feed)
        head = meaning.program.head
        return replace(
            meaning.program, head=head and replace(head, settings=dict(head.settings, score_thr=LOWEST_SCORE))
        )

    def _candidates(self, sample: TensorSample, outputs: Arrays, resizing: Feed) -> tuple[Detections, Placement]:
        assert sample.placement
        place = resizing.place_size(sample.placement.image)
        return self._program().candidates(outputs, place), place

    def _remark_on_feed(self) -> None:
        subject, inputs, remarks = self._subject, self._inputs, self._remarks
        known, build = subject.plain.known, subject.first_build.build
        for slot, image in inputs.images.items():
            if not subject.knows_normalisation(slot):
                remarks.doubt(
                    'Nothing says which mean and std the model was trained on, so any would pass. State them, as in: '
                    '--model-input mean=0 std=255 channel_order=rgb'
                )
            if known.takes_bgr is None and image.is_bgr != build.reads_calibration_as_bgr(slot):
                order = 'BGR' if image.is_bgr else 'RGB'
                remarks.doubt(
                    f'It feeds {order}, and nothing says whether the model takes that. Add --model-input '
                    'channel_order=rgb, or bgr if it was trained on that.'
                )
        unstated = {'colour order': known.takes_bgr is None, 'resize': not subject.plain.knows_resize}
        if open_facts := [fact for fact, is_open in unstated.items() if is_open]:
            remarks.not_checked.append(f'The {" and ".join(open_facts)} that the model expects: add --model-input.')
        for slot in set(inputs.image_slots) - inputs.images.keys():
            remarks.doubt(f'What it feeds {inputs.ports[slot].name} is none of the images that it has read.')
        for name in subject.feeding.unknown:
            remarks.doubt(f'It changes the brightness or the colours of the images for {name} in some unknown way.')
        if AppResize.id in subject.feeding.evidence and 'resize' not in subject.plain.stated.model_fields_set:
            way = f'--model-input resize={self._origin.keys["resize"]}'
            subject.feeding.advice[AppResize.id] = f"If the model was trained in the script's way, add {way}."
        self._remark_on_calls()

    def _remark_on_calls(self) -> None:
        subject, inputs, remarks = self._subject, self._inputs, self._remarks
        calls = len(subject.observed.calls_of(subject.model))
        if inputs.left_out > len(inputs.calls):
            remarks.doubt(f'Only {len(inputs.calls)} of its {calls} calls feed one of the images that it has read.')
        if others := calls - len(inputs.calls):
            remarks.not_checked.append(
                f'{plural(others, "call")} with another shape, or with no image that it has read.'
            )
        if subject.observed.unrecorded:
            remarks.not_checked.append(f'{plural(subject.observed.unrecorded, "further call")}: raise --max-samples.')
        for port, shape in zip(inputs.graph_ports, inputs.calls[0].shapes):
            if shape != port.fed_shape:
                remarks.notes.append(
                    f'{port.name} is fed in the shape {list(shape)}, and was read as {list(port.fed_shape)}. '
                    'The plain simulator, and some releases of the runtime on a board, refuse any other shape.'
                )

    def _add_boxes(self, case: ScriptCase, samples: list[TensorSample]) -> list[TensorSample]:
        """Give the case the drawn boxes, if there are any, and return the samples on which the script is judged."""
        subject, origin, remarks = self._subject, self._origin, self._remarks
        drawings = read_drawings(
            subject.observed, {call: origin.pictures[call] for call in self._inputs.calls}, origin.feed
        )
        if reason := self._why_no_boxes(drawings):
            remarks.not_checked.insert(0, f"The script's post-processing: {reason}")
            return samples
        drawn_on = [number for number, sample in enumerate(samples) if subject.calls[sample.name] in drawings.boxes]
        last = drawn_on[-1] - (self._is_cut_short and len(drawn_on) > 1)
        judged, scenes = samples[drawn_on[0] : last + 1], {}
        for sample in judged:
            call = subject.calls[sample.name]
            scenes[sample.name] = self._scene(sample, case.run(call.fed), drawings)
        case.boxes = DrawnBoxes(scenes, self._program().reading.nms_iou)
        case.drawing_lines = drawings.lines
        self._remark_on_boxes(case.boxes, drawings, self._count_with_objects(case, samples, judged))
        return judged

    def _scene(self, sample: TensorSample, outputs: Arrays, drawings: Drawings) -> Scene:
        candidates, place = self._candidates(sample, outputs, self._origin.feed)
        drawn, is_ornament = drawings.on(self._subject.calls[sample.name])
        # Corners may be made whole numbers in the input's pixels, and again on the canvas.
        limit = round(drawings.coarseness + max(1, 1 / float(place.factor.min())), 2)
        # A decoder of the user's has cut at a score of its own, so the script may rightly draw more than it gives.
        return Scene(candidates, place, drawn, is_ornament | self._subject.plain.meaning.has_decoder, limit)

    def _count_with_objects(self, case: ScriptCase, samples: list[TensorSample], judged: list[TensorSample]) -> int:
        """Count the samples that are not judged although the model is sure of some object in them."""
        outputs = ((one, case.run(case.calls[one.name].fed)) for one in samples if one not in judged)
        return sum(
            self._candidates(*pair, self._origin.feed)[0].scores.max(initial=0) > FREE_SCORES for pair in outputs
        )

    def _why_no_boxes(self, drawings: Drawings) -> str:
        if self._subject.plain.meaning.task != 'detection':
            if drawings.boxes:
                return 'it draws boxes, but the outputs are in no known format. Add --task detection to see why.'
            return 'it draws no boxes, and what it prints is not read.'
        if not drawings.boxes:
            return f'it has drawn no rectangle on an image that it ran. Let it draw them. Or: {_OTHER_WAYS}'
        return '' if self._origin.is_placed else f'its resize is not known to the pixel. {_OTHER_WAYS}'

    def _remark_on_boxes(self, boxes: DrawnBoxes, drawings: Drawings, undrawn: int) -> None:
        remarks, rule, names = self._remarks, boxes.rule, self._subject.run.report.class_names
        scope = 'across classes' if rule.class_agnostic else 'within each class'
        nms = f', and its boxes fit an NMS {scope} at IoU {rule.nms_iou:g}' if rule.nms_iou < 1 else ''
        if boxes.is_understood:
            remarks.notes.append(f'The lowest score that it draws is {rule.lowest:.2f}{nms}. That is its own choice.')
        remarks.notes.append(f'A corner may be off by {boxes.limit:g} px, or more in a larger image.')
        remarks.not_checked.insert(0, 'The labels and scores that the script writes: only its boxes were read.')
        if rule.skipped:
            skipped = ', '.join(names[label] if label < len(names) else str(label) for label in sorted(rule.skipped))
            self._subject.run.notice(f'The script never draws these classes, which was taken to be meant: {skipped}.')
        if undrawn:
            remarks.not_checked.append(
                f'{plural(undrawn, "image")} with objects, before its first drawing or after its last.'
            )
        if drawings.strays:
            remarks.not_checked.append(f'{plural(drawings.strays, "rectangle")} on other images than it has run.')
