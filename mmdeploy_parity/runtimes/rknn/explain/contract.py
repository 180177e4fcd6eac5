"""Say exactly what a built model must be fed, and show the call."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.programs.handout.snippet import resizing_code
from mmdeploy_parity.results.explanation import PROGRAM_CODE, Attachment
from mmdeploy_parity.runtimes.rknn.explain.feed_reading import value_range
from mmdeploy_parity.runtimes.rknn.toolkit.build import RknnBuild
from mmdeploy_parity.runtimes.rknn.toolkit.model import RknnModel
from mmdeploy_parity.runtimes.rknn.toolkit.ports import Port


def input_contract(model: RknnModel, inputs: Sequence[Arrays], *, takes_bgr: bool | None = None) -> list[Attachment]:
    """Return the contract and the calling code for a model whose ONNX graph takes ``inputs``."""
    model = RknnModel(with_graph_layout(model)) if with_graph_layout(model) != model.build else model
    colours = {True: 'BGR', False: 'RGB', None: "the channel order of the ONNX model's input"}[takes_bgr]
    lines, code = [], ['# onnx_inputs: the arrays that the ONNX model takes, by name', 'inputs = [']
    for slot, port in enumerate(model.ports):
        dtype, extremes = _fed_values(port, (port.denormalise(row[slot]) for row in inputs))
        is_nhwc = port.channels_last or port.has_channels_last_graph
        layout = 'NHWC ' if is_nhwc else 'NCHW ' if len(port.shape) == 4 else ''
        shapes = ' or '.join(str(list(port.at(shape).fed_shape)) for shape in port.shapes or [port.shape])
        facts = [f'{layout}{shapes}', dtype, f'{value_range(extremes)} in these samples']
        lines.append(f'{slot}: {port.name}: {", ".join(facts + [colours] * port.is_colour)}')
        if port.normalises:
            lines.append(f'   The model subtracts {_numbers(port.mean)} and divides by {_numbers(port.std)} itself.')
        code.append(f'    {_expression(port, dtype)},')
    if model.build.batch_size > 1:
        lines.append(f'Each call takes {model.build.batch_size} samples, joined along axis 0, as do the outputs.')
    options = ', '.join(f'{key}={value!r}' for key, value in model.inference_options.items())
    code += [']', f'outputs = rknn.inference(inputs, {options})  # {model.output_names!r}']
    return [
        Attachment(title='Input contract', text='\n'.join(lines)),
        Attachment(title=PROGRAM_CODE[1], text='\n'.join(code)),
    ]


def code_from_image_file(model: RknnModel, inputs: Sequence[Arrays], *, takes_bgr: bool | None) -> list[Attachment]:
    """Return the whole way from ``cv2.imread`` to ``inference``, if every input is one picture, fed as its pixels."""
    model = RknnModel(with_graph_layout(model)) if with_graph_layout(model) != model.build else model
    for slot, port in enumerate(model.ports):
        if not port.is_image or port.shape[0] * model.build.batch_size != 1:
            return []
        if _fed_values(port, (port.denormalise(row[slot]) for row in inputs))[0] != 'uint8':
            return []
    code, has_several = ['inputs = []'], len(model.ports) > 1
    if takes_bgr is None:
        takes_bgr = bool(model.build.config.get('quant_img_RGB2BGR'))
        code.insert(0, f'# The model is assumed to take {"BGR" if takes_bgr else "RGB"}. model_input can state that.')
    for slot, port in enumerate(model.ports):
        path = f'paths[{slot}]' if has_several else 'path'
        code += _reading(port, path, model.build, takes_bgr)
    options = ', '.join(f'{key}={value!r}' for key, value in model.inference_options.items())
    code.append(f'outputs = rknn.inference(inputs, {options})')
    return [Attachment(title=PROGRAM_CODE[0], text='\n'.join(code))]


def _reading(port: Port, path: str, build: RknnBuild, takes_bgr: bool) -> list[str]:
    height, width, channels = port.shape[1:] if port.has_channels_last_graph else (*port.shape[2:], port.shape[1])
    image = f'cv2.imread({path})'
    if channels == 1 or not takes_bgr:
        image = f'cv2.cvtColor({image}, cv2.COLOR_BGR2{"GRAY" if channels == 1 else "RGB"})'
    lines = [f'image = {image}', *resizing_code(build.model_input.resizing((width, height)))]
    batch = 'image[None, ..., None]' if channels == 1 else 'image[None]'
    if not (port.channels_last or port.has_channels_last_graph):
        batch = f'{batch}.transpose(0, 3, 1, 2).copy()'
    return [*lines, f'inputs.append({batch})  # uint8, not scaled or normalised']


def with_graph_layout(model: RknnModel) -> RknnBuild:
    """Return the build with data_format='nchw' for each input that is NHWC in the graph, so that none is transposed."""
    if not any(port.channels_last and port.has_channels_last_graph for port in model.ports):
        return model.build
    formats = ['nhwc' if port.channels_last and not port.has_channels_last_graph else 'nchw' for port in model.ports]
    inference = {**model.build.inference, 'data_format': formats if len(set(formats)) > 1 else formats[0]}
    return model.build.model_copy(update={'inference': inference})


def _fed_values(port: Port, raws: Iterable[np.ndarray]) -> tuple[str, Arrays]:
    """Return the type in which some samples are fed, and each one's least and greatest value."""
    are_pixels, extremes = len(port.shape) == 4 and port.dtype.kind == 'f', []
    for raw in raws:
        are_pixels = are_pixels and np.array_equal(raw, np.clip(np.rint(raw), 0, 255))
        extremes.append(np.array([raw.min(), raw.max()]))
    return 'uint8' if are_pixels and np.max(extremes) > 1 else extremes[0].dtype.name, extremes


def _expression(port: Port, dtype: str) -> str:
    text = f'onnx_inputs[{port.name!r}]{".transpose(0, 2, 3, 1)" if port.channels_last else ""}'
    for operator, values, neutral in (('*', port.std, 1), ('+', port.mean, 0)):
        if (values != neutral).any():
            is_plain = port.channels_last or len(np.unique(values)) == 1
            text += f' {operator} {_numbers(values) if is_plain else f"np.reshape({_numbers(values)}, {values.shape})"}'
    return f'np.ascontiguousarray({f"np.rint({text})" if dtype == "uint8" else text}, {dtype!r})'


def _numbers(values: np.ndarray) -> str:
    if len(np.unique(values)) == 1:
        return f'{values.flat[0]:.7g}'
    return f'[{", ".join(f"{value:.7g}" for value in values.flat)}]'
