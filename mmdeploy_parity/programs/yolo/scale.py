"""Tell from its first convolution on what scale a model takes its pixels."""

from __future__ import annotations

import numpy as np
import onnx

from mmdeploy_parity.errors import InputError
from mmdeploy_parity.graph.walk import needed_nodes
from mmdeploy_parity.models.onnx import OnnxEngine, graph_inputs

# How much the first convolution's channels vary, over how much the pixels do on a scale of 0 to 1. The YOLO models
# that were measured give 5 to 14 with the right feed, and the two usual scales lie a factor of 255 apart.
_LEAST_GAIN, _MOST_GAIN = 0.1, 300
_SCALES = (255, 1)


class InputScale:
    """Runs a model as far as its first convolution.

    Args:
        pixels: An image from 0 to 255, in the shape of the model's input.
    """

    def __init__(self, model: onnx.ModelProto, pixels: np.ndarray):
        self._pixels = pixels
        self._stem = _stem_of(model)

    def usual_std(self) -> float:
        """Return the one of 255 and 1 that suits the model, for a first look at its outputs."""
        return next(filter(self._suits, _SCALES), _SCALES[0])

    def std_for(self, title: str, std: float) -> float:
        """Return what the pixels are divided by, given a convention's title and std. Raise if the model denies it."""
        if self._divides_itself():
            return 1
        if not self._suits(std):
            raise InputError(
                f'The outputs are those of {title}, whose pixels are divided by {std:g}, but the first convolution '
                'was not trained on that scale. State the right one with --model-input: std=255 for 0 to 1, std=1 '
                'for 0 to 255, or a mean and a std for each channel. State its channel_order too.'
            )
        return std

    def _divides_itself(self) -> bool:
        """Whether the graph scales its input down before the first convolution."""
        if self._stem is None or not any(node.op_type in ('Div', 'Mul') for node in self._stem.graph.node):
            return False
        return self._suits(1) and not self._suits(255)

    def _suits(self, std: float) -> bool:
        variation = self._pixels.std() / 255
        if self._stem is None or variation < 1e-3:
            return True
        (features,) = OnnxEngine(self._stem)([(self._pixels / std).astype(np.float32)])
        return bool(_LEAST_GAIN <= np.median(features.std(axis=(2, 3))) / variation <= _MOST_GAIN)


def _stem_of(model: onnx.ModelProto) -> onnx.ModelProto | None:
    """Return the part of a model that ends with its first convolution, and with the batch norm after that."""
    graph, inputs = model.graph, graph_inputs(model)
    convolution = next((node for node in graph.node if node.op_type.startswith(('Conv', 'QLinearConv'))), None)
    if convolution is None or convolution.op_type != 'Conv':
        return None
    norms = (
        node for node in graph.node if node.op_type == 'BatchNormalization' and node.input[0] in convolution.output
    )
    last = next(norms, convolution).output[0]
    nodes = needed_nodes(graph.node, [last], {value.name for value in inputs})
    used = {name for node in nodes for name in node.input}
    weights = [tensor for tensor in graph.initializer if tensor.name in used]
    stem = onnx.helper.make_graph(nodes, 'stem', inputs, [onnx.ValueInfoProto(name=last)], weights)
    return onnx.helper.make_model(stem, opset_imports=model.opset_import, ir_version=max(model.ir_version, 4))
