"""Turn a user's sample files into what the ONNX model takes and what the application feeds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from mmdeploy_parity.check.run import Run
from mmdeploy_parity.drivers.every_shape import Shapes, at_every_shape, stretched
from mmdeploy_parity.errors import InputError, UnusableSampleError
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.programs.feed import Feed, Size
from mmdeploy_parity.programs.model_input import per_channel
from mmdeploy_parity.results.report import Limit
from mmdeploy_parity.runtimes.rknn.explain.feed_reading import FeedReading
from mmdeploy_parity.runtimes.rknn.toolkit.model import RknnModel
from mmdeploy_parity.runtimes.rknn.toolkit.ports import Port
from mmdeploy_parity.samples.arrays import (
    ArraySample,
    channel_axis,
    find_samples,
    in_order,
    input_size,
    is_array_file,
    read_arrays,
    read_pixels,
)
from mmdeploy_parity.samples.datasets import Annotations, find_dataset, lists_images
from mmdeploy_parity.samples.images import ImageSample
from mmdeploy_parity.store.spool import Mapped
from mmdeploy_parity.tasks.tensors import TensorSample

_UNSTATED_COLOURS = (
    'Your program feeds {order}, and nothing says whether the model takes that. Set model_input.channel_order in the '
    'settings.'
)


@dataclass(frozen=True)
class Inputs:
    """What ``--inputs`` names, and the labels of a COCO file among it."""

    sources: Sequence[str | Path]
    samples: Sequence[ArraySample]
    annotations: Annotations | None = None

    @classmethod
    def find(cls, sources: Sequence[str | Path], names: Sequence[str], image_root: Path | None = None) -> Inputs:
        """Expand files, folders and patterns for a model with these inputs, and lists and COCO files of images."""
        if not any(map(lists_images, sources)):
            return cls(sources, find_samples(sources, names))
        if len(names) > 1:
            raise InputError(f'A list of images serves a model with one input, and this one has {len(names)}.')
        dataset = find_dataset(sources, image_root)
        return cls(sources, [ArraySample(image.name, [image.path]) for image in dataset.samples], dataset.annotations)

    @property
    def are_pictures(self) -> bool:
        """Whether each sample is one image."""
        return all(map(_picture, self.samples))


class FileSamples:
    """The files of ``--inputs`` and ``--fed``. All are read once here, so that a bad one is refused before the build.

    Args:
        warns: Whether to say what is assumed about images.

    Attributes:
        takes_bgr: The colour order in which the samples are read, if they are all images.
        doubts: What had to be assumed, and keeps the model from a pass.
    """

    def __init__(self, run: Run, model: RknnModel, inputs: Inputs, fed: Sequence[str | Path], *, warns: bool = True):
        self._model, stated = model, model.build.model_input
        given, passed = inputs.samples, find_samples(fed, model.input_names)
        run.files.inputs.add(file for sample in (*given, *passed) for file in sample.files)
        if passed:
            require_pairs(len(passed), len(given))
        self._given = {sample.name: sample for sample in given}
        self._passed = {sample.name: files for sample, files in zip(given, passed)}
        self._last: tuple[object, Arrays] | None = None
        self._resizing = stated.resizing
        # Whoever has the toolkit turn the calibration images round has a model that takes BGR.
        self._bgr = model.build.reads_calibration_as_bgr(0) if stated.takes_bgr is None else stated.takes_bgr
        self.doubts: list[Limit] = []
        self.samples = self._read_all(run)
        self.takes_bgr = self._settle_colours(run, warns)
        if model.build.config.get('dynamic_input'):
            usable = run.usable(self.samples)
            skipped = [sample for sample in self.samples if sample not in usable]
            self.samples = [*at_every_shape(usable, model.shapes, run, self._resized), *skipped]

    @property
    def feed(self) -> Feed | None:
        """The way from an image to the input, if that is one colour image in NCHW at one size."""
        port, *others = self._model.trained_ports
        if others or self.takes_bgr is None or port.shapes or port.shape[:2] != (1, 3):
            return None
        colours = dict(rgb=not self._bgr, mean=per_channel(port.mean), std=per_channel(port.std))
        return replace(self._resizing(input_size(port.shape)), **colours)  # type: ignore[arg-type]

    def _settle_colours(self, run: Run, warns: bool) -> bool | None:
        """Warn of what is assumed about images. If all samples are images, return whether they are read as BGR."""
        stated = self._model.build.model_input
        are_images = [not is_array_file(file) for sample in self._given.values() for file in sample.files]
        if all(are_images) and self._passed and stated.takes_bgr is None:
            self._follow_fed_colours(run.usable(self.samples))
        if warns and any(are_images) and (stated.takes_bgr is None or not stated.states_normalisation):
            source = 'model_input' if stated.states_normalisation else 'mean_values and std_values'
            run.notice(
                f'Images are read as {self._order} and normalised by {source}, so a mistake there cancels out. '
                'State what the model was trained on as model_input in the settings, or with --model-input.'
            )
        return self._bgr if all(are_images) else None

    def fed(self, sample: TensorSample) -> Arrays:
        """Return what the application passes. It has passed nothing for a sample that was resized here."""
        if sample.name not in self._passed:
            return self._model.right_feed(sample.inputs())
        return self._read(self._passed[sample.name], self._model.ports, Port.feed)

    @property
    def _order(self) -> str:
        return 'BGR' if self._bgr else 'RGB'

    def _read_all(self, run: Run) -> list[TensorSample]:
        samples, unreadable = [], {}
        for files in run.terminal.track(list(self._given.values()), 'Reading the samples'):
            sample = TensorSample(files.name, partial(self._inputs, files, self._model.shapes[0]), _picture(files))
            try:
                shapes = self._model.shapes[0]
                if self._passed:
                    fed = self.fed(sample)
                    check_fed(sample.name, fed, self._model, run)
                    shapes = tuple(port.taking(array).shape for port, array in zip(self._model.ports, fed))
                sample = self._sample(files, shapes)
                sample.inputs()
            except UnusableSampleError as error:
                unreadable[sample.name] = error.reason
            samples.append(sample)
        run.skip_some(samples, unreadable)
        return samples

    def _sample(self, files: ArraySample, shapes: Shapes) -> TensorSample:
        """Return a sample whose images are read at these shapes."""
        picture = _picture(files)
        if picture is None or channel_axis(shapes[0]) is None or self._model.build.model_input.resize == 'stretch':
            return TensorSample(files.name, partial(self._inputs, files, shapes), picture)
        place = self._resizing(input_size(shapes[0])).place(picture.read())
        return TensorSample(files.name, partial(self._inputs, files, shapes), picture, place)

    def _resized(self, sample: TensorSample, shapes: Shapes) -> TensorSample:
        return stretched(self._sample(self._given[sample.name], shapes), shapes)

    def _follow_fed_colours(self, samples: Sequence[TensorSample]) -> None:
        """Read images in the order that the application feeds. A mere assumption must not convict it."""
        inputs = Mapped(lambda sample: sample.inputs(), samples)
        reading = FeedReading(self._model.at(inputs[0]).ports, inputs, Mapped(self.fed, samples))
        if any(fit.flipped for fit in reading.fits.values()):
            self._bgr, self._last = not self._bgr, None
            self.doubts.append(Limit(verdict='inconclusive', reason=_UNSTATED_COLOURS.format(order=self._order)))

    def _inputs(self, files: ArraySample, shapes: Shapes) -> Arrays:
        # The runners ask for the same sample in turn.
        if self._last is None or self._last[0] != (files, shapes):
            arrays = self._read(files, list(map(Port.at, self._model.trained_ports, shapes)), Port.normalise)
            self._last = (files, shapes), check_inputs(files.name, arrays, self._model.ports)
        return self._last[1]

    def _read(
        self, sample: ArraySample, ports: Sequence[Port], from_pixels: Callable[[Port, np.ndarray], np.ndarray]
    ) -> list[np.ndarray]:
        """Return a sample's arrays in the order of the inputs."""
        if sample.files[0].suffix.lower() == '.npz':
            return in_order(read_arrays(sample.files[0]), [port.name for port in ports], sample.files[0])
        arrays = []
        for file, port in zip(sample.files, ports):
            if is_array_file(file):
                arrays += in_order(read_arrays(file), [port.name], file)
            else:
                arrays.append(from_pixels(port, read_pixels(file, port.shape, bgr=self._bgr, resize=self._resize)))
        return arrays

    def _resize(self, picture: np.ndarray, size: Size) -> np.ndarray:
        return self._resizing(size).pixels(picture)


