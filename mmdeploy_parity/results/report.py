"""A stage's result, and a whole run."""

from __future__ import annotations

from typing import Literal, Optional

from pydantic import computed_field

from mmdeploy_parity.results.accuracy import Accuracy, OwnMetric
from mmdeploy_parity.results.base import EXIT_CODES, Result, Verdict, worst_verdict
from mmdeploy_parity.results.detections import DetectionSummary, SampleResult, SelectionRules
from mmdeploy_parity.results.explanation import Attachment, Finding, LadderStep, LayerError, Probe, Status, Summary
from mmdeploy_parity.results.loss import harmed_share
from mmdeploy_parity.settings import Precision, Step, Tolerance

SCHEMA_VERSION = 1
SAMPLES_FILE = 'run/samples.json'


class StoredOutputs(Result):
    """The files under the report folder that hold the two sides' outputs."""

    reference: str
    converted: str
    samples: str = SAMPLES_FILE


class Limit(Result):
    """The best verdict that a stage can have under any tolerance, and why."""

    verdict: Verdict
    reason: str


class StageResult(Result):
    """What one stage found.

    Attributes:
        reason: Why the verdict is what it is, in a sentence.
        reference: What the model is compared with, as the user would name it.
        summary: The converted model against the reference, with any accepted causes set aside.
        as_shipped: The file that ships against the reference as the user gave it, by the task's measure of harm. It is
            measured where there is a gap or an accepted cause.
        accepted_loss: With accepted causes, the share of the results that this file loses, changes or invents.
        remainder: With accepted causes, what the comparison says once they are set aside, in a sentence.
        versus_onnx: A backend model against the ONNX model that it was made from.
        unexplained: Whether a failed stage has a gap that the proven and accepted causes do not account for.
        leans_to_fail: Whether an inconclusive stage has a figure over its limit.
        causes_sought: False under ``--no-explain``.
        fed_by_program: Whether the model got the arrays that the user's program feeds.
        rebuilt: Whether a rebuild from the ONNX file was judged in place of the saved ``.rknn`` file.
        not_checked: What the verdict says nothing about, in short sentences.
        summary_notes: Those of ``notes`` that follow from the figures, and that ``judge`` therefore writes anew.
        asks_for_task: Whether the reason tells the user to name a task. Older runs have neither of these two fields.
        metrics: The codebase's own, for any task but detection.
        scope: A narrow scope of the comparison, in a sentence that ends the reason.
        left_out: The samples that took no part in the verdict because the model was calibrated or repaired on them.
        limits: What was found apart from the stored outputs, such as a failed probe. ``judge`` keeps to them.
        baseline: The stored run whose converted model took the place of PyTorch, when ``judge`` compares two runs.
    """

    type: str
    after: Step
    runtime: str
    precision: Precision
    verdict: Verdict
    reason: str = ''
    error: Optional[str] = None
    not_checked: list[str] = []
    reference: str = 'the reference'
    summary: Summary = DetectionSummary()
    as_shipped: Optional[Summary] = None
    accepted_loss: Optional[float] = None
    remainder: str = ''
    versus_onnx: Optional[Summary] = None
    causes: list[Finding] = []
    unexplained: bool = False
    causes_sought: bool = True
    leans_to_fail: bool = False
    ladder: list[LadderStep] = []
    layers: list[LayerError] = []
    probes: list[Probe] = []
    attachments: list[Attachment] = []
    rebuilt: bool = False
    fed_by_program: bool = False
    notes: list[str] = []
    summary_notes: Optional[list[str]] = None
    asks_for_task: Optional[bool] = None
    model_files: list[str] = []
    tolerance: Optional[Tolerance] = None
    score_threshold: Optional[float] = None
    selection_rules: Optional[SelectionRules] = None
    left_out: list[str] = []
    worst_samples: list[SampleResult] = []
    outputs: Optional[StoredOutputs] = None
    accuracy: list[Accuracy] = []
    metrics: list[OwnMetric] = []
    scope: str = ''
    max_map_drop: Optional[float] = None
    limits: list[Limit] = []
    baseline: Optional[str] = None

    @property
    def has_gap(self) -> bool:
        """Whether it fails, or has a figure over its limit that does not settle the verdict."""
        return self.verdict == 'fail' or self.leans_to_fail

    @property
    def loss(self) -> float | None:
        """The share of the results that the file which ships loses, changes or invents, if that was measured."""
        return harmed_share(self.as_shipped) if self.as_shipped else None

    @property
    def shipped_summary(self) -> Summary:
        """The figures of the file that ships, which ``summary`` does not have once a cause is accepted."""
        return self.as_shipped if self.as_shipped and self.accepted_loss is not None else self.summary

    @property
    def loses_too_much(self) -> bool:
        """Whether the accepted causes cost more than the tolerance allows."""
        return (self.accepted_loss or 0) > (self.tolerance or Tolerance()).max_accepted_loss

    def causes_with(self, status: Status) -> list[Finding]:
        return [cause for cause in self.causes if cause.status == status]


