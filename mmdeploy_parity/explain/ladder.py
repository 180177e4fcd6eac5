"""PyTorch under mmdeploy's rewriters, which lies between the reference and the converted model and splits their gap."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Generic

from mmdeploy_parity.compare.comparator import Comparator, Judgement, P
from mmdeploy_parity.errors import log_error
from mmdeploy_parity.explain.causes.imitated import LadderStepName
from mmdeploy_parity.explain.progress import Progress
from mmdeploy_parity.explain.trace.tracer import Forward
from mmdeploy_parity.explain.trials import Samples
from mmdeploy_parity.models.engine import Arrays, Engine
from mmdeploy_parity.models.host import input_arrays
from mmdeploy_parity.models.onnx import OnnxEngine
from mmdeploy_parity.models.rewritten import Rewriter, RewrittenModel, export_with
from mmdeploy_parity.results.explanation import LadderStep
from mmdeploy_parity.samples.images import ImageSample
from mmdeploy_parity.store.spool import Mapped, SpoolByName


class Ladder(Generic[P]):
    """Runs the rewritten model, and measures the steps from the reference to the converted model.

    Args:
        export: Has the deployment and the PyTorch model.
        wrapper: mmdeploy's pre- and post-processing, as a `DeployedDetector` or a `WrappedModel`.
        decode: Returns the prediction that a sample's raw outputs stand for.
    """

    def __init__(
        self,
        export: Any,
        wrapper: Any,
        decode: Callable[[ImageSample, Arrays], P],
        comparator: Comparator[P],
        progress: Progress,
    ):
        self.rewritten = RewrittenModel(export.deployment, export.model)
        self._deployment, self._wrapper, self._decode = export.deployment, wrapper, decode
        self._comparator, self._progress = comparator, progress
        self._outputs = SpoolByName()

    def prepared(self, sample: ImageSample) -> tuple[Arrays, list]:
        """Return the converted model's inputs for a sample, and their metadata."""
        data = self._wrapper.preprocess(sample)
        return input_arrays(data['inputs']), data['data_samples']

    def calls(self, samples: Samples) -> Sequence[tuple[Forward, Arrays]]:
        """Return each sample's call of the rewritten model, with its inputs. Each is prepared when it is read."""
        return Mapped(self._call, samples)

    def raw_outputs(self, samples: Samples) -> Mapping[str, Arrays]:
        """Return the rewritten model's outputs by sample name, for these samples and any that ran before."""
        if lacking := [sample for sample in samples if sample.name not in self._outputs]:
            self._outputs.update(self._forward(lacking))
        return self._outputs

    def expected(self, samples: Samples) -> dict[str, P]:
        """Return what the converted model would predict if the exporter and the runtime were exact."""
        return self._decoded(samples, self.raw_outputs(samples))

    def run_rewritten(self, samples: Samples, without: Collection[Rewriter] = ()) -> dict[str, P]:
        return self._decoded(samples, self._forward(samples, without))

    def judge(self, ours: Mapping[str, P], theirs: Mapping[str, P]) -> Judgement:
        return self._comparator.judge_experiment(list(ours), ours, theirs)

    def measure(
        self, samples: Samples, pairs: Mapping[LadderStepName, tuple[Mapping[str, P], Mapping[str, P]]]
    ) -> dict[LadderStepName, LadderStep]:
        """Measure each step, given the predictions before it and after it."""
        names = [sample.name for sample in samples]
        gaps = {step: self._comparator.judge_experiment(names, *pair) for step, pair in pairs.items()}
        return {step: LadderStep(step=step, differs=gap.fails, gap=gap.summary) for step, gap in gaps.items()}

    def called_rewriters(self, sample: ImageSample) -> list[Rewriter]:
        return self.rewritten.called_rewriters(*self.prepared(sample))

    def without(self, rewriters: Collection[Rewriter], samples: Samples) -> dict[str, P] | None:
        """Return the predictions with some rewriters switched off, or None if the model cannot run so."""
        try:
            return self.run_rewritten(samples, rewriters)
        except Exception as error:  # Without a rewriter the model may return anything, or nothing.
            log_error(error)
            return None

    def try_without_each(self, rewriters: Sequence[Rewriter], samples: Samples) -> tuple[list[str], list[str]]:
        """Name the rewriters without which the result changes, and those without which the model does not run."""
        changing, untestable = [], []
        for rewriter in self._progress.track(rewriters, 'Switching rewriters off in turn') if rewriters else ():
            predictions = self.without([rewriter], samples)
            if predictions is None:
                untestable.append(f'possibly {rewriter}')
            elif self.judge(self.expected(samples), predictions).fails:
                changing.append(str(rewriter))
        return changing, untestable

    def traced_with(self, image: ImageSample, scratch: Path) -> Engine:
        """Export the model again, traced with another image."""
        return OnnxEngine(export_with(self._deployment, image.path, scratch), self._wrapper.host.onnx_output_names)

    def _call(self, sample: ImageSample) -> tuple[Forward, Arrays]:
        inputs, data_samples = self.prepared(sample)
        return partial(self.rewritten.forward, data_samples=copy.deepcopy(data_samples)), inputs

    def _forward(self, samples: Samples, without: Collection[Rewriter] = ()) -> SpoolByName:
        outputs, calls = SpoolByName(), self.calls(samples)
        with self.rewritten.active(without=without):
            for sample, (forward, inputs) in zip(samples, self._progress.timed(calls)):
                outputs[sample.name] = forward(inputs)
        return outputs

    def _decoded(self, samples: Samples, outputs: Mapping[str, Arrays]) -> dict[str, P]:
        return {sample.name: self._decode(sample, outputs[sample.name]) for sample in samples}
