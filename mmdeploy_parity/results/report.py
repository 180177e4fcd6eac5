"""A stage's result, and a whole run."""

from __future__ import annotations

from typing import Literal, Optional

from pydantic import computed_field

from mmdeploy_parity.results.base import EXIT_CODES, Result, Verdict, worst_verdict
from mmdeploy_parity.results.detections import DetectionSummary, SampleResult, SelectionRules
from mmdeploy_parity.results.explanation import Attachment, Finding, LadderStep, LayerError, Probe, Summary
from mmdeploy_parity.settings import Precision, Step, Tolerance

SCHEMA_VERSION = 1


class StoredOutputs(Result):
    """The files under the report folder that hold the two sides' outputs."""

    reference: str
    converted: str


class StageResult(Result):
    """What one stage found.

    Attributes:
        reason: Why the verdict is what it is, in a sentence.
        summary: The converted model against the reference.
        versus_onnx: A backend model against the ONNX model that it was made from.
        unexplained: Whether a failed stage has a gap that the proven and accepted causes do not account for.
        rebuilt: Whether a rebuild from the ONNX file was judged in place of the saved ``.rknn`` file.
        left_out: The samples that took no part in the verdict because they calibrated the model.
    """

    type: str
    after: Step
    runtime: str
    precision: Precision
    verdict: Verdict
    reason: str = ''
    error: Optional[str] = None
    summary: Summary = DetectionSummary()
    versus_onnx: Optional[Summary] = None
    causes: list[Finding] = []
    unexplained: bool = False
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
    """

    schema_version: int = SCHEMA_VERSION
    generator: Literal['mmdeploy_parity'] = 'mmdeploy_parity'
    stages: list[StageResult] = []
    pending: list[Step] = []
    error: Optional[str] = None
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
    def exit_code(self) -> int:
        return EXIT_CODES[self.verdict]
