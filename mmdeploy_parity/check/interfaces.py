"""The two halves of a check. A task says what outputs mean, and a converted model knows how it is run."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic

import numpy as np

from mmdeploy_parity.compare.comparator import Comparator, Judgement, P
from mmdeploy_parity.errors import RunnerError, log_error
from mmdeploy_parity.explain.causes.base import Cause
from mmdeploy_parity.explain.explanation import Explanation, Search
from mmdeploy_parity.explain.output_order import find_reordering, prove_reordering
from mmdeploy_parity.models.engine import Arrays, Engine
from mmdeploy_parity.results.accuracy import Accuracy, OwnMetric
from mmdeploy_parity.results.explanation import Finding, Probe
from mmdeploy_parity.results.report import Limit, StageResult
from mmdeploy_parity.samples.names import Sample
from mmdeploy_parity.settings import Precision, Step, Tolerance
from mmdeploy_parity.store.samples import StoredSample
from mmdeploy_parity.store.spool import Mapped, Spool


@dataclass(frozen=True)
class Runner(Generic[P]):
    """One model on the ladder from PyTorch to what ships, ready to run.

    Attributes:
        outputs: Gives the raw outputs that ``run`` decodes, where they can be seen.
        engine: Runs any tensors in the ONNX model's form, where the runtime allows that.
        cache_key: Covers all that the predictions depend on. With None they are not cached.
        is_reference: Whether a sample on which it fails is of no use, and not a fault of the conversion.
    """

    run: Callable[[Any], P]
    outputs: Callable[[Any], Arrays] | None = None
    engine: Engine | None = None
    cache_key: str | None = None
    is_reference: bool = False


@dataclass(frozen=True)
class ModelResults(Generic[P]):
    """A converted model, and its predictions by sample name."""

    model: ConvertedModel
    runner: Runner[P]
    predictions: Mapping[str, P]


@dataclass(frozen=True)
class Evidence(Generic[P]):
    """What was measured for one stage.

    Attributes:
        samples: Those that the verdict rests on.
        source: The model that the converted one was made from, if it can be run.
    """

    task: Task[P]
    comparator: Comparator[P]
    samples: Sequence[Any]
    reference: Mapping[str, P]
    converted: ModelResults[P]
    source: ModelResults[P] | None = None

    @property
    def names(self) -> list[str]:
        return [sample.name for sample in self.samples]

    def judge(self, reference: Mapping[str, P], converted: Mapping[str, P]) -> Judgement:
        return self.comparator.judge(self.names, reference, converted)

    def decoded(self, outputs: Sequence[Arrays]) -> MutableMapping[str, P]:
        """Return the predictions that each sample's raw outputs stand for. Malformed outputs predict nothing."""
        predictions = self.comparator.new_predictions()
        for sample, row in zip(self.samples, outputs):
            try:
                predictions[sample.name] = self.task.decode(sample, row)
            except RunnerError as error:
                log_error(error)
                predictions[sample.name] = self.comparator.nothing()
        return predictions

    def judge_against(self, expected: Mapping[str, P]) -> Callable[[Sequence[Arrays]], Judgement]:
        """Return the judge of an experiment, which gives raw outputs for each sample."""
        return lambda outputs: self.comparator.judge_experiment(self.names, expected, self.decoded(outputs))


@dataclass(frozen=True)
class FailedProbe(Generic[P]):
    """Samples that a probe has made, on which the two models differ. Their gap is explained like any other."""

    limit: Limit
    samples: Sequence[Any]
    reference: Mapping[str, P]
    converted: Mapping[str, P]


@dataclass
class Probing:
    """What a task has found out beside the predictions.

    Attributes:
        if_judged_again: The limits that hold only because the predictions, as judged now, do not pass.
    """

    probes: list[Probe] = field(default_factory=list)
    limits: list[Limit] = field(default_factory=list)
    if_judged_again: list[Limit] = field(default_factory=list)
    failed: FailedProbe | None = None
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)


class CacheKeys:
    """Identifies samples and converted models by their content. This base class identifies none, so none is cached."""

    def identify(self, sample: Any) -> StoredSample | None:
        """Return a sample's file and its digest, by which a stored run can find it again."""
        return None

    def of_sample(self, sample: Any) -> str | None:
        return None

    def of_model(self, model: ConvertedModel) -> str | None:
        return None


