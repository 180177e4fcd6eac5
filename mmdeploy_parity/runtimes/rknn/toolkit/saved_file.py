"""What a saved ``.rknn`` file says of its outputs. A C program gets the same from ``rknn_query``."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

# The toolkit keeps two descriptions in the file as plain text: each output's native type, and its calibrated range.
_TYPES = re.compile(rb'\{"[ -~]+?": \{"dtype": "\w+", "layout": "\w+"\}[ -~]*\}')
_RANGES = re.compile(rb"\{'attrs': [^\x00]+\}")
_C_TYPES = dict(float16='FP16', float32='FP32')


def output_attributes(file: Path, names: Sequence[str]) -> list[dict[str, Any]]:
    """Return each output's name, shape, native type, scale and zero point. What the file does not say is None."""
    content = file.read_bytes()
    types = [json.loads(text) for text in _TYPES.findall(content)]
    found = _RANGES.search(content)
    described = ast.literal_eval(found[0].decode()) if found else {}
    attributes = []
    for name in names:
        dtype = next((table[name]['dtype'] for table in types if name in table), None)
        shape = described.get('attrs', {}).get(name, {}).get('shape')
        scale, zero_point = _quantisation(described.get('quant_tab', {}).get(name, {}), dtype)
        kind = dtype and _C_TYPES.get(dtype, dtype.upper())
        attributes.append(dict(name=name, shape=shape, type=kind, scale=scale, zero_point=zero_point))
    return attributes


def _quantisation(entry: dict[str, Any], dtype: str | None) -> tuple[float | None, int | None]:
    """A real value is (stored - zero point) * scale."""
    if dtype in _C_TYPES:
        return 1.0, 0
    if entry.get('scale'):
        return float(entry['scale'][0]), int(entry['zero_point'][0])
    if dtype != 'int8' or entry.get('qtype') != 'asym' or not entry.get('min'):
        return None, None
    low, high = min(entry['min'][0], 0), max(entry['max'][0], 0)
    scale = float(np.float32((high - low) / 255))
    return scale, round(-128 - low / scale)
