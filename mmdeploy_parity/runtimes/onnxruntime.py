"""ONNX files in ONNX Runtime. Needs neither torch nor an OpenMMLab package."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

import onnx

from mmdeploy_parity.check.interfaces import ConvertedModel, Evidence, ModelResults, Runner, Task, engine_runner
from mmdeploy_parity.compare.comparator import P
from mmdeploy_parity.explain.explanation import Search
from mmdeploy_parity.explain.recalibration import Recalibration
from mmdeploy_parity.graph.ranges import first_overflow, tensors_of_type
from mmdeploy_parity.models.onnx import OnnxEngine, graph_precision, load_graph
from mmdeploy_parity.models.outline import has_external_data, load_outline
from mmdeploy_parity.results.report import Limit
from mmdeploy_parity.settings import Precision
from mmdeploy_parity.store.spool import Mapped

RUNTIME = 'onnxruntime'

_SAMPLES_TO_SCAN = 8


class OnnxModel(ConvertedModel):
    """An export, or a copy of one in lower precision.

    Args:
        precision: By default the file's own.
        graph: A part of the file that runs in its place.
    """

    def __init__(
        self,
        files: Sequence[Path],
        source: ConvertedModel | None = None,
        *,
        precision: Precision | None = None,
        graph: onnx.ModelProto | None = None,
    ):
        super().__init__(RUNTIME, precision or graph_precision(load_outline(files[0])), files, source)
        self._graph = graph
        if self.precision == 'fp32' or graph is not None:
            self.made_by, self.source = 'torch2onnx', None

    def open(self, task: Task[P]) -> Runner[P]:
        return engine_runner(
            task, OnnxEngine(self._graph or self.files[0], task.output_names), task.cache_keys.of_model(self)
        )

    def fingerprint(self, digest: Callable[[Path], str]) -> object | None:
        return fingerprint_of(self.files, digest)

    def output_names(self) -> Sequence[str]:
        return [value.name for value in (self._graph or load_outline(self.files[0])).graph.output]

    def limits(self, evidence: Evidence) -> list[Limit]:
        """The CPU keeps fp32 between the layers of an fp16 model, so an overflow shows only in a scan."""
        if self.precision != 'fp16' or not (self.source and self.source.onnx_file):
            return []
        halves = set(tensors_of_type(load_graph(self.files[0]), onnx.TensorProto.FLOAT16))
        samples = map(evidence.task.feed, evidence.samples[:_SAMPLES_TO_SCAN])
        place = first_overflow(load_graph(self.source.onnx_file), samples, halves)
        reason = (
            f'{place} exceeds 65504. The CPU computes it in fp32, but true fp16, as on a GPU, gives infinity. '
            'Scale it down, or check the detections from that device with --results.'
        )
        return [Limit(verdict='inconclusive', reason=reason)] if place else []

    def explain(self, evidence: Evidence, source: ModelResults, search: Search) -> None:
        super().explain(evidence, source, search)
        if self.precision == 'int8' and source.model.onnx_file and not search.explanation.findings:
            inputs, judge = Mapped(evidence.task.feed, evidence.samples), evidence.judge_against(source.predictions)
            if outputs := Recalibration(self.files[0], source.model.onnx_file, inputs, judge, search).run():
                search.explanation.accepted_converted = evidence.decoded(outputs)

    def not_checked(self) -> list[str]:
        if self.precision == 'fp16':
            scan = 'Only overflow was scanned for.' if self.source else 'Give the fp32 file too, to scan for overflow.'
            return [f'True fp16 arithmetic, as on a GPU: the CPU computes most of these operators in fp32. {scan}']
        return ["Any other execution provider than ONNX Runtime's CPU."]


def fingerprint_of(files: Sequence[Path], digest: Callable[[Path], str]) -> list[str] | None:
    """Return the files' digests, unless one of them is a folder or keeps its weights elsewhere."""
    return list(map(digest, files)) if files and all(map(_is_self_contained, files)) else None


def _is_self_contained(file: Path) -> bool:
    return file.is_file() and not (file.suffix.lower() == '.onnx' and has_external_data(file))
