"""Make the ONNX files that are converted, and run the part of a model that stays on the host."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import onnx
import onnxruntime
from onnx.utils import Extractor

from benchmarks.published.models import Model

WHOLE, BODY, TAIL = 'whole.onnx', 'body.onnx', 'tail.onnx'


def write_graphs(model: Model, sources: Path, folder: Path) -> None:
    """Write the whole model at a fixed size and, if it is cut, its two parts."""
    if model.is_on_hub:
        _export_from_hub(model, folder / WHOLE)
        return
    whole = onnx.load(sources / model.source)
    for axis, length in zip(whole.graph.input[0].type.tensor_type.shape.dim, (1, 3, *model.size)):
        axis.dim_value = length
    onnx.save(whole, folder / WHOLE)
    if model.is_cut:
        extractor, heads = Extractor(whole), _last_convolutions(whole.graph)
        onnx.save(extractor.extract_model([whole.graph.input[0].name], heads), folder / BODY)
        onnx.save(extractor.extract_model(heads, [output.name for output in whole.graph.output]), folder / TAIL)


def _export_from_hub(model: Model, target: Path) -> None:
    import timm
    import torch

    options = dict(num_classes=0) if model.task == 'embedding' else {}
    network = timm.create_model(model.source.removeprefix('timm/'), pretrained=True, **options).eval()
    torch.onnx.export(network, torch.zeros(1, 3, *model.size), str(target), opset_version=14)


def _last_convolutions(graph: onnx.GraphProto) -> list[str]:
    """Return the outputs of the convolutions that no other follows. YOLOv8's sum over its bins counts as none."""
    heads, feeds_a_convolution = [], set()
    for node in reversed(graph.node):
        if feeds_a_convolution.intersection(node.output):
            feeds_a_convolution.update(node.input)
        elif node.op_type == 'Conv' and '/dfl/' not in node.name:
            feeds_a_convolution.update(node.input)
            heads.insert(0, node.output[0])
    return heads


def decoder_of(model: Model, file: Path) -> Callable | None:
    """Return the function that turns the outputs of one of the model's files into its results."""
    if file.name != BODY:
        return model.decode
    tail = open_session(file.with_name(TAIL))
    names = [port.name for port in tail.get_inputs()]
    return lambda outputs, shape: model.decode(tail.run(None, dict(zip(names, outputs))), shape)


def open_session(file: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(str(file), options)