def _picture(sample: ArraySample) -> ImageSample | None:
    is_image = len(sample.files) == 1 and not is_array_file(sample.files[0])
    return ImageSample(sample.files[0], sample.name) if is_image else None


def check_inputs(name: str, arrays: Arrays, ports: Sequence[Port]) -> list[np.ndarray]:
    """Return a sample with the shapes and the types of the ONNX model's inputs."""
    checked = []
    for listed, array in zip(ports, arrays):
        port = _at_size_of(listed, array)
        if port.shape not in (array.shape, (1, *array.shape)):
            raise InputError(
                f'{name}: {port.name} has the shape {list(array.shape)}, but the ONNX model takes {list(port.shape)}. '
                'The inputs are what the ONNX model takes; what the application passes to RKNN belongs under --fed.'
            )
        with np.errstate(all='ignore'):
            cast = array.astype(port.dtype).reshape(port.shape)
        if not np.isfinite(array).all() or not np.isfinite(cast).all():
            raise InputError(f'{name}: {port.name} holds NaN or infinity. Check the code that made the sample.')
        if port.dtype.kind != 'f' and not np.array_equal(cast.ravel(), array.ravel()):
            raise InputError(f'{name}: {port.name} holds values that its type, {port.dtype}, cannot.')
        checked.append(cast)
    return checked


