"""A stage's result, and a whole run."""

from __future__ import annotations

from typing import Literal, Optional

from pydantic import computed_field

from mmdeploy_parity.results.accuracy import Accuracy, OwnMetric
from mmdeploy_parity.results.base import EXIT_CODES, Result, Verdict, worst_verdict
from mmdeploy_parity.results.detections import DetectionSummary, SampleResult, SelectionRules
from mmdeploy_parity.results.explanation import Attachment, Finding, LadderStep, LayerError, Probe, Summary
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
        summary: The converted model against the reference.
        versus_onnx: A backend model against the ONNX model that it was made from.
        unexplained: Whether a failed stage has a gap that the proven and accepted causes do not account for.
        leans_to_fail: Whether an inconclusive stage has a figure over its limit, on too few samples to be sure.
        causes_sought: False under ``--no-explain``.
        rebuilt: Whether a rebuild from the ONNX file was judged in place of the saved ``.rknn`` file.
        not_checked: What the verdict says nothing about, in short sentences.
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
    summary: Summary = DetectionSummary()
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
    notes: list[str] = []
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
        applied: The causes that the repaired model is rid of.
        remaining: The causes that it still has. ``reasons`` says why, by id.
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
    remaining: list[str] = []
    reasons: dict[str, str] = {}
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
    """

    schema_version: int = SCHEMA_VERSION
    generator: Literal['mmdeploy_parity'] = 'mmdeploy_parity'
    stages: list[StageResult] = []
    repair: Optional[RepairResult] = None
    pending: list[Step] = []
    error: Optional[str] = None
    interrupted: bool = False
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
    def exit_code(self) -> int:
        return EXIT_CODES[self.repair.verdict if self.repair else self.verdict]
