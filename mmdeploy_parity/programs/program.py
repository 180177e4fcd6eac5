"""What happens around a detector: how its input is made, and how its outputs become detections."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mmdeploy_parity.detections import Detections, Mask
from mmdeploy_parity.errors import MalformedOutputError
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.programs.feed import Feed, Placement, Size
from mmdeploy_parity.programs.instances import keypoints_in_image, mask_from_prototypes
from mmdeploy_parity.programs.reading import Reading
from mmdeploy_parity.results.detections import SelectionRules


@dataclass(frozen=True)
class RawHead:
    """The decoding of a model that stops short of detections.

    Attributes:
        settings: The decoder's second argument.
        clips: Whether candidates are clipped to the canvas before NMS.
        min_size: A candidate's edges must be longer, in the image's pixels.
        layout: What the outputs hold, in words.
    """

    decode: Callable[[list, dict], tuple]
    settings: dict[str, Any]
    clips: bool
    min_size: float | None
    layout: str


@dataclass(frozen=True)
class Program:
    """All that happens around the model. With no ``head``, its first two outputs are ``dets`` and ``labels``."""

    feed: Feed
    reading: Reading
    head: RawHead | None = None

    @property
    def selection_rules(self) -> SelectionRules:
        floor, reading = self.head.settings.get('score_thr', 0) if self.head else 0, self.reading
        return SelectionRules(score_floor=floor, max_count=reading.max_count, nms_iou=reading.nms_iou)

    def with_reading(self, **changes: Any) -> Program:
        return replace(self, reading=replace(self.reading, **changes))

    def candidates(self, outputs: Arrays, place: Placement) -> Detections:
        """Return the boxes that outputs hold, in the pixels of the model's input."""
        found = self._decode(outputs)[0]
        if self.head and self.head.clips:
            found = replace(found, boxes=found.boxes.clip(0, place.canvas * 2))
        if self.head is None or self.head.min_size is None:
            return found
        edges = (found.boxes[:, 2:] - found.boxes[:, :2]) / place.factor
        return found.take(np.flatnonzero(edges.min(axis=1) > self.head.min_size))

    def detect(self, outputs: Arrays, image_size: Size, *, keeps_suppressed: bool = False) -> Detections:
        """Return the detections in the image's pixels, with the masks or the keypoints that a YOLO model gives."""
        place, (candidates, further) = self.feed.place_size(image_size), self._decode(outputs)
        restored = replace(candidates, boxes=self.reading.restore(candidates.boxes, place))
        with np.errstate(all='ignore'):  # Outputs that are not finite fail by themselves.
            kept = self.reading.select(candidates)
        found = restored.take(kept)
        if keeps_suppressed:
            found = replace(found, suppressed=restored.take(np.setdiff1d(np.arange(len(restored)), kept)))
        settings, offset = self.head.settings if self.head else {}, np.array(place.offset)
        if 'keypoints' in settings:
            return replace(found, keypoints=keypoints_in_image(further[0][kept], settings, place.factor, offset))
        if 'prototypes' not in settings:
            return found
        prototypes, pairs = outputs[settings['prototypes']][0], zip(further[0][kept], found.boxes)
        patches = (mask_from_prototypes(prototypes, row, box, place.input_area, image_size) for row, box in pairs)
        return replace(found, masks=tuple(_as_mask(patch, image_size[1]) for patch in patches))

    def _decode(self, outputs: Arrays) -> tuple[Detections, list[np.ndarray]]:
        try:
            if self.head is None:
                dets, labels = outputs[0][0], outputs[1][0]
                real = dets[:, 4] > 0
                return Detections(dets[real, :4], dets[real, 4], labels[real].astype(np.int64)), []
            with np.errstate(all='ignore'):
                boxes, scores, labels, *further = self.head.decode(list(outputs), self.head.settings)
        except (IndexError, ValueError) as error:
            raise MalformedOutputError(f'The outputs are not those of this model ({error}).') from error
        return Detections(boxes, scores, labels), further


@dataclass(frozen=True)
class CorrectPrograms:
    """The programs around one model that have no fault.

    Attributes:
        deployed: It does what the task's own feed and decoder do.
        other_feed: That of the reference, where it is another. A program that sides with it has no fault either.
        other_readings: Changes of the reading that are just as right, such as a clip that the reference makes.
        accepted_clip: What the reference clips its boxes to, if an accepted cause changes that.
    """

    deployed: Program
    other_feed: Feed | None = None
    other_readings: Sequence[Mapping[str, Any]] = ()
    accepted_clip: Mapping[str, Any] | None = None

    def with_each_reading(self, programs: Sequence[Program]) -> list[Program]:
        varied = [read_otherwise(program, changes) for changes in self.other_readings for program in programs]
        return list({(one.feed, one.reading): one for one in (*varied, *programs)}.values())


def read_otherwise(program: Program, changes: Mapping[str, Any]) -> Program:
    """Change a program's reading. Without padding, a clip to the canvas is one to the image."""
    is_image = changes.get('clip') == 'canvas' and program.feed.colour is None
    return program.with_reading(**{**changes, 'clip': 'image'} if is_image else changes)


def _as_mask(patch: tuple, image_height: int) -> Mask:
    """Return a part of an image's mask as the whole, without making the whole bitmap."""
    left, top, pixels = patch
    columns, rows = np.nonzero(np.diff(np.pad(pixels, ((1, 1), (0, 0))), axis=0).T)
    return Mask((columns + left) * image_height + rows + top)