def _at_size_of(port: Port, array: np.ndarray) -> Port:
    """Return an input of ``dynamic_input`` at a sample's own size. The sample is resized later if it has to be."""
    shape = array.shape if array.ndim == len(port.shape) else (1, *array.shape)
    if not (port.shapes and array.size and len(shape) == len(port.shape)):
        return port
    axis = channel_axis(port.shape)
    return port if axis and shape[axis] != port.shape[axis] else port.at(shape)


def require_pairs(fed: int, samples: int) -> None:
    if fed != samples:
        raise InputError(f'The fed samples pair with the inputs by position, but there are {fed} for {samples}.')


def check_fed(name: str, arrays: Arrays, model: RknnModel, run: Run) -> None:
    """Refuse arrays that ``inference`` could not be called with."""
    for port, array in zip(map(Port.taking, model.ports, arrays), arrays):
        if array.size != np.prod(port.shape):
            swapped = sorted(other.size for other in arrays) == sorted(np.prod(one.shape) for one in model.ports)
            raise InputError(
                f'What is fed for {name} has the shape {list(array.shape)} as {port.name}, but inference takes '
                f'{list(port.fed_shape)}.{" The inputs seem to be swapped (input_order)." if swapped else ""}'
            )
        if array.dtype == np.float64:
            raise InputError(
                f'What is fed for {name} is float64, for which inference returns None. Feed float32 or uint8.'
            )
        if port.fed_shape not in (array.shape, (1, *array.shape)):
            run.notice(
                f'{port.name} is fed in the shape {list(array.shape)}, which the simulator refuses. Its memory '
                f'was read as {list(port.fed_shape)}, as from a plain buffer.'
            )
