"""Judge any runner's output tensors against a reference, and explain a failure. Needs no OpenMMLab package."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mmdeploy_parity.check.run import Run
from mmdeploy_parity.compare.tensors import judge_tensors, summarise_tensors, worst_error
from mmdeploy_parity.files import replacing
from mmdeploy_parity.report.text import plural
from mmdeploy_parity.results.explanation import Experiment, LadderStep, Status
from mmdeploy_parity.results.report import StageResult, StoredOutputs
from mmdeploy_parity.runtimes.rknn.explain.case import BuildCase, Judgement, RknnExplanation
from mmdeploy_parity.runtimes.rknn.explain.feed import output_order_remedy
from mmdeploy_parity.runtimes.rknn.explain.search import explain_case, overflow_warning
from mmdeploy_parity.runtimes.rknn.toolkit import board
from mmdeploy_parity.runtimes.rknn.toolkit.model import Arrays, RknnModel
from mmdeploy_parity.runtimes.rknn.toolkit.simulator import RUNTIME, Simulator
from mmdeploy_parity.settings import ParitySettings, Precision, Step, Tolerance

Outputs = Sequence[Arrays]
_ACCEPTED = 'The figures are those of a run in which the accepted causes, and only they, are undone.'


@dataclass(frozen=True)
class RknnRun:
    """A live build, and what it made of each sample.

    Attributes:
        inputs: What the ONNX model takes, with its results in ``onnx_outputs``.
        file_bytes: The size of the ``.rknn`` file.
    """

    model: RknnModel
    simulator: Simulator
    inputs: Outputs
    onnx_outputs: Outputs
    fed: Outputs
    outputs: Outputs
    takes_bgr: bool | None = None
    modules: Collection[str] = ()
    file_bytes: int = 0


@dataclass(frozen=True)
class TensorJudge:
    """The reference's outputs for the samples of a run.

    Attributes:
        overrides: The fields that replace a precision's default tolerance.
        left_out: The positions of the samples that calibrated the model.
    """

    run: Run
    settings: ParitySettings
    samples: Sequence[str]
    output_names: Sequence[str]
    reference: Outputs
    overrides: Tolerance | None = None
    left_out: Collection[int] = ()

    @property
    def explains(self) -> bool:
        """Whether causes are sought. An accepted one has to be found before it can be set aside."""
        return self.settings.explain or bool(self.settings.accept)

    @property
    def positions(self) -> list[int]:
        """Those of the samples that the verdict rests on."""
        return self._judged(range(len(self.samples)))

    def case(self, rknn: RknnRun, positions: Sequence[int]) -> BuildCase:
        """Return the build against its ONNX model on some samples, in the form that explaining and repairing take."""
        others = set(range(len(self.samples))) - set(positions)
        judge = replace(self, left_out=others).against(rknn.onnx_outputs, rknn.model.build.precision)
        inputs, fed = ([rows[position] for position in positions] for rows in (rknn.inputs, rknn.fed))
        return BuildCase(rknn.model, rknn.simulator, inputs, fed, judge, rknn.takes_bgr, rknn.modules)

    def stage(self, after: Step, runtime: str, precision: Precision, outputs: Outputs) -> StageResult:
        """Judge a runner. Of the causes, it needs no model to see whether the outputs are in another order."""
        result = self._result(after, runtime, precision, outputs)
        if result.verdict != 'fail' or not self.explains:
            return result
        remedy = output_order_remedy(self.reference, outputs, self.output_names)
        if remedy and remedy.cause:
            ordered = [[row[position] for position in remedy.output_order] for row in outputs]
            judgement = self.against(self.reference, precision)(self._judged(ordered))
            experiment = Experiment(method=remedy.method, gap_with=result.summary, gap_without=judgement.summary)
            accepted = remedy.id in self.settings.accept
            status: Status = 'accepted' if accepted else 'proven'
            result.causes = [
                remedy.cause.finding(status, remedy.where, evidence=remedy.evidence, experiment=experiment)
            ]
            result.unexplained = not judgement.passes
            if accepted:
                self._give_verdict(result, self._judged(ordered))
                result.notes.append(_ACCEPTED)
        return result

    def in_order_of(self, outputs: Outputs) -> TensorJudge:
        """Return a judge whose reference has its outputs in the order of these."""
        remedy = output_order_remedy(self.reference, outputs, self.output_names)
        order = np.argsort(remedy.output_order) if remedy else range(len(self.output_names))
        return replace(self, reference=[[row[position] for position in order] for row in self.reference])

    def for_build(self, rknn: RknnRun, also: Collection[int] = ()) -> TensorJudge:
        """Return a judge that leaves out the samples which calibrated this build, and ``also`` those."""
        return replace(self, left_out={*rknn.model.calibrated_on(rknn.inputs), *also})

    def rknn_stage(self, after: Step, rknn: RknnRun) -> StageResult:
        """Judge the simulator, and explain where it departs from the ONNX model."""
        precision = rknn.model.build.precision
        result = self._result(after, RUNTIME, precision, rknn.outputs)
        judge = self.against(rknn.onnx_outputs, precision)
        versus_onnx = judge(self._judged(rknn.outputs))
        if rknn.onnx_outputs is not self.reference:
            result.versus_onnx = versus_onnx.summary
        if result.verdict == 'pass' and precision == 'fp16' and self.settings.explain:
            with suppress(Exception):  # A scan that cannot be run must not cost the verdict.
                result.notes += filter(None, [overflow_warning(rknn.model, rknn.inputs)])
        if result.verdict != 'fail' or not self.explains:
            return result
        if versus_onnx.passes:
            result.notes.append('The simulator agrees with the ONNX model, so the gap starts before this step.')
            result.unexplained = not self._inherit(result)
            return result
        if not all(np.isfinite(array).all() for row in rknn.onnx_outputs for array in row):
            result.notes.append('No cause was sought, since the ONNX model itself gives NaN or infinity.')
            return result
        explanation = seek_causes(self.run, self.settings, self.case(rknn, self.positions))
        result.causes, result.layers = list(explanation.findings), explanation.layers
        result.attachments += explanation.attachments
        result.notes += explanation.notes
        export = self.against(self.reference, precision)(self._judged(rknn.onnx_outputs))
        result.unexplained = not (export.passes or self._inherit(result)) or explanation.unexplained
        if explanation.accepted_outputs:
            self._give_verdict(result, explanation.accepted_outputs)
            result.notes.append(_ACCEPTED)
        return result

    def recorded_stage(self, recorded: Outputs, rknn: RknnRun, simulated: StageResult) -> StageResult:
        """Judge what a board recorded, against the reference and against the simulator."""
        result = self.stage('to_backend', board.RUNTIME, simulated.precision, recorded)
        versus = self.against(rknn.outputs, simulated.precision)(self._judged(recorded))
        result.ladder = [LadderStep(step='simulator to board', differs=not versus.passes, gap=versus.summary)]
        if rknn.onnx_outputs is not self.reference:
            result.versus_onnx = self.against(rknn.onnx_outputs, simulated.precision)(self._judged(recorded)).summary
        if not versus.passes:
            result.notes.append("The recorded outputs differ from the simulator's.")
        elif result.verdict == 'fail' and not result.causes:
            result.notes.append("The recorded outputs agree with the simulator's, so they have its causes.")
            result.causes, result.unexplained = simulated.causes, simulated.unexplained or not simulated.causes
            if simulated.verdict == 'pass' and simulated.causes:
                result.verdict, result.unexplained = 'pass', False
                result.reason = 'The outputs agree with the simulator, whose gap has only accepted causes.'
        return result

    def _inherit(self, result: StageResult) -> bool:
        """Add the causes of the export's own gap, and tell whether they explain that gap."""
        for stage in self.run.report.stages:
            if (stage.after, stage.verdict, stage.summary.kind) == ('torch2onnx', 'fail', 'tensors'):
                result.causes += stage.causes
                return not stage.unexplained
        return False

    def _judged(self, rows: Sequence) -> list:
        return [row for index, row in enumerate(rows) if index not in self.left_out] or list(rows)

    def against(self, reference: Outputs, precision: Precision) -> Callable[[Outputs], Judgement]:
        """Return a function that compares outputs with any reference. It takes the samples that are not left out."""
        tolerance = Tolerance.for_precision(precision, self.overrides)

        def judge(outputs: Outputs) -> Judgement:
            summary = summarise_tensors(self._judged(reference), outputs, self.output_names, self._judged(self.samples))
            return Judgement(judge_tensors(summary, tolerance)[0] != 'fail', summary, worst_error(summary))

        return judge

    def _result(self, after: Step, runtime: str, precision: Precision, outputs: Outputs) -> StageResult:
        result = StageResult(
            type='TensorParity',
            after=after,
            runtime=runtime,
            precision=precision,
            verdict='inconclusive',
            tolerance=Tolerance.for_precision(precision, self.overrides),
            left_out=[name for name in self.samples if name not in self._judged(self.samples)],
            outputs=StoredOutputs(
                reference=self._store('reference', self.reference), converted=self._store(after, outputs)
            ),
        )
        if result.left_out:
            result.notes.append(f'Left out, since they calibrated the model: {plural(len(result.left_out), "sample")}.')
        self._give_verdict(result, self._judged(outputs))
        result.unexplained = result.verdict == 'fail'
        return result

    def _give_verdict(self, result: StageResult, outputs: Outputs) -> None:
        summary = summarise_tensors(
            self._judged(self.reference), outputs, self.output_names, self._judged(self.samples)
        )
        result.summary = summary
        result.verdict, result.reason = judge_tensors(
            summary, Tolerance.for_precision(result.precision, self.overrides)
        )
        if result.verdict == 'pass' and len(self.left_out) == len(self.samples):
            result.verdict = 'inconclusive'
            result.reason = 'Every sample also calibrated the model, so agreement proves nothing. Test on others.'

    def _store(self, rung: str, outputs: Outputs) -> str:
        relative = Path('run', f'{self.run.prefix}tensors_{rung}.npz')
        arrays = {f'{number}_{slot}': array for number, row in enumerate(outputs) for slot, array in enumerate(row)}
        with replacing(self.run.folder.path / relative) as partial:
            np.savez(partial, **arrays)
        return relative.as_posix()


def seek_causes(run: Run, settings: ParitySettings, case: BuildCase) -> RknnExplanation:
    """Explain a case. A search that breaks down leaves the verdict as it is."""
    try:
        with run.terminal.step('Seeking the causes in the simulator'):
            return explain_case(case, run.folder.path, accept=settings.accept, python=settings.rknn_python)
    except Exception as error:
        return RknnExplanation(notes=[f'The search for causes broke down. {run.explain_error(error)}'])
