"""An export beside PyTorch under mmdeploy's rewriters, which is what it should compute."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mmdeploy_parity.check.interfaces import Evidence
from mmdeploy_parity.compare.comparator import Judgement
from mmdeploy_parity.errors import RunnerError, log_error
from mmdeploy_parity.explain.explanation import Explanation, Search
from mmdeploy_parity.explain.graft import SizeFault, TracedModel, explain_export
from mmdeploy_parity.explain.progress import Progress
from mmdeploy_parity.explain.status import Contrast
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.models.host import input_arrays
from mmdeploy_parity.models.onnx import OnnxEngine, graph_inputs, load_graph
from mmdeploy_parity.models.rewritten import Rewriter, RewrittenModel, export_with
from mmdeploy_parity.models.wrapped import WrappedModel
from mmdeploy_parity.samples.images import ImageSample
from mmdeploy_parity.store.spool import Mapped, SpoolByName
from mmdeploy_parity.tasks.deployed import Subject

Samples = Sequence[ImageSample]


class ExportedFile:
    def __init__(self, subject: Subject, wrapped: WrappedModel, evidence: Evidence[Arrays], progress: Progress):
        self._subject, self._wrapped, self._evidence, self._progress = subject, wrapped, evidence, progress
        self._model = RewrittenModel(subject.deployment, subject.model.module)
        self._outputs = SpoolByName()

    def rewritten(self, samples: Samples) -> dict[str, Arrays]:
        """Return what the converted model would predict if the exporter and the runtime were exact."""
        self._run_rewritten(samples)
        return {sample.name: self._evidence.task.decode(sample, self._outputs[sample.name]) for sample in samples}

    def departs(self, samples: Samples) -> bool:
        return self._judge(self.rewritten(samples), self._evidence.converted.predictions).fails

    def is_exact(self, samples: Samples) -> bool:
        """Whether the raw outputs differ from the rewritten model's by rounding alone."""
        self._run_rewritten(samples)
        limit, run = (
            self._evidence.comparator.criteria.tolerance.max_relative_l2,
            self._evidence.converted.runner.outputs,
        )
        assert run
        for sample in self._progress.timed(samples):
            for ours, theirs in zip(self._outputs[sample.name], run(sample)):
                if ours.shape != theirs.shape or not np.linalg.norm(theirs - ours) <= limit * np.linalg.norm(ours):
                    return False
        return True

    def explain(self, samples: Samples, search: Search) -> Explanation:
        """Find the layers that the file computes otherwise, and prove them by grafting."""
        evidence = replace(self._evidence, samples=samples)
        expected, converted = self.rewritten(samples), evidence.converted.predictions
        positions = {sample.name: position for position, sample in enumerate(samples)}
        worst_first = [positions[name] for name in reversed(self._judge(expected, converted).ranked)]
        graph = load_graph(evidence.converted.model.files[0])
        own = replace(search, explanation=Explanation())
        size = self._size_fault(graph, samples[worst_first[0]], search)
        traced = TracedModel(self._model.model, graph, Mapped(self._call, samples), worst_first)
        with self._model.active():
            explain_export(traced, lambda outputs: self._judge(evidence.decoded(outputs), converted), own, size)
        return own.explanation

    def changing_rewriters(self, samples: Samples) -> list[str]:
        """Name the rewriters from outside mmdeploy without which the result changes."""
        called = self._model.called_rewriters(*self._prepare(samples[0]))
        changing = []
        for rewriter in self._progress.timed([one for one in called if not one.is_stock]):
            try:
                outputs = self._forward_all(samples, [rewriter])
                without = {sample.name: self._evidence.task.decode(sample, outputs[sample.name]) for sample in samples}
            except Exception as error:  # Without a rewriter the model may return anything, or nothing.
                log_error(error)
                changing.append(f'possibly {rewriter}')
                continue
            if self._judge(without, self.rewritten(samples)).fails:
                changing.append(str(rewriter))
        return changing

    def _judge(self, ours: Mapping[str, Arrays], theirs: Mapping[str, Arrays]) -> Judgement:
        return self._evidence.comparator.judge_experiment(list(ours), ours, theirs)

    def _prepare(self, sample: ImageSample) -> tuple[Arrays, Any]:
        data = self._wrapped.preprocess(sample)
        return input_arrays(data['inputs']), data['data_samples']

    def _call(self, sample: ImageSample) -> tuple[Any, Arrays]:
        inputs, data_samples = self._prepare(sample)
        return partial(self._model.forward, data_samples=copy.deepcopy(data_samples)), inputs

    def _run_rewritten(self, samples: Samples) -> None:
        if lacking := [sample for sample in samples if sample.name not in self._outputs]:
            self._outputs.update(self._forward_all(lacking))

    def _forward_all(self, samples: Samples, without: Collection[Rewriter] = ()) -> SpoolByName:
        outputs = SpoolByName()
        with self._model.active(without=without):
            for sample in self._progress.timed(samples):
                forward, inputs = self._call(sample)
                outputs[sample.name] = forward(inputs)
        return outputs

    def _size_fault(self, graph: Any, failing: ImageSample, search: Search) -> SizeFault:
        """A size that the trace has frozen looks like a faulty layer, until the model is traced at another."""
        task, traced_with = self._evidence.task, self._subject.export_image
        if all(axis.dim_value for axis in graph_inputs(graph)[0].type.tensor_type.shape.dim[2:]):
            return SizeFault()
        if traced_with is None:
            return SizeFault(is_open=not self._wrapped.has_one_size)
        if task.feed(traced_with)[0].shape == task.feed(failing)[0].shape:
            return SizeFault()
        expected, converted = self.rewritten([failing]), self._evidence.converted.predictions
        with self._progress.step('Exporting again at another size'):
            engine = OnnxEngine(export_with(self._subject.deployment, failing.path, search.scratch), task.output_names)
        try:
            again = self._judge(expected, {failing.name: task.predict(failing, engine)})
        except RunnerError as error:
            log_error(error)
            return SizeFault(is_open=True)
        if again.fails:
            return SizeFault()
        method = f'The model was exported again, traced with {failing.name}.'
        return SizeFault(experiment=Contrast(method, self._judge(expected, converted), again))