class Task(ABC, Generic[P]):
    """A model's right results, and the way from a sample to its inputs and from its outputs to a prediction.

    Attributes:
        output_names: The outputs to ask an ONNX file for. With None they are read by position.
        export_sample: The sample that the model was traced with, where it is known.
        has_own_pipeline: Whether the reference owes nothing to the deployment, so that no repair changes it.
        has_labels: Whether `accuracy` has ground truth to go by.
        has_ladder: Whether `explain` names the steps of the export, so that a backend's step belongs after them.
        metric_name: What is computed from the labels.
        scope: A sentence for the verdict's own line, where the comparison is narrower than its reader would expect.
    """

    output_names: Sequence[str] | None = None
    export_sample: Any = None
    cache_keys = CacheKeys()
    has_own_pipeline = False
    has_labels = False
    has_ladder = False
    metric_name = 'mAP'
    scope = ''

    @abstractmethod
    def comparator(
        self, model: ConvertedModel, tolerance: Tolerance | None, score_threshold: float | None = None
    ) -> Comparator[P]:
        """Return the comparator for a model. ``tolerance`` holds the fields that replace those of its precision."""

    @abstractmethod
    def reference(self) -> Runner[P]:
        """Return the model that gives the right results. It imitates the causes that `imitated` lists."""

    @abstractmethod
    def feed(self, sample: Any) -> Arrays:
        """Return what the ONNX model takes."""

    @abstractmethod
    def decode(self, sample: Any, outputs: Arrays) -> P: ...

    def predict(self, sample: Any, engine: Engine) -> P:
        return self.decode(sample, engine(self.feed(sample)))

    def raw_feed(self, sample: Any) -> Arrays:
        """Return the feed for a model that applies mean and std itself."""
        return self.feed(sample)

    def sample_as_traced(self, runner: Runner[P]) -> Any:
        """Return the sample that a model was traced with, or one of its form. None if that is not known."""
        return self.export_sample

    def is_reference(self, model: ConvertedModel) -> bool:
        return False

    @property
    def takes_bgr(self) -> bool | None:
        """Whether the model's colour order is BGR, where that is known."""
        return None

    @property
    def module_paths(self) -> Collection[str]:
        return ()

    def picture(self, sample: Any) -> np.ndarray | None:
        """Return a sample's pixels in BGR, if it is an image."""
        return None

    def imitated(self) -> list[Finding]:
        """Return the accepted causes that are part of the reference from the start."""
        return []

    def plain_reference(self) -> Runner[P]:
        """Return the reference without those causes."""
        return self.reference()

    def settle_ties(self, evidence: Evidence[P]) -> tuple[Mapping[str, P], list[str]]:
        """Return other predictions of the reference that rounding allows and that agree better, and notes on them."""
        return {}, []

    def probe(self, evidence: Evidence[P], judgement: Judgement) -> Probing:
        """Look for what the samples would hide."""
        return Probing()

    def accuracy(self, predictions: Mapping[str, Mapping[str, P]], samples: Sequence[Any]) -> list[Accuracy]:
        """Score each model's predictions, which are keyed by its name, against the labels."""
        return []

    def own_metrics(self, predictions: Mapping[str, Mapping[str, P]], samples: Sequence[Any]) -> list[OwnMetric]:
        """Likewise, with the evaluator of the model's own codebase."""
        return []

    def explain(self, evidence: Evidence[P], search: Search) -> None:
        """Seek the causes of the gap between the reference and a model with no step between them."""

    def why_no_repair(self, cause: Cause) -> str | None:
        """Say why ``--fix`` cannot rid the export of a cause. None if it can."""
        return cause.advice

    def not_checked(self, evidence: Evidence[P]) -> list[str]:
        return []


