"""Fresh exports of the module, which show what any trace of it does and which way of exporting is rid of that."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx
import torch

from mmdeploy_parity.errors import ConversionError, InputError, RunnerError, log_error
from mmdeploy_parity.explain.explanation import Search
from mmdeploy_parity.explain.frozen.imitation import Site
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.models.module import HAS_DYNAMO, Exporter, export_module
from mmdeploy_parity.models.onnx import OnnxEngine, graph_inputs, load_graph

# The lowest at which the dynamo exporter writes its files.
_DYNAMO_OPSET = 18


@dataclass(frozen=True)
class Exports:
    """Exports a module in the form of a file.

    Attributes:
        names: Those of the module's arguments.
        outputs: How many tensors it returns.
    """

    module: torch.nn.Module
    names: Sequence[str]
    outputs: int
    like: onnx.ModelProto
    search: Search

    @property
    def file(self) -> Path:
        """Holds the latest export."""
        return self.search.scratch / 'traced.onnx'

    def traced_with(self, example: Arrays, exporter: Exporter | None = None) -> onnx.ModelProto | None:
        """Return None if the export fails."""
        try:
            with self.search.progress.step('Exporting again'):
                export_module(self.module, example, self.names, self.outputs, self.file, self.like, exporter)
            return load_graph(self.file)
        except (ConversionError, InputError) as error:
            log_error(error)
            return None

    def feed(self, graph: onnx.ModelProto, arguments: Arrays) -> Arrays:
        by_name = dict(zip(self.names, arguments))
        return [by_name[value.name] for value in graph_inputs(graph)]

    def runner(self, graph: onnx.ModelProto | None) -> Callable[[Arrays], Arrays]:
        """Return what runs an export on the module's arguments. It gives no outputs where it cannot run."""
        try:
            if graph:
                engine = OnnxEngine(graph)
                return lambda arguments: or_nothing(engine, self.feed(graph, arguments))
        except RunnerError as error:
            log_error(error)
        return lambda _: []


def or_nothing(run: Callable, argument: object) -> Arrays:
    try:
        return run(argument)
    except RunnerError as error:
        log_error(error)
        return []


def other_exporters(usual: Exporter, sites: Sequence[Site], *, may_branch: bool) -> Iterator[Exporter]:
    """Yield the ways of exporting that may keep what the usual one freezes at some sites.

    Args:
        may_branch: Whether the file may have If and Loop nodes.
    """
    reading = tuple(dict.fromkeys(site.module for site in sites if site.kind == 'read'))
    tracing = replace(usual, dynamo=False, keeps_writes=any(site.kind == 'write' for site in sites))
    if reading and may_branch:
        yield from dict.fromkeys([replace(tracing, scripted=reading), replace(tracing, scripted=('',))])
    if tracing.keeps_writes or usual.dynamo:
        yield tracing
    if HAS_DYNAMO and not usual.dynamo:
        yield Exporter(max(usual.opset, _DYNAMO_OPSET), dynamo=True)
