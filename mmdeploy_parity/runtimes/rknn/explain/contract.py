"""Say exactly what a built model must be fed, and show the call."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mmdeploy_parity.results.explanation import Attachment
from mmdeploy_parity.runtimes.rknn.explain.feed import value_range
from mmdeploy_parity.runtimes.rknn.toolkit.model import Arrays, RknnModel
from mmdeploy_parity.runtimes.rknn.toolkit.ports import Port


def input_contract(model: RknnModel, inputs: Sequence[Arrays], *, takes_bgr: bool | None = None) -> list[Attachment]:
    """Return the contract and the calling code for a model whose ONNX graph takes ``inputs``."""
    colours = {True: 'BGR', False: 'RGB', None: "the channel order of the ONNX model's input"}[takes_bgr]
    lines, code = [], ['# onnx_inputs: the arrays that the ONNX model takes, by name', 'inputs = [']
    for slot, port in enumerate(model.ports):
        raws = [port.denormalise(row[slot]) for row in inputs]
        dtype = _fed_type(port, raws)
        layout = 'NHWC ' if port.channels_last else 'NCHW ' if len(port.shape) == 4 else ''
        facts = [f'{layout}{list(port.fed_shape)}', dtype, f'{value_range(raws)} in these samples']
        lines.append(f'{slot}: {port.name}: {", ".join(facts + [colours] * port.is_colour)}')
        if port.normalises:
            lines.append(f'   The model subtracts {_numbers(port.mean)} and divides by {_numbers(port.std)} itself.')
        code.append(f'    {_expression(port, dtype)},')
    options = ', '.join(f'{key}={value!r}' for key, value in model.inference_options.items())
    code += [']', f'outputs = rknn.inference(inputs, {options})  # {model.output_names!r}']
    return [
        Attachment(title='Input contract', text='\n'.join(lines)),
        Attachment(title='Calling code', text='\n'.join(code)),
    ]


def _fed_type(port: Port, raws: Arrays) -> str:
    are_pixels = len(port.shape) == 4 and all(np.array_equal(raw, np.clip(np.rint(raw), 0, 255)) for raw in raws)
    return 'uint8' if are_pixels and port.dtype.kind == 'f' and max(map(np.max, raws)) > 1 else raws[0].dtype.name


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
