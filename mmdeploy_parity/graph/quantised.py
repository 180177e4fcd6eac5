"""How ONNX Runtime has quantised a file, and the same again on other calibration data."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper
from onnxruntime.quantization import QuantFormat, QuantType, quantize_static

from mmdeploy_parity.errors import ConversionError, describe
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.models.onnx import graph_inputs, load_graph

_TYPES = {'int8': QuantType.QInt8, 'uint8': QuantType.QUInt8}
# Where each kind of node has the scale of what it makes. The zero point follows.
_OUTPUT_SCALE = dict.fromkeys(['QLinearConv', 'QLinearMatMul', 'QLinearAdd', 'QLinearMul'], 6)
_OUTPUT_SCALE |= dict(QuantizeLinear=1, QGemm=7)
# Likewise for its weights, which come just before their scale.
_WEIGHT_SCALE = dict(DequantizeLinear=1, QLinearConv=4, QLinearMatMul=4, QGemm=4)


class Range(NamedTuple):
    """The values that a quantised tensor can hold."""

    node: onnx.NodeProto
    low: float
    high: float
    zero_point: np.ndarray


class QuantisedGraph:
    """Reads a file in the QDQ or the QOperator format.

    Attributes:
        ranges: Those that calibration has set, in the order of the nodes. Dynamic quantisation has none.
        weights: Each quantised weight, with its scales.
    """

    def __init__(self, model: onnx.ModelProto):
        self.model = model
        constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
        self.ranges: list[Range] = []
        self.weights: list[tuple[np.ndarray, np.ndarray]] = []
        for node in model.graph.node:
            inputs = [constants.get(name) for name in node.input]
            made = _pair_at(inputs, _OUTPUT_SCALE.get(node.op_type, len(inputs)))
            if made and inputs[0] is None and made[1].dtype.name in _TYPES and made[0].size == 1:
                limits, (scale, zero) = np.iinfo(made[1].dtype), (array.item() for array in made)
                self.ranges.append(Range(node, (limits.min - zero) * scale, (limits.max - zero) * scale, made[1]))
            weight = _pair_at(inputs, _WEIGHT_SCALE.get(node.op_type, len(inputs)) - 1)
            if weight and weight[0].dtype.name in _TYPES and weight[0].ndim > 1:
                self.weights.append(weight)

    @property
    def quantiser(self) -> Quantiser:
        """Return the settings that the file shows. It must have ranges."""
        activations = self.ranges[0].zero_point.dtype.name
        return Quantiser(
            is_qdq=all(found.node.op_type == 'QuantizeLinear' for found in self.ranges),
            activations=activations,
            weights=self.weights[0][0].dtype.name if self.weights else activations,
            per_channel=any(scales.size > 1 for _, scales in self.weights),
            is_symmetric=all(abs(found.low + found.high) < 0.01 * found.high for found in self.ranges),
        )


def _pair_at(inputs: list[np.ndarray | None], position: int) -> tuple[np.ndarray, np.ndarray] | None:
    first, second, *_ = [*inputs[position : position + 2], None, None]
    return None if first is None or second is None else (first, second)


@dataclass(frozen=True)
class Quantiser:
    """Settings of ONNX Runtime's ``quantize_static``."""

    is_qdq: bool
    activations: str
    weights: str
    per_channel: bool
    is_symmetric: bool

    def quantise(self, source: Path, target: Path, calibration: Iterable[Arrays]) -> None:
        names = [value.name for value in graph_inputs(load_graph(source, weights=False))]
        feeds = (dict(zip(names, inputs)) for inputs in calibration)
        try:
            # Given a path, it would write a file of its own next to that.
            quantize_static(
                load_graph(source),
                target,
                SimpleNamespace(get_next=lambda: next(feeds, None)),
                quant_format=QuantFormat.QDQ if self.is_qdq else QuantFormat.QOperator,
                per_channel=self.per_channel,
                activation_type=_TYPES[self.activations],
                weight_type=_TYPES[self.weights],
                extra_options=dict(ActivationSymmetric=self.is_symmetric),
            )
        except Exception as error:
            raise ConversionError(f"ONNX Runtime's quantize_static failed: {describe(error)}") from error
