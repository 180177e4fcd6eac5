"""Raw output buffers from a C program: float32, or a chip's native type and layout."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Optional

import numpy as np
from pydantic import BaseModel, BeforeValidator, Field

from mmdeploy_parity.errors import InputError
from mmdeploy_parity.files import read_text
from mmdeploy_parity.settings import parse_settings

ATTRIBUTES_FILE = 'attributes.json'

_TYPES = {'INT8': 'i1', 'UINT8': 'u1', 'INT16': '<i2', 'FP16': '<f2', 'FP32': '<f4'}
_Upper = BeforeValidator(lambda value: value.upper() if isinstance(value, str) else value)


class Attributes(BaseModel):
    """The fields of an output's ``rknn_tensor_attr`` that say how to read its buffer. Others are ignored."""

    type: Annotated[Literal['INT8', 'UINT8', 'INT16', 'FP16', 'FP32'], _Upper]
    fmt: Annotated[Literal['NCHW', 'NHWC', 'NC1HWC2', 'UNDEFINED'], _Upper] = 'NCHW'
    dims: Optional[list[Annotated[int, Field(gt=0)]]] = None
    zp: Optional[int] = None
    scale: Optional[Annotated[float, Field(allow_inf_nan=False)]] = None


def read_attributes(folder: Path, count: int) -> Sequence[Attributes | None]:
    """Return each output's attributes, if the folder has them."""
    file = folder / ATTRIBUTES_FILE
    if not file.is_file():
        return [None] * count
    try:
        entries: Any = json.loads(read_text(file))
    except (ValueError, RecursionError) as error:
        raise InputError(f'{file} is not JSON ({error}). Write it again.') from None
    if not isinstance(entries, list) or len(entries) != count:
        raise InputError(f"{file} must be a list with one entry for each of the model's {count} outputs.")
    found = [parse_settings(Attributes, entry, f'{file}[{number}]') for number, entry in enumerate(entries)]
    for number, one in enumerate(found):
        if 'INT' in one.type and (one.zp is None or not one.scale):
            raise InputError(f'{file}[{number}]: the type {one.type} needs zp and scale. rknn_query gives them.')
        if one.fmt == 'NC1HWC2' and len(one.dims or ()) != 5:
            raise InputError(f'{file}[{number}]: the layout NC1HWC2 needs its five dims. rknn_query gives them.')
    return found


def read_dump(file: Path, like: np.ndarray, attributes: Attributes | None) -> np.ndarray:
    """Return a buffer as the ONNX model would give it. ``like`` is that model's output."""
    if attributes:
        return _read_native(file, like.shape, attributes)
    size = file.stat().st_size
    if like.dtype.kind != 'f' and like.itemsize != 4 and size == like.nbytes:
        return np.fromfile(file, like.dtype).reshape(like.shape)
    if size != 4 * like.size:
        raise InputError(
            f'{file} has {size} bytes, but {list(like.shape)} in float32 takes {4 * like.size}. Dump what '
            f'rknn_outputs_get returns with want_float = 1 or, for native outputs, put an {ATTRIBUTES_FILE} beside '
            'them: [{"type": "INT8", "fmt": "NHWC", "dims": [...], "zp": ..., "scale": ...}, ...].'
        )
    return np.fromfile(file, '<f4').reshape(like.shape)


def _read_native(file: Path, shape: tuple[int, ...], attributes: Attributes) -> np.ndarray:
    dims = attributes.dims or ([shape[0], *shape[2:], *shape[1:2]] if attributes.fmt == 'NHWC' else list(shape))
    dtype, size = np.dtype(_TYPES[attributes.type]), file.stat().st_size
    if size != math.prod(dims) * dtype.itemsize:
        raise InputError(
            f'{file} has {size} bytes, but {dims} in {attributes.type} takes {math.prod(dims) * dtype.itemsize}. '
            f'Correct {ATTRIBUTES_FILE}. Where the buffer has a stride, put the stride into dims.'
        )
    values = np.fromfile(file, dtype).astype(np.float32).reshape(dims)
    if attributes.fmt == 'NC1HWC2':
        values = np.moveaxis(values, 4, 2).reshape(dims[0], -1, *dims[2:4])
    elif attributes.fmt == 'NHWC':
        values = np.moveaxis(values, -1, 1)
    # The runtime fills an output up to four axes, and a native buffer up to the chip's alignment.
    wanted = (*shape, *[1] * (values.ndim - len(shape)))
    if len(wanted) == values.ndim and np.greater_equal(values.shape, wanted).all():
        values = values[tuple(map(slice, wanted))]
    elif [length for length in values.shape if length != 1] != [length for length in shape if length != 1]:
        raise InputError(
            f"{ATTRIBUTES_FILE} gives {file.name} the dims {dims} in {attributes.fmt}, but the model's output is "
            f'{list(shape)}. List the outputs in the order of the manifest.'
        )
    if dtype.kind != 'f':
        values = (values - np.float32(attributes.zp)) * np.float32(attributes.scale)
    return values.reshape(shape)
