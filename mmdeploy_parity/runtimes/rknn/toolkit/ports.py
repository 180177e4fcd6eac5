"""The inputs of an RKNN model: what the caller passes to each, and what the ONNX graph behind it then sees."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from mmdeploy_parity.errors import InputError
from mmdeploy_parity.models.onnx import graph_inputs
from mmdeploy_parity.programs.model_input import ModelInput
from mmdeploy_parity.runtimes.rknn.toolkit.build import RknnBuild
from mmdeploy_parity.runtimes.rknn.toolkit.loading import listed_shapes
from mmdeploy_parity.samples.arrays import channel_axis


@dataclass(frozen=True, eq=False)
class Port:
    """One input. Its values have three forms.

    *Fed* is the array passed to ``inference``. *Raw* is that array as the runtime reads it, in the graph's layout.
    *Normalised* is raw after mean and std, which is what the graph sees.

    Attributes:
        shape: The graph's shape.
        channels_last: Whether the runtime reads the fed array as NHWC.
        passes_through: Whether ``inference`` is told to skip the normalisation.
        shapes: All that the input can take, if ``shape`` is one of several.
    """

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    mean: np.ndarray
    std: np.ndarray
    channels_last: bool
    passes_through: bool = False
    shapes: tuple[tuple[int, ...], ...] = ()

    @property
    def normalises(self) -> bool:
        return bool(self.mean.any() or (self.std != 1).any())

    @property
    def is_colour(self) -> bool:
        return len(self.shape) == 4 and self.shape[1] == 3

    @property
    def is_image(self) -> bool:
        return self.dtype.kind == 'f' and channel_axis(self.shape) is not None

    @property
    def has_channels_last_graph(self) -> bool:
        """Whether the ONNX model itself takes NHWC, as one from TensorFlow does."""
        return channel_axis(self.shape) == 3

    @property
    def fed_shape(self) -> tuple[int, ...]:
        return (self.shape[0], *self.shape[2:], self.shape[1]) if self.channels_last else self.shape

    def at(self, shape: Sequence[int]) -> Port:
        return replace(self, shape=tuple(shape))

    def taking(self, fed: np.ndarray) -> Port:
        """Return the input at the one of its shapes that a fed array is meant for."""
        ports = [self, *map(self.at, self.shapes)]
        exact = [port for port in ports if port.fed_shape in (fed.shape, (1, *fed.shape))]
        by_size = [port for port in ports if np.prod(port.shape) == fed.size]
        return (exact or by_size or ports)[0]

    def as_trained(self, stated: ModelInput) -> Port:
        """Return the input with the model's own mean and std in the place of the settings', where they are stated."""
        if not self.is_image:
            return self
        axis = channel_axis(self.shape) or 1
        changes: dict[str, Any] = {}
        for key, values in (('mean', stated.mean), ('std', stated.std)):
            if values is None:
                continue
            if len(values) not in (1, self.shape[axis]):
                raise InputError(f'model_input.{key}: {self.name} has {self.shape[axis]} channels, not {len(values)}.')
            changes[key] = np.reshape(values, (-1, *[1] * (3 - axis)))
        return replace(self, **changes)

    def read(self, fed: np.ndarray) -> np.ndarray:
        array = fed.reshape(self.taking(fed).fed_shape)
        return array.transpose(0, 3, 1, 2) if self.channels_last else array

    def feed(self, raw: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(raw.transpose(0, 2, 3, 1) if self.channels_last else raw)

    def normalise(self, raw: np.ndarray) -> np.ndarray:
        if self._only_divides and raw.dtype in (np.uint8, np.float32):
            return raw / self.std.astype(np.float32)
        return ((raw - self.mean) / self.std if self.normalises else raw).astype(self.dtype)

    def denormalise(self, normalised: np.ndarray) -> np.ndarray:
        if self.dtype.kind != 'f':
            return normalised
        if self._only_divides and normalised.dtype == np.float32:
            raw = normalised * self.std.astype(np.float32)
        else:
            raw = (normalised * self.std + self.mean).astype(np.float32)
        if not self.normalises:
            return raw
        whole = np.rint(raw) + 0  # Pixels come back as the whole numbers that they were.
        return whole if np.abs(raw - whole).max() < 1e-3 < np.ptp(raw) / 8 else raw

    @property
    def _only_divides(self) -> bool:
        """Whether float32 gives the very result of float64, as for a division by 255. It is several times quicker."""
        return self.dtype == np.float32 and self.std.ndim > 0 and not (self.mean.any() or (self.std % 1).any())


def inference_options(ports: Sequence[Port]) -> dict[str, list]:
    """Return the arguments with which ``inference`` reads its inputs as these ports do."""
    options: dict[str, list] = {'data_format': ['nhwc' if port.channels_last else 'nchw' for port in ports]}
    if any(port.passes_through for port in ports):
        options['inputs_pass_through'] = [int(port.passes_through) for port in ports]
    return options


def read_ports(model: onnx.ModelProto, build: RknnBuild) -> list[Port]:
    """Return the inputs of a model that `graph_for` has fitted to the build."""
    inputs = graph_inputs(model)
    means, stds = (_per_input(build.config, key, len(inputs)) for key in ('mean_values', 'std_values'))
    formats, passes = (_per_input(build.inference, key, len(inputs)) for key in ('data_format', 'inputs_pass_through'))
    ports = []
    for slot, (value, mean, std, layout, through) in enumerate(zip(inputs, means, stds, formats, passes)):
        tensor = value.type.tensor_type
        shapes = tuple(tuple(entry[slot]) for entry in listed_shapes(build))
        shape = shapes[0] if shapes else tuple(dimension.dim_value for dimension in tensor.shape.dim)
        if not all(length > 0 for length in shape):
            raise InputError(
                f'RKNN needs a fixed shape, but the input {value.name} has a dynamic one. Export it with a fixed '
                'shape, or set load_onnx.inputs and load_onnx.input_size_list.'
            )
        if layout not in (None, 'nhwc', 'nchw'):
            raise InputError(f"inference.data_format can hold 'nhwc' and 'nchw', not {layout!r}.")
        shift = _per_channel(None if through else mean, 0, 'mean_values', value.name, shape)
        scale = _per_channel(None if through else std, 1, 'std_values', value.name, shape)
        if not scale.all():
            raise InputError('config.std_values holds a 0, and the input is divided by it.')
        dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
        channels_last = len(shape) == 4 and layout != 'nchw' and not through
        ports.append(Port(value.name, shape, dtype, shift, scale, channels_last, bool(through), shapes))
    return ports


def _per_input(arguments: dict[str, Any], key: str, count: int) -> Sequence[Any]:
    value = arguments.get(key)
    if value is None or isinstance(value, str):
        return [value] * count
    if key.endswith('_values') and isinstance(value, list) and all(isinstance(item, (int, float)) for item in value):
        value = [value]
    if not isinstance(value, (list, tuple)) or len(value) != count:
        raise InputError(f"{key} needs a list with one entry for each of the model's {count} inputs, not {value!r}.")
    return value


def _per_channel(values: Any, default: float, key: str, name: str, shape: tuple[int, ...]) -> np.ndarray:
    if values is None or values == []:
        return np.array(default, np.float64)
    channels = shape[1] if len(shape) > 1 else 1
    try:
        array = np.array(values, np.float64).ravel()
    except (TypeError, ValueError):
        array = np.array([np.nan])
    if array.size not in (1, channels) or not np.isfinite(array).all():
        raise InputError(f'config.{key}: the input {name} needs {channels} numbers, one a channel, not {values!r}.')
    return array.reshape(-1, *[1] * (len(shape) - 2))
