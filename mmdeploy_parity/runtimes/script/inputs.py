"""The calls that a script has made of one model, and its way from an image to each input."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np

from mmdeploy_parity.compare.control import spread_over
from mmdeploy_parity.programs.feed import Feed
from mmdeploy_parity.runtimes.rknn.explain.feed_reading import FeedReading, is_rescaled
from mmdeploy_parity.runtimes.rknn.toolkit.ports import Port
from mmdeploy_parity.runtimes.script.observed import Call, Picture
from mmdeploy_parity.runtimes.script.origin import Origin, find_origin

# The scale and the colour order of a feed are read off this many calls.
CALLS_READ = 8
# A mean or a std beyond this is meant for pixels from 0 to 255. None for values from 0 to 1 comes near.
_PIXEL_SCALE = 8


@dataclass(frozen=True)
class ImageInput:
    """How a script makes one input from its pictures.

    Attributes:
        seen_as: The input with the mean and std that the graph sees applied to the pixels, by the script or the build.
        feeds_pixels: Whether the script leaves the values as they are.
    """

    origin: Origin
    is_bgr: bool
    seen_as: Port
    feeds_pixels: bool


def most_usual(calls: Sequence[Call]) -> list[Call]:
    """Return the calls that have the commonest shapes and options."""
    forms = [repr((call.shapes, call.options)) for call in calls]
    usual = Counter(forms).most_common(1)[0][0] if forms else ''
    return [call for call, form in zip(calls, forms) if form == usual]


def is_for_pixels(port: Port) -> bool:
    """Tell whether an input's mean and std are meant for pixels from 0 to 255."""
    return bool(max(np.abs(port.mean).max(), port.std.max()) > _PIXEL_SCALE)


def in_nchw(port: Port) -> Port:
    """Return an input whose graph takes NHWC as if the runtime moved the axes, so that all images have one layout."""
    if not port.is_image or not port.has_channels_last_graph or port.channels_last:
        return port
    batch, height, width, channels = port.shape
    mean, std = (np.resize(values, (channels, 1, 1)) for values in (port.mean, port.std))
    return replace(port, shape=(batch, channels, height, width), mean=mean, std=std, channels_last=True, shapes=())


def pixels_of(picture: Picture, feed: Feed, channels: int, *, bgr: bool) -> np.ndarray:
    """Return a picture at the input's size, as NCHW."""
    pixels = feed.pixels(picture.image.read())
    if channels == 1:
        return cv2.cvtColor(pixels, cv2.COLOR_BGR2GRAY)[None, None]
    return (pixels if bgr else pixels[..., ::-1]).transpose(2, 0, 1)[None]


class ScriptInputs:
    """What a script has fed a model.

    Args:
        ports: The model's inputs, as the runtime reads them in these calls.

    Attributes:
        images: By position, the inputs that were traced back to pictures.
        calls: Those that are judged. Beside calls with pictures, one without is a warm-up and is left out.
        image_slots: The positions of all inputs that take one image at a time.
    """

    def __init__(self, calls: Sequence[Call], ports: Sequence[Port], pictures: Sequence[Picture]):
        self.graph_ports = [port.taking(array) for port, array in zip(ports, calls[0].fed)]
        self.ports = list(map(in_nchw, self.graph_ports))
        self.image_slots = [slot for slot, port in enumerate(self.ports) if _takes_one_image(port, calls[0].fed[slot])]
        found = {slot: find_origin(calls, slot, self.ports[slot].shape, pictures) for slot in self.image_slots}
        origins = {slot: origin for slot, origin in found.items() if origin}
        self.calls = [call for call in calls if all(call in origin.pictures for origin in origins.values())]
        read = {slot: self._read(slot, origin) for slot, origin in origins.items() if self.calls}
        self.images = {slot: image for slot, image in read.items() if image}
        self.calls = self.calls or list(calls)
        self.left_out = len(calls) - len(self.calls)

    @property
    def first(self) -> ImageInput | None:
        return next(iter(self.images.values()), None)

    def seen(self, fed: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return what the graph sees. Of a batch it is the first sample."""
        firsts = (array[: port.shape[0]] if port.shape else array for port, array in zip(self.graph_ports, fed))
        return [port.normalise(port.read(array)) for port, array in zip(self.graph_ports, firsts)]

    def own_model_input(self) -> dict[str, Any]:
        """Return the script's own way, in the keys of ``model_input``."""
        if self.first is None:
            return {}
        keys = dict(self.first.origin.keys, channel_order='bgr' if self.first.is_bgr else 'rgb')
        return dict(keys, mean=self.first.seen_as.mean.ravel().tolist(), std=self.first.seen_as.std.ravel().tolist())

    def _read(self, slot: int, origin: Origin) -> ImageInput | None:
        """Set the arrays beside plain RGB pixels, which shows their colour order and their scale."""
        port = self.ports[slot]
        plain = replace(port, mean=np.array(0.0), std=np.array(1.0), dtype=np.dtype(np.float32))
        calls = spread_over(self.calls, CALLS_READ)
        pixels = [[pixels_of(origin.pictures[call], origin.feed, port.shape[1], bgr=False)] for call in calls]
        reading = FeedReading([plain], pixels, [[call.fed[slot]] for call in calls])
        fit = reading.fits.get(0)
        if fit is None:
            return None
        if not is_rescaled(fit, reading.rights[0]):
            return ImageInput(origin, fit.flipped, port, feeds_pixels=True)
        seen_as = replace(port, mean=fit.gain * port.mean + fit.offset, std=fit.gain * port.std)
        return ImageInput(origin, fit.flipped, seen_as, feeds_pixels=False)


def _takes_one_image(port: Port, fed: np.ndarray) -> bool:
    shape = port.shape
    return (
        len(shape) == 4 and shape[0] == 1 and shape[1] in (1, 3) and min(shape[2:]) > 4 and fed.size == np.prod(shape)
    )