class ConvertedModel:
    """What a conversion step produced. A runtime's subclass can run it; this class only names it.

    Attributes:
        files: The model files that ship.
        source: The model that this one was made from.
        rebuilt: Whether what runs is another build than the one that wrote ``files``.
        made_by: The step whose result it is.
        processes_images: Whether it does the pre- and post-processing itself, so that the task does neither.
    """

    made_by: Step = 'to_backend'
    processes_images = False

    def __init__(
        self,
        runtime: str,
        precision: Precision,
        files: Sequence[Path],
        source: ConvertedModel | None = None,
        *,
        rebuilt: bool = False,
    ):
        self.runtime = runtime
        self.precision = precision
        self.files = files
        self.source = source
        self.rebuilt = rebuilt

    @property
    def rounding(self) -> Precision:
        """The precision whose tolerance it is held to."""
        return self.source.rounding if self.source and self.source.precision == self.precision else self.precision

    @property
    def is_onnx_export(self) -> bool:
        """Whether this is the exporter's own result, not a backend's."""
        return self.made_by == 'torch2onnx'

    @property
    def onnx_file(self) -> Path | None:
        """The ONNX export that is this model, or that this model was made from."""
        if self.is_onnx_export:
            return self.files[0]
        return self.source.onnx_file if self.source else None

    def open(self, task: Task[P]) -> Runner[P]:
        raise RunnerError(f'There is no {self.runtime} model to run.')

    def fingerprint(self, digest: Callable[[Path], str]) -> object | None:
        """Return plain values that cover all that its outputs depend on, or None if none can."""
        return None

    def for_other_ranks(self) -> dict[str, Any]:
        """Return, as JSON, what its backend needs beside the files to open it in another process."""
        return {}

    def calibrated_on(self, task: Task, samples: Sequence[Sample]) -> set[str]:
        """Return the names of the samples that it was calibrated on, known by content. A model can fit those alone."""
        return self.source.calibrated_on(task, samples) if self.source else set()

    def not_checked(self) -> list[str]:
        return []

    def versions(self) -> dict[str, str]:
        """Return the versions of the packages that made it, where those may not be this interpreter's."""
        return {}

    def limits(self, evidence: Evidence) -> list[Limit]:
        """Return what keeps it from a pass, however well it agrees."""
        return []

    def seek_hidden_faults(self, evidence: Evidence, source: ModelResults, search: Search) -> None:
        """Seek the faults that its rounding can hide in a gap that is too large to pass and too small to fail."""

    def why_no_repair(self, cause: Cause, task: Task) -> str | None:
        """Say why ``--fix`` cannot rid this model of a cause in its own step. None if it can."""
        return cause.advice

    def remarks(self, evidence: Evidence, judgement: Judgement, findings: Sequence[Finding]) -> Explanation:
        """Return what the user should know about it, whatever the verdict."""
        return Explanation(unexplained=False)

    def explain(self, evidence: Evidence, source: ModelResults, search: Search) -> None:
        """Seek the causes of the gap between its source and itself. Any runtime can change the outputs' order."""
        ours, theirs = source.runner.outputs, evidence.converted.runner.outputs
        if ours is None or theirs is None:
            return
        search.progress.plan('the order of the outputs')
        search.progress.check_time()
        expected, found = Mapped(ours, evidence.samples), Mapped(theirs, evidence.samples)
        reordering = find_reordering(expected, found, source.model.output_names())
        if reordering is None:
            return
        outputs = Spool(search.progress.timed(found))
        if prove_reordering(reordering, outputs, evidence.judge_against(source.predictions), search):
            search.explanation.accepted_converted = evidence.decoded(Mapped(reordering.apply, outputs))

    def inherited(self, explanation: Explanation) -> Explanation:
        """Return the part of its source's explanation that holds for it too, although it departs from the source."""
        return explanation

    def output_names(self) -> Sequence[str]:
        return self.source.output_names() if self.source else ()

    def blank_result(self, stage_type: str, after: Step) -> StageResult:
        """Return the result of a stage that has not judged it yet."""
        return StageResult(
            type=stage_type,
            after=after,
            runtime=self.runtime,
            precision=self.precision,
            rebuilt=self.rebuilt,
            model_files=[str(file) for file in self.files],
            verdict='inconclusive',
        )


def engine_runner(task: Task[P], engine: Engine, cache_key: str | None) -> Runner[P]:
    """Return the runner of a model that takes and gives what the ONNX model does."""
    return Runner(
        run=lambda sample: task.predict(sample, engine),
        outputs=lambda sample: engine(task.feed(sample)),
        engine=engine,
        cache_key=cache_key,
    )
