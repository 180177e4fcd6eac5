"""A build that a user's program has made or loaded, and its answer to ``inference``."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from mmdeploy_parity.errors import InputError, RunnerError, ToolkitError
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.programs.listener import Line
from mmdeploy_parity.runtimes.rknn.record import BuildRecord
from mmdeploy_parity.runtimes.rknn.toolkit.model import RknnModel
from mmdeploy_parity.runtimes.rknn.toolkit.ports import Port, inference_options, read_ports
from mmdeploy_parity.runtimes.rknn.toolkit.simulator import Simulator

_OPTIONS = ('data_format', 'inputs_pass_through')


@dataclass(eq=False)
class ServedModel:
    """A live build.

    Attributes:
        simulator: None if the toolkit has failed to build it, with the error in ``crash``.
        file: The ``.rknn`` file that it was saved to or loaded from.
        record: That of the file, if it was loaded.
        configured: Where the program calls ``config``.
    """

    built: RknnModel
    simulator: Simulator | None
    file: Path | None = None
    record: BuildRecord | None = None
    configured: Line | None = None
    crash: ToolkitError | None = None
    _ports: dict[str, list[Port]] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return (self.file or self.built.build.onnx_file).name

    def ports_for(self, options: Mapping[str, Any]) -> list[Port]:
        """Return the inputs as ``inference`` reads them with these options."""
        if unknown := [key for key in options if key not in _OPTIONS]:
            raise InputError(f'inference has no argument {unknown[0]}.')
        if repr(options) not in self._ports:
            build = self.built.build.model_copy(update={'inference': dict(options)})
            self._ports[repr(options)] = read_ports(self.built.onnx, build)
        return self._ports[repr(options)]

    def shaped(self, arrays: Arrays, options: Mapping[str, Any]) -> list[np.ndarray]:
        """Return the arrays as a board reads their memory, or raise `RunnerError` where the runtime refuses them."""
        ports, batch = self.ports_for(options), self.built.build.batch_size
        if len(arrays) != len(ports):
            raise RunnerError(f'The model has {len(ports)} inputs, and inference got {len(arrays)} arrays of numbers.')
        shaped = []
        for port, array in zip(map(Port.taking, ports, arrays), arrays):
            shape = (batch * port.fed_shape[0], *port.fed_shape[1:])
            if array.size != np.prod(shape):
                raise RunnerError(f'{port.name} is fed the shape {list(array.shape)}, and takes {list(shape)}.')
            if array.dtype == np.float64:
                raise RunnerError(f'{port.name} is fed float64, which the runtime refuses. Feed float32 or uint8.')
            shaped.append(array.reshape(shape))
        return shaped

    def seen(self, fed: Arrays, options: Mapping[str, Any]) -> list[np.ndarray]:
        """Return what the graph sees of one sample."""
        return [port.normalise(port.read(array)) for port, array in zip(self.ports_for(options), fed)]

    def infer(self, fed: Arrays, options: Mapping[str, Any]) -> list[np.ndarray]:
        assert self.simulator
        return self.simulator.infer_batch(fed, inference_options(self.ports_for(options)))
