"""Compare an exported file with PyTorch under mmdeploy's rewriters, which is what the file should compute."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

import numpy as np

from mmdeploy_parity.check.interfaces import Evidence
from mmdeploy_parity.errors import RunnerError, log_error
from mmdeploy_parity.explain.causes.codebase import ExportedModel
from mmdeploy_parity.explain.causes.fixed_shape import FixedInputShape
from mmdeploy_parity.explain.causes.graph import TracedShapeConstant
from mmdeploy_parity.explain.explanation import Explanation, Search
from mmdeploy_parity.explain.graft import SizeFault, TracedModel, explain_export
from mmdeploy_parity.explain.ladder import Ladder
from mmdeploy_parity.explain.progress import Progress
from mmdeploy_parity.explain.status import Contrast, tested_finding
from mmdeploy_parity.explain.trials import Samples
from mmdeploy_parity.graph.names import module_path
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.models.onnx import graph_inputs, load_graph
from mmdeploy_parity.models.wrapped import WrappedModel
from mmdeploy_parity.results.explanation import Finding
from mmdeploy_parity.samples.images import ImageSample

_SIZES_TO_EXPORT = 2
_WHOLE_MODEL = '(the model itself)'


class ExportedFile(Ladder[Arrays]):
    """The ladder of a segmentor, a pose estimator or a classifier, with the search for faults of its file."""

    def __init__(self, export: ExportedModel, wrapper: WrappedModel, evidence: Evidence[Arrays], progress: Progress):
        super().__init__(export, wrapper, evidence.task.decode, evidence.comparator, progress)
        self._evidence = evidence

    def departs(self, samples: Samples) -> bool:
        return self.judge(self.expected(samples), self._evidence.converted.predictions).fails

    def is_exact(self, samples: Samples) -> bool:
        """Whether the raw outputs differ from the rewritten model's by rounding alone."""
        outputs, limit = self.raw_outputs(samples), self._comparator.criteria.tolerance.max_relative_l2
        run = self._evidence.converted.runner.outputs
        assert run
        for sample in self._progress.timed(samples):
            for ours, theirs in zip(outputs[sample.name], run(sample)):
                if ours.shape != theirs.shape or not np.linalg.norm(theirs - ours) <= limit * np.linalg.norm(ours):
                    return False
        return True

    def explain(self, samples: Samples, search: Search) -> Explanation:
        """Find the layers that the file computes otherwise, and prove them by grafting."""
        evidence = replace(self._evidence, samples=samples)
        expected, converted = self.expected(samples), evidence.converted.predictions
        positions = {sample.name: position for position, sample in enumerate(samples)}
        worst_first = [positions[name] for name in reversed(self.judge(expected, converted).ranked)]
        graph = load_graph(evidence.converted.model.files[0])
        own = replace(search, explanation=Explanation())
        size = self._size_fault(graph, samples[worst_first[0]], search)
        traced = TracedModel(self.rewritten.model, graph, self.calls(samples), worst_first)
        with self.rewritten.active():
            explain_export(traced, lambda outputs: self.judge(evidence.decoded(outputs), converted), own, size)
        return own.explanation

    def explain_refusals(self, refused: Samples, search: Search) -> tuple[list[Finding], bool]:
        """Find why the file gives no result for some samples. Return the findings, and whether they cover them all."""
        task, converted = self._evidence.task, self._evidence.converted
        shapes = {sample.name: task.feed(sample)[0].shape for sample in self._evidence.samples}
        working = {shape for name, shape in shapes.items() if converted.predictions[name]}
        by_shape = {shapes[sample.name]: sample for sample in refused if shapes[sample.name] not in working}
        tried, again = list(by_shape.values())[:_SIZES_TO_EXPORT], {}
        for sample in self._progress.track(tried, 'Exporting again at other sizes'):
            try:
                again[sample.name] = task.predict(sample, self.traced_with(sample, search.scratch))
            except Exception as error:  # An export can raise anything, and that leaves the refusal unexplained.
                log_error(error)
                return [], False
        if not tried:
            return [], False
        expected, method = self.expected(tried), f'The model was exported again, traced with {", ".join(again)}.'
        contrast = Contrast(method, self.judge(expected, converted.predictions), self.judge(expected, again))
        if not contrast.without_cause.passes:
            return [], False
        is_fixed = _has_fixed_size(load_graph(converted.model.files[0], weights=False))
        cause, where = (
            (FixedInputShape(), 'dynamic_axes') if is_fixed else (TracedShapeConstant(), self._refuser(tried[0]))
        )
        evidence = 'The file refuses these sizes, and an export that is traced at one of them is right there.'
        finding = tested_finding(cause, where, contrast, evidence=evidence)
        finding.can_accept = False
        return [finding], all(shapes[sample.name] in by_shape for sample in refused)

    def _refuser(self, sample: ImageSample) -> str:
        """Return the module of the node at which ONNX Runtime stops."""
        try:
            self._evidence.converted.runner.run(sample)
        except RunnerError as error:
            node = re.search(r"Name:'([^']+)'", str(error))
            return (node and module_path(node[1])) or _WHOLE_MODEL
        return _WHOLE_MODEL

    def changing_rewriters(self, samples: Samples) -> list[str]:
        """Name the rewriters from outside mmdeploy that change the result, or may do so."""
        foreign = [rewriter for rewriter in self.called_rewriters(samples[0]) if not rewriter.is_stock]
        changing, untestable = self.try_without_each(foreign, samples)
        return changing + untestable

    def _size_fault(self, graph: Any, failing: ImageSample, search: Search) -> SizeFault:
        """Export again at the failing sample's size, which tells a size frozen by the trace from a faulty layer."""
        task, traced_with = self._evidence.task, self._evidence.task.export_sample
        if _has_fixed_size(graph):
            return SizeFault()
        if traced_with is None:
            return SizeFault(is_open=not self._wrapper.has_one_size)
        if task.feed(traced_with)[0].shape == task.feed(failing)[0].shape:
            return SizeFault()
        expected, converted = self.expected([failing]), self._evidence.converted.predictions
        with self._progress.step('Exporting again at another size'):
            engine = self.traced_with(failing, search.scratch)
        try:
            again = self.judge(expected, {failing.name: task.predict(failing, engine)})
        except RunnerError as error:
            log_error(error)
            return SizeFault(is_open=True)
        if again.fails:
            return SizeFault()
        method = f'The model was exported again, traced with {failing.name}.'
        return SizeFault(experiment=Contrast(method, self.judge(expected, converted), again))


def _has_fixed_size(graph: Any) -> bool:
    return all(axis.dim_value for axis in graph_inputs(graph)[0].type.tensor_type.shape.dim[2:])
