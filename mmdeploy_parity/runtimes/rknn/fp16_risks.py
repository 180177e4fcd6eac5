"""What an fp16 build gets away with in the simulator, and may not on a board."""

from __future__ import annotations

import onnx

from mmdeploy_parity.graph.edit import EditableGraph, label
from mmdeploy_parity.repair.fp16.constants import find_guard, must_not_be_zero
from mmdeploy_parity.repair.fp16.limits import SMALLEST_NORMAL
from mmdeploy_parity.report.text import plural


def subnormal_guard_notes(model: onnx.ModelProto) -> list[str]:
    """Name the constants that keep a divisor or a logarithm from zero, and lie below fp16's normal numbers."""
    graph = EditableGraph(model)
    found = []
    for node in graph.nodes:
        guard = find_guard(graph, node)
        if guard and guard[1] < SMALLEST_NORMAL and must_not_be_zero(graph, node.output[0]):
            found.append((label(node), guard[1]))
    if not found:
        return []
    values = ', '.join(dict.fromkeys(f'{value:.3g}' for _, value in found))
    others = f' and {plural(len(found) - 1, "other node")}' if found[1:] else ''
    return [
        f'A risk on a board: the guard against zero at {found[0][0]}{others} ({values}) is subnormal or 0 in fp16. '
        'That did no harm in the simulator, but a chip that flushes subnormal numbers to 0 divides by zero where the '
        'guarded value vanishes. Check a board with --bundle.'
    ]