class ConfigChange(Result):
    """A setting that a repair changed, with its values as Python source."""

    file: str
    key: str
    before: str
    after: str


class Price(Result):
    """What a repair costs. Each pair is the figure before it and after it."""

    onnxruntime_latency_ms: Optional[tuple[float, float]] = None
    file_bytes: Optional[tuple[int, int]] = None
    layers_out_of_int8: Optional[int] = None
    notes: list[str] = []


class BuildOption(Result):
    """An RKNN build that the user could ship, with what it loses and what it costs. None stands for not measured.

    Attributes:
        loss: The share of results that it loses, changes or invents, by the task's measure.
        fp16_share: The share of its multiply-accumulates that are not in int8.
        traffic_bytes: The compiler's estimate of the memory that one inference reads and writes.
        same_outputs: Whether it has the outputs of the original model, so that the board's program stays as it is.
        folder: Where its files are, if they were saved.
    """

    name: str
    verdict: Verdict
    loss: Optional[float] = None
    fp16_layers: Optional[int] = None
    fp16_share: Optional[float] = None
    traffic_bytes: Optional[int] = None
    size_bytes: Optional[int] = None
    same_outputs: bool = True
    chosen: bool = False
    folder: Optional[str] = None


class RepairResult(Result):
    """What ``--fix`` came to.

    Attributes:
        verdict: That of the repaired model against the original reference.
        applied: The causes that the repaired model is rid of. ``effects`` gives each one's stage before and after.
        changes_model: False if the model and its settings are as they were, so that only the user's program changes.
        remaining: The causes that it still has. ``reasons`` says why, by id.
        loss: The share of the results that those harm together.
        unacceptable: Those among them that ``--accept`` would not turn into a pass.
        stages: The check of the repaired model.
        not_checked: What that check says nothing about.
        builds: The RKNN builds that are worth choosing among. ``choice`` says why one was chosen, in a sentence.
        convert_script: The script that rebuilds the chosen model with the toolkit alone.
    """

    verdict: Verdict = 'inconclusive'
    reason: str = 'The repair has not finished.'
    not_checked: list[str] = []
    applied: list[str] = []
    effects: dict[str, str] = {}
    changes_model: bool = True
    remaining: list[str] = []
    reasons: dict[str, str] = {}
    loss: Optional[float] = None
    unacceptable: list[str] = []
    model_files: list[str] = []
    deploy_cfg: Optional[str] = None
    model_cfg: Optional[str] = None
    rknn_settings: Optional[str] = None
    changes: list[ConfigChange] = []
    price: Price = Price()
    builds: list[BuildOption] = []
    choice: str = ''
    convert_script: Optional[str] = None
    attachments: list[Attachment] = []
    stages: list[StageResult] = []


class SkippedSample(Result):
    """An input that could not be read."""

    name: str
    reason: str


class InputFile(Result):
    """A file that the run depends on."""

    role: str
    path: str
    sha256: str


class Provenance(Result):
    """What it takes to reproduce a run."""

    run_id: str = ''
    started: str = ''
    command: list[str] = []
    directory: str = ''
    versions: dict[str, str] = {}
    files: list[InputFile] = []


class Report(Result):
    """A whole run.

    Attributes:
        pending: The steps whose stages have not run. While there are any, the run cannot pass.
        error: What stopped the run, if anything did.
        interrupted: Whether that was Ctrl-C or a request to terminate.
        assumed: The convention and the preprocessing that were recognised and not stated, in one line.
    """

    schema_version: int = SCHEMA_VERSION
    generator: Literal['mmdeploy_parity'] = 'mmdeploy_parity'
    stages: list[StageResult] = []
    repair: Optional[RepairResult] = None
    pending: list[Step] = []
    error: Optional[str] = None
    interrupted: bool = False
    assumed: str = ''
    notices: list[str] = []
    skipped_samples: list[SkippedSample] = []
    class_names: list[str] = []
    provenance: Provenance = Provenance()

    @computed_field  # type: ignore[prop-decorator]
    @property
    def verdict(self) -> Verdict:
        verdicts: list[Verdict] = [stage.verdict for stage in self.stages]
        if self.pending or self.error:
            verdicts.append('inconclusive')
        return worst_verdict(verdicts)

    @property
    def crashed(self) -> bool:
        return bool(self.error) or any(stage.error for stage in self.stages)

    @property
    def final_verdict(self) -> Verdict:
        """That of the exit code: the repair's, if there was one."""
        return self.repair.verdict if self.repair else self.verdict

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.final_verdict]
