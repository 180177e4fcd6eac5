"""What a check asks of an ONNX file again and again. A file of hundreds of megabytes is read for it only once."""

from __future__ import annotations

import mmap
from functools import lru_cache
from pathlib import Path

import onnx

from mmdeploy_parity.models.onnx import load_graph

# A smaller file is read anew each time, which also finds the files beside it that have gone since.
_LARGE_BYTES = 16 * 2**20
# The key, in protobuf's encoding, by which an ONNX tensor names the file that holds its values.
_EXTERNAL_DATA = b'\n\x08location\x12'

_Version = tuple[int, int, int]


def load_outline(path: Path) -> onnx.ModelProto:
    """Return a model for its nodes, inputs and outputs. Its weights have types and shapes, but may lack values."""
    if not path.is_file() or path.stat().st_size < _LARGE_BYTES:
        return load_graph(path, weights=False)
    return onnx.ModelProto.FromString(_without_weights(path, _version(path)))


def has_external_data(path: Path) -> bool:
    return _names_external_data(path, _version(path))


def _version(path: Path) -> _Version:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


@lru_cache(maxsize=4)
def _without_weights(path: Path, _: _Version) -> bytes:
    model = load_graph(path, weights=False)
    for tensor in model.graph.initializer:
        tensor.ClearField('raw_data')
    return model.SerializeToString()


@lru_cache(maxsize=4)
def _names_external_data(path: Path, _: _Version) -> bool:
    with open(path, 'rb') as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(_EXTERNAL_DATA) >= 0
