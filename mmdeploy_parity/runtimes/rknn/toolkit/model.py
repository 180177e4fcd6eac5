"""An RKNN build together with the graph behind it, and the data that goes into it."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from mmdeploy_parity.errors import InputError
from mmdeploy_parity.files import file_digest
from mmdeploy_parity.runners.engine import Arrays
from mmdeploy_parity.runtimes.rknn.toolkit.build import RknnBuild
from mmdeploy_parity.runtimes.rknn.toolkit.loading import graph_for
from mmdeploy_parity.runtimes.rknn.toolkit.ports import Port, read_ports
from mmdeploy_parity.runtimes.rknn.toolkit.simulator import Simulator
from mmdeploy_parity.samples.arrays import in_order, is_array_file, read_arrays, read_pixels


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
        for row in build.calibration if build.quantises else []:
            yield self._read_row(row, build)

    def seen_in_calibration(self, row: Sequence[Path]) -> list[np.ndarray]:
        """Return what the graph sees of one row of this build's calibration files."""
        return list(map(Port.normalise, self.calibration_ports, self._read_row(row, self.build)))

    def _read_row(self, row: Sequence[Path], build: RknnBuild) -> list[np.ndarray]:
        flips = build.config.get('quant_img_RGB2BGR')
        flips = flips if isinstance(flips, list) else [flips] * len(self.ports)
        return list(map(_read_calibration, row, self.ports, flips))

    def digest(self) -> str:
        """Identify the build by what it is built from. Two exports of one build differ in their bytes."""
        build = self.build
        # 255 and 255.0 are one setting.
        settings = json.loads(build.model_dump_json(exclude={'onnx_file', 'calibration'}), parse_int=float)
        calibration = [list(map(file_digest, row)) for row in build.calibration]
        digest = hashlib.sha256(json.dumps([settings, calibration], sort_keys=True).encode())
        digest.update(self.onnx.graph.SerializeToString(deterministic=True))
        return digest.hexdigest()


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
