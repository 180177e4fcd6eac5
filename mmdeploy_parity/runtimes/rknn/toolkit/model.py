"""An RKNN build together with the graph behind it, and the data that goes into it."""

from __future__ import annotations

import copy
import hashlib
import json
import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx

from mmdeploy_parity.errors import InputError
from mmdeploy_parity.files import file_digest
from mmdeploy_parity.graph.parts import FixedGraph
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.models.onnx import OnnxEngine, is_quantised
from mmdeploy_parity.runtimes.rknn.toolkit.build import RknnBuild
from mmdeploy_parity.runtimes.rknn.toolkit.loading import graph_for
from mmdeploy_parity.runtimes.rknn.toolkit.ports import Port, inference_options, read_ports
from mmdeploy_parity.runtimes.rknn.toolkit.simulator import Simulator
from mmdeploy_parity.samples.arrays import in_order, is_array_file, read_arrays, read_pixels, resampled
from mmdeploy_parity.settings import Precision


class RknnModel:
    """What a build takes and returns.

    Attributes:
        onnx: The ONNX model, with the build's inputs and outputs.
        ports: The inputs, as ``inference`` reads them.
        calibration_ports: The inputs, as calibration reads them: always with mean and std, and at their largest.
        trained_ports: The inputs with the mean and std of ``model_input``, and otherwise the settings'.
        is_prequantised: Whether the ONNX model brings its own int8 scales, which the toolkit then keeps.
    """

    def __init__(self, build: RknnBuild):
        self.build = build
        self.onnx = graph_for(build)
        self.ports = read_ports(self.onnx, build)
        normalising = read_ports(self.onnx, build.model_copy(update={'inference': {}}))
        self.calibration_ports = [port.at(max(port.shapes or [port.shape], key=math.prod)) for port in normalising]
        self.trained_ports = [port.as_trained(build.model_input) for port in normalising]
        self.is_prequantised = is_quantised(self.onnx)
        self.input_names = [port.name for port in self.ports]
        self.output_names = [value.name for value in self.onnx.graph.output]

    @property
    def precision(self) -> Precision:
        return 'int8' if self.is_prequantised else self.build.precision

    @cached_property
    def whole(self) -> onnx.ModelProto:
        """The ONNX model, with the tail that the host runs."""
        return graph_for(self.build.uncut()) if self.build.host_tail else self.onnx

    @cached_property
    def tail(self) -> onnx.ModelProto:
        """The part of the ONNX model that the host runs."""
        graph = FixedGraph(self.whole, [np.zeros(port.shape, port.dtype) for port in self.ports])
        return graph.part(self.output_names, graph.outputs)

    @cached_property
    def _tail_engine(self) -> OnnxEngine:
        return OnnxEngine(self.tail)

    def join(self, outputs: Arrays) -> list[np.ndarray]:
        """Turn the build's outputs into those of the whole model."""
        return self._tail_engine(outputs) if self.build.host_tail else list(outputs)

    @property
    def shapes(self) -> list[tuple[tuple[int, ...], ...]]:
        """Each way in which it can be called, with a shape for every input."""
        return list(dict.fromkeys(zip(*(port.shapes or [port.shape] for port in self.ports))))

    def at(self, inputs: Arrays) -> RknnModel:
        """Return the same build, with its inputs at the shapes of one sample."""
        sized = copy.copy(self)
        sized.ports = [port.at(array.shape) if port.shapes else port for port, array in zip(self.ports, inputs)]
        return sized

    @property
    def inference_options(self) -> dict[str, list]:
        return inference_options(self.ports)

    def right_feed(self, inputs: Arrays) -> list[np.ndarray]:
        """Return what to pass to ``inference`` so that the graph sees ``inputs``."""
        return [port.feed(port.denormalise(array)) for port, array in zip(self.ports, inputs)]

    def takes_pixels(self, slot: int) -> bool:
        """Tell whether ``model_input`` says how an input is made from pixels, and the settings are meant to do that."""
        port = self.ports[slot]
        # mean_values count along axis 1, so the caller usually normalises for a graph that has its colours last.
        can_normalise = port.normalises or not (port.passes_through or port.has_channels_last_graph)
        return port.is_image and self.build.model_input.states_normalisation and can_normalise

    def pixel_feed(self, inputs: Arrays) -> list[np.ndarray]:
        """Return the pixels that ``inputs`` were made from, whatever the settings then make of them."""
        fed = []
        for slot, (port, array) in enumerate(zip(self.ports, inputs)):
            if not self.takes_pixels(slot):
                fed.append(port.feed(port.denormalise(array)))
                continue
            pixels = self.trained_ports[slot].denormalise(array)
            as_bytes = np.rint(pixels).clip(0, 255).astype(np.uint8)
            fed.append(port.feed(as_bytes if np.abs(pixels - as_bytes).max() < 1e-3 else pixels))
        return fed

    def seen(self, fed: Arrays) -> list[np.ndarray]:
        """Return what the graph sees when ``inference`` is passed ``fed``."""
        return [port.normalise(port.read(array)) for port, array in zip(self.ports, fed)]

    def infer(self, simulator: Simulator, fed: Arrays) -> list[np.ndarray]:
        arrays = [array.reshape(port.taking(array).fed_shape) for port, array in zip(self.ports, fed)]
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
        flips = map(build.reads_calibration_as_bgr, range(len(row)))
        return list(map(_read_calibration, row, self.calibration_ports, flips))

    def digest(self) -> str:
        """Identify the build by what it is built from. Two exports of one build differ in their bytes."""
        build = self.build
        # 255 and 255.0 are one setting.
        unused = {
            name for name in ('tensor_ranges', 'host_tail') if not getattr(build, name)
        }  # Older bundles lack them.
        settings = json.loads(build.model_dump_json(exclude={'onnx_file', 'calibration', *unused}), parse_int=float)
        calibration = [list(map(file_digest, row)) for row in build.calibration]
        digest = hashlib.sha256(json.dumps([settings, calibration], sort_keys=True).encode())
        digest.update(self.onnx.graph.SerializeToString(deterministic=True))
        return digest.hexdigest()


def _read_calibration(file: Path, port: Port, flip: bool) -> np.ndarray:
    if not is_array_file(file):
        return read_pixels(file, port.shape, bgr=flip)
    (array,) = in_order(read_arrays(file), [port.name], file)
    if array.shape in port.shapes:
        return resampled(array, port.shape)
    if np.squeeze(array).shape != tuple(length for length in port.shape if length != 1):
        raise InputError(
            f'The calibration file {file} has the shape {list(array.shape)}, but {port.name} needs {list(port.shape)}. '
            "Calibration arrays have the ONNX model's layout (NCHW), and are not normalised."
        )
    return array.reshape(port.shape)
