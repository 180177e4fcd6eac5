"""An RKNN build together with the graph behind it, and the data that goes into it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from mmdeploy_parity.errors import InputError
from mmdeploy_parity.runtimes.rknn.toolkit.build import RknnBuild
from mmdeploy_parity.runtimes.rknn.toolkit.loading import graph_for
from mmdeploy_parity.runtimes.rknn.toolkit.ports import Port, read_ports
from mmdeploy_parity.runtimes.rknn.toolkit.simulator import Simulator
from mmdeploy_parity.samples.arrays import in_order, is_array_file, read_arrays, read_pixels

Arrays = Sequence[np.ndarray]


class RknnModel:
    """What a build takes and returns.

    Attributes:
        onnx: The ONNX model, with the build's inputs and outputs.
        ports: The inputs, as ``inference`` reads them.
        calibration_ports: The inputs, as calibration reads them: always with mean and std.
    """

    def __init__(self, build: RknnBuild):
        self.build = build
        self.onnx = graph_for(build)
        self.ports = read_ports(self.onnx, build)
        self.calibration_ports = read_ports(self.onnx, build.model_copy(update={'inference': {}}))
        self.input_names = [port.name for port in self.ports]
        self.output_names = [value.name for value in self.onnx.graph.output]

    @property
    def inference_options(self) -> dict[str, list]:
        options: dict[str, list] = {'data_format': ['nhwc' if port.channels_last else 'nchw' for port in self.ports]}
        if any(port.passes_through for port in self.ports):
            options['inputs_pass_through'] = [int(port.passes_through) for port in self.ports]
        return options

    def right_feed(self, inputs: Arrays) -> list[np.ndarray]:
        """Return what to pass to ``inference`` so that the graph sees ``inputs``."""
        return [port.feed(port.denormalise(array)) for port, array in zip(self.ports, inputs)]

    def seen(self, fed: Arrays) -> list[np.ndarray]:
        """Return what the graph sees when ``inference`` is passed ``fed``."""
        return [port.normalise(port.read(array)) for port, array in zip(self.ports, fed)]

    def infer(self, simulator: Simulator, fed: Arrays) -> list[np.ndarray]:
        arrays = [array.reshape(port.fed_shape) for port, array in zip(self.ports, fed)]
        return simulator.infer(arrays, **self.inference_options)

    def calibration(self, build: RknnBuild | None = None) -> Iterator[list[np.ndarray]]:
        """Yield the raw calibration samples of this build or of a variant, as the toolkit reads them."""
        build = build or self.build
        flips = build.config.get('quant_img_RGB2BGR')
        flips = flips if isinstance(flips, list) else [flips] * len(self.ports)
        for row in build.calibration if build.quantises else []:
            yield [_read_calibration(*arguments) for arguments in zip(row, self.ports, flips)]

    def calibrated_on(self, samples: Sequence[Arrays]) -> set[int]:
        """Return the positions of the ONNX inputs that calibration saw too, known by their content."""
        found = set()
        for row in self.calibration():
            seen = [port.normalise(raw) for port, raw in zip(self.calibration_ports, row)]
            found |= {index for index, inputs in enumerate(samples) if all(map(_same_content, seen, inputs))}
        return found


def _read_calibration(file: Path, port: Port, flip: bool) -> np.ndarray:
    if not is_array_file(file):
        pixels = read_pixels(file, port.shape)
        return pixels[:, ::-1] if flip else pixels
    (array,) = in_order(read_arrays(file), [port.name], file)
    if np.squeeze(array).shape != tuple(length for length in port.shape if length != 1):
        raise InputError(
            f'The calibration file {file} has the shape {list(array.shape)}, but {port.name} needs {list(port.shape)}. '
            "Calibration arrays have the ONNX model's layout (NCHW), and are not normalised."
        )
    return array.reshape(port.shape)


def _same_content(first: np.ndarray, second: np.ndarray) -> bool:
    # A few values tell most pairs apart. Storing pixels as whole numbers may have rounded them.
    ours, theirs = first.ravel(), second.ravel()
    for step in (max(ours.size // 64, 1), 1):
        part = theirs[::step].astype(np.float32)
        if np.abs(ours[::step] - part).max() > 4e-3 * np.abs(part).max():
            return False
    return True
