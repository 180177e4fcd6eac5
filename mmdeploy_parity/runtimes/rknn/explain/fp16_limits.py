"""Rule out fp16's own limits before an operator is blamed for an error."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from mmdeploy_parity.compare.tensors import relative_l2
from mmdeploy_parity.explain.causes.base import Cause
from mmdeploy_parity.explain.causes.general import Fp16Cancellation, Fp16Overflow, Fp16Underflow
from mmdeploy_parity.graph.parts import FixedGraph, Values
from mmdeploy_parity.graph.ranges import LARGEST
from mmdeploy_parity.runtimes.rknn.explain.fp16 import emulate

# Below this, fp16 loses digits.
_SMALLEST_NORMAL = 2.0**-14
# The toolkit may compute these in steps, with a square, a sum or a reciprocal that is no tensor of the graph.
_COMPOSITE = ('Norm', 'Reduce', 'Global', 'Div', 'Pow')
# Rounding accounts for an error if it makes this share of it by itself.
_ACCOUNTS_FOR = 1 / 3


def rounding_error(graph: FixedGraph, keys: Collection[str], values: Values) -> float:
    """Return the error of some nodes on correct inputs, when ONNX Runtime rounds their values to fp16."""
    entering, leaving = graph.boundary(keys)
    inputs = [values[name] for name in entering]
    rounded = emulate(FixedGraph(graph.part(entering, leaving), inputs), [inputs])[0]
    return max(relative_l2(values[name], array) for name, array in zip(leaving, rounded))


def exceeded_limit(graph: FixedGraph, keys: Sequence[str], values: Values, error: float) -> type[Cause] | None:
    """Return the limit of fp16 that gives some nodes their error in ONNX Runtime too, if one does."""
    if rounding_error(graph, keys, values) < _ACCOUNTS_FOR * min(error, 1):
        return None
    sizes = [size for key in keys for size in _sizes(graph, key, values)]
    if max(size.max() for size in sizes) > LARGEST:
        return Fp16Overflow
    return Fp16Underflow if min(size.min() for size in sizes) < _SMALLEST_NORMAL else Fp16Cancellation


def is_near_limits(graph: FixedGraph, key: str, values: Values) -> bool:
    """Whether a node's values, or the squares within it, lie where a correct operator could lose them in fp16."""
    power = 2 if any(part in graph.nodes[key].op_type for part in _COMPOSITE) else 1
    sizes = _sizes(graph, key, values)
    return any(size.max() ** power > LARGEST or np.median(size) ** power < _SMALLEST_NORMAL for size in sizes)


def _sizes(graph: FixedGraph, key: str, values: Values) -> list[np.ndarray]:
    """Return the magnitudes other than zero in each of a node's float inputs and in its result."""
    names = [name for name in (*graph.nodes[key].input, key) if graph.is_float(name)]
    sizes = [np.abs(values[name][values[name] != 0]).astype(np.float64) for name in names]
    return [size for size in sizes if size.size] or [np.ones(1)]
