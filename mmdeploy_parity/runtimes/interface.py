"""How a program calls a model of the runtimes that ``infer.py`` serves."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from mmdeploy_parity.check.interfaces import ConvertedModel
from mmdeploy_parity.models.onnx import graph_inputs, mmdeploy_operators, operator_library
from mmdeploy_parity.models.outline import load_outline
from mmdeploy_parity.programs.feed import Feed, Size
from mmdeploy_parity.programs.handout.interface import Interface
from mmdeploy_parity.programs.handout.writer import WithheldError
from mmdeploy_parity.runtimes.onnxruntime import OnnxModel
from mmdeploy_parity.runtimes.rknn.simulated import SimulatedModel


def interface_of(model: ConvertedModel, feed: Feed, shape: Size | None, usual: Interface | None = None) -> Interface:
    """Return a model's interface.

    Args:
        shape: The width and the height of its input, if they are fixed.
        usual: Names the input and the outputs of a model whose own file cannot be read here.
    """
    outputs = list(model.output_names())
    if isinstance(model, SimulatedModel):
        port, build = model.built.ports[0], model.built.build
        return Interface(
            port.name,
            outputs,
            (port.shape[3], port.shape[2]),
            is_rknn=True,
            chip_normalises=port.normalises and feed.normalises,
            joins_heads=build.host_tail,
            onnx_outputs=None if build.host_tail else build.load_onnx.get('outputs'),
        )
    if usual and not isinstance(model, OnnxModel):
        return Interface(usual.input, outputs or usual.outputs, shape)
    graph = load_outline(model.files[0])
    operators = mmdeploy_operators(graph)
    library = operator_library() if operators else None
    return Interface(graph_inputs(graph)[0].name, outputs, shape, operators=operators, operator_library=library)


def scripted_files(model: ConvertedModel, feed: Feed) -> tuple[Path, Path]:
    """Return the file that ships and its ONNX file, or raise `WithheldError` if no script can call the model."""
    if isinstance(model, OnnxModel):
        return model.files[0], model.files[0]
    if not isinstance(model, SimulatedModel):
        raise WithheldError('there is code here only for ONNX Runtime and RKNN.')
    port, build = model.built.ports[0], model.built.build
    if build.batch_size > 1 or port.passes_through:
        raise WithheldError('there is no code here for a build with rknn_batch_size or inputs_pass_through.')
    is_own = np.allclose(port.mean.ravel(), feed.mean) and np.allclose(port.std.ravel(), feed.std)
    if port.normalises and not is_own:
        raise WithheldError("the build's mean_values and std_values are not the model's. Correct or remove them.")
    return model.files[0], build.onnx_file
