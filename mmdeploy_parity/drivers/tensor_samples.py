"""Turn a user's sample files into what the ONNX model takes and what the application feeds."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from mmdeploy_parity.check.run import Run
from mmdeploy_parity.errors import InputError, UnusableSampleError
from mmdeploy_parity.runners.engine import Arrays
from mmdeploy_parity.runtimes.rknn.toolkit.model import RknnModel
from mmdeploy_parity.runtimes.rknn.toolkit.ports import Port
from mmdeploy_parity.samples.arrays import ArraySample, find_samples, in_order, is_array_file, read_arrays, read_pixels
from mmdeploy_parity.samples.images import ImageSample
from mmdeploy_parity.tasks.tensors import TensorSample


class FileSamples:
    """The files of ``--inputs`` and ``--fed``. All are read once here, so that a bad one is refused before the build.

    Attributes:
        takes_bgr: The model's colour order, where the way in which the samples are read says it.
    """

    def __init__(self, run: Run, model: RknnModel, inputs: Sequence[str | Path], fed: Sequence[str | Path]):
        self._model = model
        given, passed = find_samples(inputs, model.input_names), find_samples(fed, model.input_names)
        run.files.inputs.add(file for sample in (*given, *passed) for file in sample.files)
        if passed:
            require_pairs(len(passed), len(given))
        self._passed = {sample.name: files for sample, files in zip(given, passed)}
        self._last: tuple[ArraySample, Arrays] | None = None
        self.samples = [TensorSample(one.name, partial(self._inputs, one), _picture(one)) for one in given]
        are_images = [not is_array_file(file) for sample in given for file in sample.files]
        if any(are_images):
            run.notice(
                "Images are read as RGB, stretched to the input's size and normalised by mean_values and std_values."
            )
        self.takes_bgr = False if all(are_images) else None
        unreadable = {}
        for sample in run.terminal.track(self.samples, 'Reading the samples'):
            try:
                sample.inputs()
                if passed:
                    check_fed(sample.name, self.fed(sample), model, run)
            except UnusableSampleError as error:
                unreadable[sample.name] = error.reason
        run.skip_some(self.samples, unreadable)

    def fed(self, sample: TensorSample) -> Arrays:
        return read_sample(self._passed[sample.name], self._model.ports, fed=True)

    def _inputs(self, sample: ArraySample) -> Arrays:
        # The rungs ask for the same sample in turn.
        if self._last is None or self._last[0] is not sample:
            arrays = read_sample(sample, self._model.calibration_ports)
            self._last = sample, check_inputs(sample.name, arrays, self._model.ports)
        return self._last[1]


def _picture(sample: ArraySample) -> ImageSample | None:
    is_image = len(sample.files) == 1 and not is_array_file(sample.files[0])
    return ImageSample(sample.files[0], sample.name) if is_image else None


def read_sample(sample: ArraySample, ports: Sequence[Port], *, fed: bool = False) -> list[np.ndarray]:
    """Return a sample's arrays in the order of the inputs. An image stands for its RGB pixels, fed raw."""
    if sample.files[0].suffix.lower() == '.npz':
        return in_order(read_arrays(sample.files[0]), [port.name for port in ports], sample.files[0])
    arrays = []
    for file, port in zip(sample.files, ports):
        if is_array_file(file):
            arrays += in_order(read_arrays(file), [port.name], file)
        else:
            pixels = read_pixels(file, port.shape)
            arrays.append(port.feed(pixels) if fed else port.normalise(pixels))
    return arrays


def check_inputs(name: str, arrays: Arrays, ports: Sequence[Port]) -> list[np.ndarray]:
    """Return a sample with the shapes and the types of the ONNX model's inputs."""
    checked = []
    for port, array in zip(ports, arrays):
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


def require_pairs(fed: int, samples: int) -> None:
    if fed != samples:
        raise InputError(f'The fed samples pair with the inputs by position, but there are {fed} for {samples}.')


def check_fed(name: str, arrays: Arrays, model: RknnModel, run: Run) -> None:
    """Refuse arrays that ``inference`` could not be called with."""
    for port, array in zip(model.ports, arrays):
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
