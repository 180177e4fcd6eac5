"""Name the modules whose operator keeps ONNX Runtime from loading a file."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

from mmdeploy_parity.errors import MissingOperatorError
from mmdeploy_parity.explain.causes.graph import OperatorUnsupported
from mmdeploy_parity.explain.status import decide_status
from mmdeploy_parity.graph.names import node_module
from mmdeploy_parity.models.onnx import load_graph
from mmdeploy_parity.results.explanation import Finding


def name_missing_operator(error: MissingOperatorError, file: Path, modules: Collection[str]) -> Finding:
    """The experiment is the load itself, in which ONNX Runtime names the operator."""
    nodes = [node for node in load_graph(file, weights=False).graph.node if node.op_type == error.operator]
    paths = list(dict.fromkeys(_full_path(node_module(node, modules), modules) for node in nodes))
    where, *others = [path for path in paths if path] or ['the graph']
    more = f' It is also in {", ".join(others[:3])}{", ..." if others[3:] else ""}.' if others else ''
    cause = OperatorUnsupported()
    status = decide_status(cause.id, None, is_named_by_runtime=True)
    finding = cause.finding(status, where, evidence=f'The operator is {error.operator}.{more}')
    finding.can_accept = False
    return finding


def _full_path(path: str, modules: Collection[str]) -> str:
    """A head that is called through ``predict`` leaves no scope of its own in its nodes' names."""
    endings = [module for module in modules if module.endswith(f'.{path}')]
    return endings[0] if path not in modules and len(endings) == 1 else path
