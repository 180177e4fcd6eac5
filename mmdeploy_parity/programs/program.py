"""What happens around a detector: how its input is made, and how its outputs become detections."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmdeploy_parity.detections import Detections
from mmdeploy_parity.errors import MalformedOutputError
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.programs.feed import Feed, Placement
from mmdeploy_parity.programs.reading import Reading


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

    def candidates(self, outputs: Arrays, place: Placement) -> Detections:
        """Return the boxes that outputs hold, in the pixels of the model's input."""
        try:
            if self.head is None:
                dets, labels = outputs[0][0], outputs[1][0]
                real = dets[:, 4] > 0
                return Detections(dets[real, :4], dets[real, 4], labels[real].astype(np.int64))
            boxes, scores, labels = self.head.decode(list(outputs), self.head.settings)
        except (IndexError, ValueError) as error:
            raise MalformedOutputError(f"The outputs are not those of this config's model ({error}).") from error
        if self.head.clips:
            boxes = boxes.clip(0, place.canvas * 2)
        found = Detections(boxes, scores, labels)
        if self.head.min_size is None:
            return found
        edges = (boxes[:, 2:] - boxes[:, :2]) * place.image / place.resized
        return found.take(np.flatnonzero(edges.min(axis=1) > self.head.min_size))
