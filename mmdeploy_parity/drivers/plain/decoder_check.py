"""See whether a user's decoder undoes the resize that the images were given."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice

import numpy as np

from mmdeploy_parity.check.run import Run
from mmdeploy_parity.compare.boxes import corner_shift
from mmdeploy_parity.errors import RunnerError, log_error
from mmdeploy_parity.models.engine import Engine
from mmdeploy_parity.programs import wording
from mmdeploy_parity.programs.feed import Feed
from mmdeploy_parity.programs.model_input import ModelInput
from mmdeploy_parity.programs.reading import Reading
from mmdeploy_parity.samples.arrays import input_size
from mmdeploy_parity.tasks.meaning import Meaning
from mmdeploy_parity.tasks.tensors import TensorSample

_SAMPLES_TRIED = 4
# As a share of the image's longer edge. The ways to round a letterbox differ by far less.
_MISPLACED = 0.02


def warn_of_misplaced_boxes(
    run: Run, meaning: Meaning, engine: Engine, samples: Sequence[TensorSample], model_input: ModelInput
) -> None:
    """Both models' boxes would be off alike, so no verdict shows it. The pictures and mAP would be wrong."""
    for sample in islice(run.usable(samples), _SAMPLES_TRIED):
        feed = model_input.resizing(input_size(sample.inputs()[0].shape))
        try:
            shift = _shift(meaning, engine, sample, feed)
        except RunnerError as error:  # The check itself reports that.
            log_error(error)
            return
        if shift:
            run.notice(
                f'Your decoder puts the boxes of {sample.name} about {shift:.0f} px off their objects, so they are '
                f'drawn and scored in the wrong place. It must undo this: {wording.resizing(feed)}, and '
                f'{wording.padding(feed)}. If the model takes another resize, set model_input.resize.'
            )
            return


def _shift(meaning: Meaning, engine: Engine, sample: TensorSample, feed: Feed) -> float | None:
    """For an image of the input's own size, any decoder gives boxes in the input's pixels."""
    place, outputs = feed.place(sample.read()), engine(sample.inputs())
    in_input, in_image = (meaning.own_detections(outputs, size[::-1]) for size in (place.tensor, place.image))
    if feed.crop or not len(in_image) or not np.array_equal(in_input.scores, in_image.scores):
        return None
    due = Reading(clip='image').restore(in_input.boxes, place)
    shift = float(np.median(corner_shift(due, in_image.boxes.clip(0, place.image * 2))))
    return shift if shift > max(_MISPLACED * max(place.image), 2) else None
