"""Explain an RKNN model's gap: first the call, then the number format and the operators, then quantisation."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import closing
from pathlib import Path

from mmdeploy_parity.explain.rknn.calibration import VERY_FEW_SAMPLES
from mmdeploy_parity.explain.rknn.case import Case, Remedy, RknnExplanation
from mmdeploy_parity.explain.rknn.causes import CalibrationTooSmall
from mmdeploy_parity.explain.rknn.feed import feed_remedies, output_order_remedy
from mmdeploy_parity.explain.rknn.float_search import FloatSearch
from mmdeploy_parity.explain.rknn.fp16 import first_overflow
from mmdeploy_parity.explain.rknn.int8_search import search_int8
from mmdeploy_parity.explain.rknn.lab import IN_FP16, NOT_RUN, Lab
from mmdeploy_parity.explain.rknn.names import Names
from mmdeploy_parity.explain.rknn.proof import needed, prove
from mmdeploy_parity.explain.rknn.trace import layer_errors, trace_layers
from mmdeploy_parity.report.wording import describe_gap
from mmdeploy_parity.runners.graph import Graph
from mmdeploy_parity.runners.rknn.model import Arrays, RknnModel

_SAMPLES_TO_SCAN = 4


def explain_case(
    case: Case, report_dir: Path, *, accept: Collection[str] = (), python: Path | None = None
) -> RknnExplanation:
    """Find every cause of a failed case's gap, and prove each by a run.

    Args:
        python: The interpreter that has the toolkit.
    """
    with closing(Lab(case, report_dir, python)) as lab:
        search = _Search(lab, accept)
        search.run()
        search.result.notes += lab.notes
        return search.result


def overflow_warning(model: RknnModel, inputs: Sequence[Arrays]) -> str | None:
    """Return a note for an fp16 build that passes although a tensor of its graph is too large for fp16."""
    graph = Graph(model.onnx, inputs[0])
    tensor = first_overflow(graph, inputs[:_SAMPLES_TO_SCAN])
    return tensor and (
        f'{Names(graph).place(tensor)} exceeds 65504 in fp32. That did no harm in the simulator, but may on a board.'
    )


class _Search:
    def __init__(self, lab: Lab, accept: Collection[str]):
        self._lab, self._accept = lab, accept
        self._accepted: list[Remedy] = []
        self._floats: FloatSearch | None = None
        self.result = RknnExplanation()

    def run(self) -> None:
        lab, result = self._lab, self.result
        call = self._call_remedies()
        remedies, alternatives = self._build_remedies(call)
        remedies = needed(lab, [*call, *remedies])
        if lab.judge([remedy for remedy in remedies if remedy.cause]).passes:
            remedies = [remedy for remedy in remedies if remedy.cause]
        proven = [remedy for remedy in remedies if self._report(remedies, remedy)]
        for remedy in alternatives:
            self._report([*call, *(other for other in remedies if other.host_nodes), remedy], remedy)
        remainder = lab.judge(proven)
        result.unexplained = not remainder.passes
        if result.unexplained and proven and remainder is not NOT_RUN:
            result.notes.append(f'With these causes undone, a gap remains: {describe_gap(remainder.summary)}.')
        if self._accepted:
            result.accepted_outputs = lab.outputs(self._accepted)
        if self._floats and any(remedy.id == 'operator_mismatch' for remedy in remedies):
            result.attachments += filter(None, [self._floats.reproducer()])
        if not lab.judge(call).passes:
            self._describe_build(call, proven)

    def _call_remedies(self) -> list[Remedy]:
        lab = self._lab
        remedies = feed_remedies(lab.case)
        if len(lab.graph.outputs) > 1:
            remedies += filter(None, [output_order_remedy(lab.reference, lab.outputs(remedies), lab.graph.outputs)])
        return remedies

    def _build_remedies(self, call: list[Remedy]) -> tuple[list[Remedy], list[Remedy]]:
        lab, remedies = self._lab, []
        if lab.judge(call).passes:
            return [], []
        quantises = lab.model.build.quantises
        in_fp16 = [*call, IN_FP16] if quantises else call
        if lab.judge(in_fp16) is not NOT_RUN and not lab.judge(in_fp16).passes:
            self._floats = FloatSearch(lab, in_fp16)
            remedies = self._floats.run()
        if not quantises:
            return remedies, []
        # The limits of fp16 are no faults of an int8 model, but a faulty operator is.
        remedies = [remedy for remedy in remedies if remedy.id == 'operator_mismatch']
        if lab.judge([*call, *remedies]).passes:
            return remedies, []
        found, alternatives = search_int8(lab, [*call, *remedies])
        return [*remedies, *found], alternatives

    def _report(self, remedies: Sequence[Remedy], remedy: Remedy) -> bool:
        """Add a remedy's finding, and tell whether its cause is proven."""
        lab, result = self._lab, self.result
        experiment = prove(lab, remedies, remedy)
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
        lab, result = self._lab, self.result
        with lab.attempt('The layer trace'):
            result.layers = layer_errors(lab, trace_layers(lab, call), {remedy.tensor for remedy in proven})
        if not (result.unexplained and lab.model.build.quantises):
            return
        if lab.judge([*call, IN_FP16]).passes:
            result.notes.append('The same model agrees in fp16, so the gap comes from quantisation.')
        if len(lab.case.inputs) == 1 and len(lab.model.build.calibration) <= VERY_FEW_SAMPLES:
            evidence = 'There is very little calibration data. A proof takes two test samples or more.'
            where = ', '.join(lab.model.input_names)
            result.findings.append(CalibrationTooSmall().finding('suspected', where, evidence=evidence))
