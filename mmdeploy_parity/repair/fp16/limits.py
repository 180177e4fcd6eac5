"""What fp16 can hold, and how near to that a node comes."""

from __future__ import annotations

import math
from collections.abc import Mapping

import onnx

from mmdeploy_parity.graph.ranges import LARGEST
from mmdeploy_parity.repair.extents import Extent

Extents = Mapping[str, Extent]

SMALLEST_NORMAL = 2.0**-14
SMALLEST = 2.0**-24
# Samples that an edit has not seen may give values 16 times as large.
ROOMY = LARGEST / 16
# A tensor that stays below this has most of its values among the subnormal numbers, which lose digits.
FAINT = 2.0**-10


def working_peak(node: onnx.NodeProto, extents: Extents) -> float:
    """Return the largest value that a node holds: the toolkit forms the sum behind a mean in fp16 too."""
    result = extents[node.output[0]]
    if node.op_type in ('ReduceMean', 'GlobalAveragePool') and node.input[0] in extents:
        return result.peak * math.prod(extents[node.input[0]].shape) / max(math.prod(result.shape), 1)
    return result.peak
