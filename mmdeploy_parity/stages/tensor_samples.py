"""Turn a user's sample files into what the ONNX model takes and what the application feeds."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mmdeploy_parity.check.run import Run
from mmdeploy_parity.errors import InputError
from mmdeploy_parity.runtimes.rknn.toolkit.model import Arrays, RknnModel
from mmdeploy_parity.runtimes.rknn.toolkit.ports import Port
from mmdeploy_parity.samples.arrays import ArraySample, in_order, is_array_file, read_arrays, read_pixels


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


def check_fed(names: Sequence[str], fed: Sequence[Arrays], model: RknnModel, run: Run) -> None:
    """Refuse arrays that ``inference`` could not be called with."""
    if len(fed) != len(names):
        raise InputError(
            f'The fed samples pair with the inputs by position, but there are {len(fed)} for {len(names)}.'
        )
    for name, arrays in zip(names, fed):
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
