"""What a model's raw outputs mean, as ``--task`` and ``--decode`` say."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mmdeploy_parity.compare.comparator import Comparator, Criteria
from mmdeploy_parity.compare.detections import DetectionComparator
from mmdeploy_parity.compare.kinds import TASK_COMPARATORS
from mmdeploy_parity.compare.measures.base import AmbiguousError, View
from mmdeploy_parity.compare.measures.keypoints import KEYS as KEYPOINT_KEYS
from mmdeploy_parity.compare.raw import Arrays, are_finite
from mmdeploy_parity.detections import Detections
from mmdeploy_parity.errors import InputError, MalformedOutputError, describe, suggest
from mmdeploy_parity.settings import Precision, Tolerance
from mmdeploy_parity.tasks.decoders import (
    DETECTION_KEYS,
    DETECTIONS,
    DecoderControl,
    load_decoder,
    read_detections,
    require_usual_form,
)

if TYPE_CHECKING:  # They need OpenCV or pycocotools, and `check_task` does not.
    from mmdeploy_parity.programs.feed import Feed
    from mmdeploy_parity.programs.program import Program
    from mmdeploy_parity.tasks.detection.accuracy import Scorer

TASKS = ('detection', *TASK_COMPARATORS)


def check_task_name(task: str | None, decode: object) -> None:
    if task is not None and task not in TASKS:
        raise InputError(f'There is no task {task!r}. {suggest(str(task), TASKS)}')
    if decode is not None and task is None:
        raise InputError(f'A decoder needs a task, which says what it returns: one of {", ".join(TASKS)}.')


class Meaning:
    """With no task, the outputs are only tensors.

    Args:
        program: A built-in decoder, with all that happens around it. It takes the place of ``decode``.

    Attributes:
        file: That of the decoder, where it came from one.
        unread: The positions of the outputs that the task's own decoder has passed over.
        control: Has seen some of the decoder's calls.
        feed: The way from an image to the model's input, if the samples are images that a program can be given.
        scorer: Computes mAP, if they have labels.
        score_threshold: The lowest score of a detection that the verdict covers, if that is not the default.
    """

    def __init__(self, task: str | None = None, decode: str | Callable | None = None, program: Program | None = None):
        check_task_name(task, decode)
        if task == 'detection' and decode is None and program is None:
            raise InputError(
                'Detection needs a decoder, --decode FILE.py:FUNCTION. '
                f'That function(outputs, image_shape) returns {DETECTIONS}.'
            )
        self.program = program
        self.feed: Feed | None = None
        self.scorer: Scorer | None = None
        self.score_threshold: float | None = None
        self.task = task
        self.file: Path | None = None
        self.unread: list[int] = []
        self.control = DecoderControl()
        self._unread_keys: set[str] = set()
        self._has_masks: bool | None = None
        if decode is not None and not callable(decode):
            self.file, decode = load_decoder(str(decode))
        self._decoder = decode

    @property
    def has_decoder(self) -> bool:
        return self._decoder is not None

    def comparator(
        self, precision: Precision, tolerance: Tolerance | None, score_threshold: float | None
    ) -> Comparator:
        """Return the comparator of the task's results."""
        criteria = Criteria(Tolerance.for_precision(precision, tolerance, task=self.task))
        if self.task == 'detection':
            given = (value for value in (score_threshold, self.score_threshold) if value is not None)
            rules = self.program.selection_rules if self.program else criteria.rules
            return DetectionComparator(
                replace(criteria, score_threshold=next(given, criteria.score_threshold), rules=rules)
            )
        return TASK_COMPARATORS[str(self.task)](criteria)

    def read(self, outputs: Arrays, view: View, *, is_reference: bool = False, decoder: Callable | None = None) -> Any:
        """Return the prediction that some outputs stand for, or raise `MalformedOutputError`.

        Args:
            decoder: Takes the place of its own, for one that also depends on the sample.
        """
        if self.task is None:
            return outputs
        decoder, is_finite = decoder or self._decoder, are_finite(*outputs)
        try:
            if self.program and view.image:
                return replace(
                    self.program.detect(outputs, view.image[::-1], keeps_suppressed=is_reference), finite=is_finite
                )
            if decoder is None:
                return self._read_usual(self.task, outputs, view)
            if self.task == 'detection':
                return replace(self._detect(decoder, outputs, view, is_reference), finite=is_finite)
            result = self._decode(decoder, outputs, view)
        except MalformedOutputError:
            if is_finite:
                raise
            # That the outputs are not finite says more than the decoder's stumbling over them.
            return Detections(finite=False) if self.task == 'detection' else outputs
        if outputs:
            self.control.watch(lambda others: self._decode(decoder, others, view), outputs)
        return [*result, *outputs]

    def own_detections(self, outputs: Arrays, image_shape: tuple[int, int]) -> Detections:
        """Return what the user's decoder finds, for an image of any height and width."""
        assert self._decoder
        return self._detections(self._decoder, outputs, View(image_shape))

    def not_checked(self) -> list[str]:
        keys = ', '.join(sorted(self._unread_keys))
        return [f'The keys of a result that {self.task} does not read: {keys}.'] if keys else []

    def _detect(self, decoder: Callable, outputs: Arrays, view: View, is_reference: bool) -> Detections:
        def arrays(others: Arrays) -> Arrays:
            found = self._detections(decoder, others, view)
            return [found.boxes, found.scores, found.labels]

        detections = self._detections(decoder, outputs, view, is_reference=is_reference)
        if not len(detections):
            return detections
        if self._has_masks is None:
            self._has_masks = detections.masks is not None
        if self._has_masks != (detections.masks is not None):
            raise MalformedOutputError('Some results have masks and others have none. Return them from both models.')
        if outputs:
            self.control.watch(arrays, outputs)
        return detections

    def _detections(self, decoder: Callable, outputs: Arrays, view: View, *, is_reference: bool = False) -> Detections:
        decoded = self._call(decoder, outputs, view)
        try:
            detections = read_detections(decoded)
            if is_reference:
                require_usual_form(detections, view.image)
        except (TypeError, ValueError) as error:
            raise MalformedOutputError(f'The decoder must return {DETECTIONS}, but {error}.') from error
        return detections

    def _decode(self, decoder: Callable, outputs: Arrays, view: View) -> Arrays:
        comparator, decoded = TASK_COMPARATORS[str(self.task)], self._call(decoder, outputs, view)
        try:
            return comparator.read_decoded(decoded, view)
        except (TypeError, ValueError) as error:
            raise MalformedOutputError(f'The decoder must return {comparator.accepts}, but {error}.') from error

    def _read_usual(self, task: str, outputs: Arrays, view: View) -> Arrays:
        comparator = TASK_COMPARATORS[task]
        advice = f'Add --decode FILE.py:FUNCTION, a function(outputs, image_shape) that returns {comparator.accepts}.'
        try:
            result, read = comparator.read_outputs(outputs, view)
        except AmbiguousError as error:
            raise MalformedOutputError(f'The outputs are ambiguous: {error}. {advice}') from error
        except ValueError as error:
            shapes = ', '.join(str(list(output.shape)) for output in outputs)
            raise MalformedOutputError(
                f'Outputs of the shapes {shapes} are not the usual ones for {task}. {advice}'
            ) from error
        self.unread = [position for position in range(len(outputs)) if position not in read]
        # A result that is made from the outputs, as a heatmap's peak is, can hide NaN in them.
        is_the_output = np.may_share_memory(result[0], outputs[read[0]])
        return result if is_the_output else [*result, *(outputs[position] for position in read)]

    def _call(self, decoder: Callable, outputs: Arrays, view: View) -> Any:
        try:
            with np.errstate(all='ignore'):
                decoded = decoder([output.copy() for output in outputs], view.image)
        except (Exception, SystemExit) as error:  # A decoder is code, and can raise anything.
            raise MalformedOutputError(f'The decoder raised {describe(error)}') from error
        if isinstance(decoded, Mapping):
            known = DETECTION_KEYS if self.task == 'detection' else KEYPOINT_KEYS
            self._unread_keys.update(str(key) for key in decoded if key not in known)
        return decoded
