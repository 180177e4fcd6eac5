"""Explain an RKNN model's gap: first the call, then the number format and the operators, then quantisation."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import closing
from pathlib import Path

from mmdeploy_parity.explain.causes.general import CalibrationTooSmall
from mmdeploy_parity.graph.names import Names
from mmdeploy_parity.graph.parts import FixedGraph
from mmdeploy_parity.report.wording import describe_gap
from mmdeploy_parity.runtimes.rknn.explain.calibration import VERY_FEW_SAMPLES
from mmdeploy_parity.runtimes.rknn.explain.case import BuildCase, Remedy, RknnExplanation
from mmdeploy_parity.runtimes.rknn.explain.experiments import IN_FP16, NOT_RUN, BuildExperiments
from mmdeploy_parity.runtimes.rknn.explain.feed import feed_remedies, output_order_remedy
from mmdeploy_parity.runtimes.rknn.explain.float_search import FloatSearch
from mmdeploy_parity.runtimes.rknn.explain.fp16 import first_overflow
from mmdeploy_parity.runtimes.rknn.explain.int8_search import search_int8
from mmdeploy_parity.runtimes.rknn.explain.proof import needed, prove
from mmdeploy_parity.runtimes.rknn.explain.trace import layer_errors, trace_layers
from mmdeploy_parity.runtimes.rknn.toolkit.model import Arrays, RknnModel

_SAMPLES_TO_SCAN = 4


def explain_case(
    case: BuildCase, report_dir: Path, *, accept: Collection[str] = (), python: Path | None = None
) -> RknnExplanation:
    """Find every cause of a failed case's gap, and prove each by a run.

    Args:
        python: The interpreter that has the toolkit.
    """
    with closing(BuildExperiments(case, report_dir, python)) as experiments:
        search = _Search(experiments, accept)
        search.run()
        search.result.notes += experiments.notes
        return search.result


def overflow_warning(model: RknnModel, inputs: Sequence[Arrays]) -> str | None:
    """Return a note for an fp16 build that passes although a tensor of its graph is too large for fp16."""
    graph = FixedGraph(model.onnx, inputs[0])
    tensor = first_overflow(graph, inputs[:_SAMPLES_TO_SCAN])
    return tensor and (
        f'{Names(graph).place(tensor)} exceeds 65504 in fp32. That did no harm in the simulator, but may on a board.'
    )


class _Search:
    def __init__(self, experiments: BuildExperiments, accept: Collection[str]):
        self._experiments, self._accept = experiments, accept
        self._accepted: list[Remedy] = []
        self._floats: FloatSearch | None = None
        self.result = RknnExplanation()

    def run(self) -> None:
        experiments, result = self._experiments, self.result
        call = self._call_remedies()
        remedies, alternatives = self._build_remedies(call)
        remedies = needed(experiments, [*call, *remedies])
        if experiments.judge([remedy for remedy in remedies if remedy.cause]).passes:
            remedies = [remedy for remedy in remedies if remedy.cause]
        proven = [remedy for remedy in remedies if self._report(remedies, remedy)]
        for remedy in alternatives:
            self._report([*call, *(other for other in remedies if other.host_nodes), remedy], remedy)
        remainder = experiments.judge(proven)
        result.unexplained = not remainder.passes
        if result.unexplained and proven and remainder is not NOT_RUN:
            result.notes.append(f'With these causes undone, a gap remains: {describe_gap(remainder.summary)}.')
        if self._accepted:
            result.accepted_outputs = experiments.outputs(self._accepted)
        if self._floats and any(remedy.id == 'operator_mismatch' for remedy in remedies):
            result.attachments += filter(None, [self._floats.reproducer()])
        if not experiments.judge(call).passes:
            self._describe_build(call, proven)

    def _call_remedies(self) -> list[Remedy]:
        experiments = self._experiments
        remedies = feed_remedies(experiments.case)
        if len(experiments.graph.outputs) > 1:
            remedies += filter(
                None,
                [output_order_remedy(experiments.reference, experiments.outputs(remedies), experiments.graph.outputs)],
            )
        return remedies

    def _build_remedies(self, call: list[Remedy]) -> tuple[list[Remedy], list[Remedy]]:
        experiments, remedies = self._experiments, []
        if experiments.judge(call).passes:
            return [], []
        quantises = experiments.model.build.quantises
        in_fp16 = [*call, IN_FP16] if quantises else call
        if experiments.judge(in_fp16) is not NOT_RUN and not experiments.judge(in_fp16).passes:
            self._floats = FloatSearch(experiments, in_fp16)
            remedies = self._floats.run()
        if not quantises:
            return remedies, []
        # The limits of fp16 are no faults of an int8 model, but a faulty operator is.
        remedies = [remedy for remedy in remedies if remedy.id == 'operator_mismatch']
        if experiments.judge([*call, *remedies]).passes:
            return remedies, []
        found, alternatives = search_int8(experiments, [*call, *remedies])
        return [*remedies, *found], alternatives

    def _report(self, remedies: Sequence[Remedy], remedy: Remedy) -> bool:
        """Add a remedy's finding, and tell whether its cause is proven."""
        experiments, result = self._experiments, self.result
        experiment = prove(experiments, remedies, remedy)
        if remedy.cause is None:
            result.notes += [remedy.evidence] if experiment else []
            return False
        if experiment is None:
            # Nearly every network has values that are tiny or that cancel, so without a proof they are no sign.
            if remedy.id not in ('fp16_underflow', 'fp16_cancellation'):
                evidence = f'{remedy.evidence} Undoing it alone made no clear difference to the outputs.'
                result.findings.append(remedy.cause.finding('suspected', remedy.where, evidence=evidence))
            return False
        accepted = remedy.id in self._accept
        if accepted:
            self._accepted.append(remedy)
        result.findings.append(
            remedy.cause.finding(
                'accepted' if accepted else 'proven', remedy.where, evidence=remedy.evidence, experiment=experiment
            )
        )
        return True

    def _describe_build(self, call: Sequence[Remedy], proven: Sequence[Remedy]) -> None:
        experiments, result = self._experiments, self.result
        with experiments.attempt('The layer trace'):
            result.layers = layer_errors(
                experiments, trace_layers(experiments, call), {remedy.tensor for remedy in proven}
            )
        if not (result.unexplained and experiments.model.build.quantises):
            return
        if experiments.judge([*call, IN_FP16]).passes:
            result.notes.append('The same model agrees in fp16, so the gap comes from quantisation.')
        if len(experiments.case.inputs) == 1 and len(experiments.model.build.calibration) <= VERY_FEW_SAMPLES:
            evidence = 'There is very little calibration data. A proof takes two test samples or more.'
            where = ', '.join(experiments.model.input_names)
            result.findings.append(CalibrationTooSmall().finding('suspected', where, evidence=evidence))
